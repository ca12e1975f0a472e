"""Arguments that several commands share."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import DownloadColumn, Progress

from otel_rl_exporters.jsonl.folders import require_local
from otel_rl_trace.analysis import InputError, Run
from otel_rl_trace.analysis.ingest.storage import is_url
from otel_rl_trace.cli.output import console
from otel_rl_trace.config import folders

FINDING = 1
FOLLOW_INTERVAL_S = 1.0
DEFAULT_LOCATION = "traces"
DEFAULT_FOLDER = Path(DEFAULT_LOCATION)
_LONG_LOAD_BYTES = 200 * 2**20


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number")
    return value


def amount(help: str, *names: str, most: float | None = None) -> typer.models.OptionInfo:
    """An option that takes a finite number of at least 0."""
    option: typer.models.OptionInfo = typer.Option(*names, min=0, max=most, callback=_finite, help=help)
    return option


# As text, since a `Path` would spoil a URL.
Location = Annotated[
    str,
    typer.Argument(help="A trace file, a folder of them or above that, or a URL such as s3://bucket/run."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Full = Annotated[
    bool,
    typer.Option("--full", help="Print all as JSON. With --json alone, over 150 kB is shortened to 50 kB."),
]
RunId = Annotated[str | None, typer.Option("--run", help="Only this run id.")]
Steps = Annotated[
    str | None, typer.Option("--step", "--steps", help="Only this step, or a range such as 3:7.")
]
Task = Annotated[str | None, typer.Option("--task", help="Only the rollouts of this task.")]
Limit = Annotated[int, typer.Option(min=1, help="How many of the latest to list in a table.")]
Gpus = Annotated[
    float | None, typer.Option("--gpus", help="How many GPUs the run had. By default, its Ray cluster's.")
]


@contextmanager
def opened(
    path: str | Path,
    run: str | None = None,
    steps: str | None = None,
    task: str | None = None,
    *,
    recent: bool = False,
    about: str | None = None,
) -> Iterator[Run]:
    """`Run.open`, with a progress bar on standard error for a long load."""
    errors = console(stderr=True)
    tenths = 0
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(), console=errors, transient=True)
    loading = bar.add_task("Reading")
    with ExitStack() as showing:

        def show(done: int, total: int) -> None:
            nonlocal tenths
            if errors.is_terminal and total >= _LONG_LOAD_BYTES:
                if not bar.live.is_started:
                    showing.enter_context(bar)
                bar.update(loading, completed=done, total=total)
            elif total >= 10 * _LONG_LOAD_BYTES and done * 10 // total > tenths:
                tenths = done * 10 // total
                errors.print(f"Read {tenths}0%")

        found = Run.open(path, run=run, steps=steps, task=task, recent=recent, progress=show, about=about)
    with found:
        yield found


def writable_folder(folder: Path) -> Path:
    try:
        require_local(folder)
    except ValueError as error:
        raise InputError(str(error)) from None
    folder = folders.lasting(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write to {folder}")
    folders.keep_out_of_uploads(folder)
    return folder


def path_first(first: str, second: str) -> tuple[str, str]:
    """Two arguments of which one is a path may come in either order. Returns the path first."""
    if exists(second) and not exists(first):
        return second, first
    return first, second


def exists(text: str) -> bool:
    """Whether an argument, which may be anything, names a file, a folder or a URL."""
    try:
        return is_url(text) or (bool(text) and Path(text).exists())
    except (OSError, ValueError):
        return False
