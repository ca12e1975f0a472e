"""`otel-rl-trace demo`."""

import os
import shlex
import shutil
import signal
import sys
import webbrowser
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from otel_rl_trace.analysis import InputError, Run
from otel_rl_trace.analysis.results.phrases import seconds
from otel_rl_trace.analysis.tables.stages import stages as stages_of
from otel_rl_trace.cli.options import DEFAULT_FOLDER, AsJson, writable_folder
from otel_rl_trace.cli.output import print_json, print_table, say, say_as_it_is
from otel_rl_trace.cli.report import STAGE_COLUMNS
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.demo.cluster import private_ray
from otel_rl_trace.demo.faults import COMMANDS, Fault
from otel_rl_trace.integrations.ray.env import trace_runtime_env
from otel_rl_trace.tracing.runtime import close_trace
from otel_rl_trace.viewer import start_trace_viewer
from otel_rl_trace.xtuner.current import configure_trace

if TYPE_CHECKING:
    from otel_rl_trace.demo.job import StepResult

_COLUMNS = [column for column in STAGE_COLUMNS if column.title not in ("total", "self")]


def demo(
    output_dir: Annotated[Path, typer.Option(help="Folder for the trace files.")] = DEFAULT_FOLDER,
    steps: Annotated[int, typer.Option(min=1, help="Train steps.")] = 10,
    seed: Annotated[int, typer.Option(help="Seed for the prompts and the sampling.")] = 0,
    fault: Annotated[
        Fault | None, typer.Option(help="Something to go wrong, for the other commands to find.")
    ] = None,
    view: Annotated[bool, typer.Option("--view", help="Open the viewer on the running job.")] = False,
    as_json: AsJson = False,
) -> None:
    """Trace a small GRPO job on a private local Ray cluster."""
    folder = writable_folder(output_dir)
    config = TraceConfig(enabled=True, output_dir=folder, forward_otlp_headers=True, heartbeat_interval_s=1)
    pipeline = configure_trace(config).pipeline
    if pipeline is None:
        raise InputError("OTEL_SDK_DISABLED is true, so the demo would record nothing")
    tell = partial(say, stderr=as_json)  # JSON has standard output to itself
    results: list[StepResult] = []
    viewer = start_trace_viewer(folder, run=pipeline.run_id) if view else None
    if viewer is not None:
        tell(f"Producer Trace Viewer: {viewer.url}")
        if sys.platform == "darwin" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY"):
            webbrowser.open(viewer.url)

    def show(result: "StepResult") -> None:
        results.append(result)
        bar = "#" * round(result.reward * 30)
        tell(f"step {result.step:2}  {seconds(result.seconds):>7}  reward {result.reward:.2f}  {bar}")

    tell("Starting a private Ray cluster: a controller, two rollout workers, a judger and a learner.")
    tell("The learning and the weight transfers are real. Generation and judging times are simulated.")
    tell("Each step's line has its time and its mean reward, from 0 to 1. The bar is that reward.")
    with private_ray(runtime_env=trace_runtime_env()):
        from otel_rl_trace.demo.job import Job

        job = Job(seed, fault)
        if stopped := job.run(steps, show):
            tell(f"Stopping: {stopped}.")
        close_trace()

    with Run.open(folder, run=pipeline.run_id) as run:
        stages = stages_of(run.model)
    if as_json:
        rewards = [result.reward for result in results]
        print_json({"run_id": pipeline.run_id, "output_dir": folder, "rewards": rewards, "stages": stages})
    else:
        print_table(f"Run {pipeline.run_id}, read back from {folder}", _COLUMNS, stages)
        say()
        arguments = [COMMANDS[fault] if fault else "report", str(output_dir), "--run", pipeline.run_id]
        say_as_it_is(f"Next: {shlex.join([*_own_command(), *arguments])}")
        if pipeline.sender is None:
            say("Set OTEL_EXPORTER_OTLP_ENDPOINT to send the spans to Jaeger, Tempo or a collector too.")
        elif not pipeline.sender.dropped:
            say(f"The spans were also sent to {pipeline.sender.destination}.")
    if viewer is not None:
        tell(f"The viewer stays up at {viewer.url} until you press Ctrl-C.")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler would print a stack
        with viewer, suppress(KeyboardInterrupt):
            viewer.process.wait()


def _own_command() -> list[str]:
    """After `make demo`, the command is in a virtual environment that is not on the PATH."""
    if shutil.which("otel-rl-trace"):
        return ["otel-rl-trace"]
    if sys.argv[0].endswith(".py"):
        return [sys.executable, "-m", "otel_rl_trace"]
    return [sys.argv[0]]
