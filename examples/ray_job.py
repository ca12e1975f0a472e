"""Trace rollouts across Ray actors. Each is one trace, nested over three processes.

python examples/ray_job.py [FOLDER]
"""

import asyncio
import sys

import ray

from otel_rl_trace import (
    TraceConfig,
    configure_trace,
    trace_function,
    trace_runtime_env,
    trace_span,
    trace_step,
)


@ray.remote
class Engine:
    async def generate(self, prompt: str) -> str:
        # No sample is passed here: the rollout came along with the call.
        async with trace_span(None, "engine.generate", input_tokens=len(prompt.split())):
            await asyncio.sleep(0.05)
            return prompt.upper()


@ray.remote
class Agent:
    def __init__(self, engine) -> None:
        self.engine = engine

    @trace_function("agent.run")
    async def run(self, sample: dict) -> dict:
        return sample | {
            "response": await self.engine.generate.remote(sample["prompt"]),
            "status": "completed",
        }


folder = sys.argv[1] if len(sys.argv) > 1 else "traces"
configure_trace(TraceConfig(enabled=True, output_dir=folder))
ray.init(runtime_env=trace_runtime_env())  # on several nodes, the folder should be a shared one
agent = Agent.remote(Engine.remote())

samples = [{"task_name": "echo", "uid": uid, "group_id": 0, "prompt": "say this loudly"} for uid in range(4)]
with trace_step(0), trace_span(samples, "generate_group"):
    samples[:] = ray.get([agent.run.remote(sample) for sample in samples])
print(f"Traced {len(samples)} rollouts into {folder}")
