"""`otel-rl-trace demo`."""

import asyncio
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otel_rl_trace.analysis import InputError, Run
from otel_rl_trace.analysis.words import seconds, whole
from otel_rl_trace.cli.output import Column, print_json, print_table, say
from otel_rl_trace.demo.cluster import private_ray
from otel_rl_trace.integrations.ray.env import trace_runtime_env
from otel_rl_trace.tracing.config import TraceConfig
from otel_rl_trace.tracing.runtime import close_trace, configure_trace

if TYPE_CHECKING:
    from otel_rl_trace.demo.job import StepResult

_STAGE_COLUMNS = [
    Column("stage", "stage"),
    Column("count", "count", whole),
    Column("p50", "p50_s", seconds),
    Column("p95", "p95_s", seconds),
    Column("max", "max_s", seconds),
    Column("errors", "errors", whole),
    Column("open", "open", whole),
]


def demo(
    output_dir: Annotated[Path, typer.Option(help="Folder for the trace files.")] = Path("traces"),
    steps: Annotated[int, typer.Option(min=1, help="Train steps.")] = 10,
    seed: Annotated[int, typer.Option(help="Seed for the prompts and the sampling.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Trace a small GRPO job on a private local Ray cluster."""
    folder = _writable(output_dir)
    config = TraceConfig(enabled=True, output_dir=folder, forward_otlp_headers=True)
    pipeline = configure_trace(config).pipeline
    if pipeline is None:
        raise InputError("OTEL_SDK_DISABLED is true, so the demo would record nothing")
    results: list[StepResult] = []

    def show(result: "StepResult") -> None:
        results.append(result)
        bar = "#" * round(result.reward * 30)
        say(
            f"step {result.step:2}  {seconds(result.seconds):>7}  reward {result.reward:.2f}  {bar}",
            stderr=as_json,
        )

    say(
        "Starting a private Ray cluster: a controller, two rollout workers, a judger and a learner.",
        stderr=as_json,
    )
    say(
        "The learning and the weight transfers are real. Generation and judging times are simulated.",
        stderr=as_json,
    )
    with private_ray(runtime_env=trace_runtime_env()):
        from otel_rl_trace.demo.job import Job

        job = Job(seed)
        asyncio.run(job.run(steps, show))
        close_trace()

    with Run.open(folder, run=pipeline.run_id) as run:
        stages = run.stages()
    if as_json:
        rewards = [result.reward for result in results]
        print_json({"run_id": pipeline.run_id, "output_dir": folder, "rewards": rewards, "stages": stages})
        return
    print_table(f"Run {pipeline.run_id}, read back from {folder}", _STAGE_COLUMNS, stages)
    say()
    if pipeline.sender is None:
        say("Set OTEL_EXPORTER_OTLP_ENDPOINT to send the spans to Jaeger, Tempo or a collector too.")
    elif not pipeline.sender.dropped:
        say(f"The spans were also sent to {pipeline.sender.destination}.")


def _writable(folder: Path) -> Path:
    folder = Path(os.path.abspath(folder.expanduser()))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write to {folder}")
    return folder
