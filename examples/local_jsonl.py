"""Trace a few rollouts into JSONL files, and read them back.

python examples/local_jsonl.py [FOLDER]
"""

import asyncio
import sys
from dataclasses import dataclass

from otel_rl_trace import (
    TraceConfig,
    close_trace,
    configure_trace,
    current_span,
    trace_function,
    trace_span,
    trace_stats,
    trace_step,
)
from otel_rl_trace.analysis import Run


@dataclass
class Sample:
    uid: int
    group_id: int
    task_name: str = "gsm8k"
    status: str = "init"


@trace_function("rollout")
async def rollout(sample: Sample) -> Sample:
    async with trace_span(None, "generate") as span:  # None: the rollout that we are in
        await asyncio.sleep(0.01 * sample.uid)
        span.set(output_tokens=40 * sample.uid)
    current_span().set(reward=1.0)
    sample.status = "completed"
    return sample


async def train() -> None:
    with trace_step(0):
        await asyncio.gather(*(rollout(Sample(uid, group_id=0)) for uid in range(1, 9)))


folder = sys.argv[1] if len(sys.argv) > 1 else "traces"
configure_trace(TraceConfig(enabled=True, output_dir=folder))
run_id = trace_stats()["run_id"]  # the folder may hold other runs
asyncio.run(train())
close_trace()

with Run.open(folder, run=run_id) as run:
    for stage in run.stages():
        print(f"{stage['stage']}: {stage['count']} spans, p95 {stage['p95_s']:.3f} s")
