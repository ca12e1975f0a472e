"""`import` and `export`: traces from and to files of other formats."""

from pathlib import Path
from typing import Annotated, get_args

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis import export as exporting
from otel_rl_trace.analysis.words import counted
from otel_rl_trace.cli.options import (
    DEFAULT_FOLDER,
    AsJson,
    RunId,
    Steps,
    Task,
    TracePath,
    opened,
    writable_folder,
)
from otel_rl_trace.cli.output import print_json, say
from otel_rl_trace.importing.importer import DEFAULT_RUN_ID, import_logs


def import_(
    logs: Annotated[
        list[Path], typer.Argument(help="Logs with MX_REFIT_TIMING lines, or Ray Train's export events.")
    ],
    output_dir: Annotated[Path, typer.Option(help="The trace folder to add to.")] = DEFAULT_FOLDER,
    run_id: Annotated[str, typer.Option(help="The run to file them under.")] = DEFAULT_RUN_ID,
    as_json: AsJson = False,
) -> None:
    """Turn existing logs into spans. Importing twice adds nothing."""
    result = import_logs(logs, writable_folder(output_dir), run_id)
    if as_json:
        return print_json(result)
    say(
        f"Read {counted(result['read'], 'record')}: {result['added']:,} added to {output_dir}, "
        f"{result['already_there']:,} already there. Skipped {result['skipped']:,}."
    )
    if (train := result["train"])["events"]:
        say(
            f"Read {counted(train['events'], 'Ray Train event')}: "
            f"{counted(train['spans'], 'run or attempt', 'runs and attempts')} "
            f"added, {train['never_ended']:,} that never ended."
        )
    for problem in result["problems"]:
        say(f"  {problem['file']}:{problem['line']}: {problem['reason']}")
    if result["hidden_by_ray"]:
        say(
            f"Ray's log deduplication hid ranks: about {counted(result['hidden_by_ray'], 'record')}, marked "
            "[repeated Nx across cluster]. Set RAY_DEDUP_LOGS=0, or import the workers' own log files."
        )
    if result["time_estimated"]:
        say(
            f"The time of day was estimated for {counted(result['time_estimated'], 'record')} with no "
            f"timestamp; durations are exact."
        )


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    path: TracePath = DEFAULT_FOLDER,
    kind: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="perfetto (.json), otlp-json (.jsonl), parquet or csv; by default from the file's name.",
        ),
    ] = None,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """Write the spans for Perfetto, as OTLP JSON lines, as Parquet or as CSV."""
    formats: dict[str, exporting.Format] = {name: name for name in get_args(exporting.Format)} | {
        "chrome": "perfetto",
        "otlp": "otlp-json",
    }
    chosen = exporting.BY_SUFFIX.get(output.suffix.lower()) if kind is None else formats.get(kind)
    if chosen is None:
        raise InputError(f"give --format as one of {', '.join(get_args(exporting.Format))}")
    with opened(path, run, steps, task) as found:
        count = exporting.export(found.frame, output, chosen)
    if as_json:
        return print_json({"spans": count, "output": output, "format": chosen})
    say(
        f"Wrote {counted(count, 'span')} to {output}"
        + (". Open it in Perfetto's UI." if chosen == "perfetto" else ".")
    )
