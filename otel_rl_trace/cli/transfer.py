"""`import` and `export`: traces from and to files of other formats."""

import shlex
from pathlib import Path
from typing import Annotated, get_args

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.ingest.storage import storage_at
from otel_rl_trace.analysis.results.phrases import count_of, seconds, whole
from otel_rl_trace.cli.options import (
    DEFAULT_FOLDER,
    DEFAULT_LOCATION,
    AsJson,
    Location,
    RunId,
    Steps,
    Task,
    opened,
    writable_folder,
)
from otel_rl_trace.cli.output import Column, print_json, print_table, say
from otel_rl_trace.transfer import export as exporting
from otel_rl_trace.transfer.archive.records import Restored, restore
from otel_rl_trace.transfer.importing.importer import import_logs
from otel_rl_trace.transfer.importing.otlp_spans import ImportedSpans
from otel_rl_trace.transfer.tensorboard import write_tensorboard

_MOST_RANGES = 15
_RANGE_COLUMNS = [
    Column("range", "name"),
    Column("count", "count", whole),
    Column("total", "duration_s", seconds),
    Column("kernels", "kernel_s", seconds, "the time of its GPU kernels, without those of NCCL"),
    Column("communication", "communication_s", seconds, "the time of NCCL's kernels"),
    Column("GPU idle", "idle_s", seconds),
]


def import_(
    logs: Annotated[
        list[Path],
        typer.Argument(
            help="Logs with MX_REFIT_TIMING lines, Ray Train's export events, OTLP JSON, "
            "indented or in lines, such as XTuner's or an engine's spans; Flight Recorder dumps, or their "
            "folder; or Nsight's SQLite export."
        ),
    ],
    output_dir: Annotated[Path, typer.Option(help="The trace folder to add to.")] = DEFAULT_FOLDER,
    run_id: Annotated[
        str | None, typer.Option(help='The run to file them under; by default their own, or "imported".')
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn existing logs into spans. Importing twice adds nothing."""
    result = import_logs(logs, writable_folder(output_dir), run_id)
    if as_json:
        return print_json(result)
    if result.spans.read:
        _say_of_spans(result.spans, output_dir)
    if result.dumps.read:
        command = f"otel-rl-trace stuck {shlex.quote(str(output_dir))}"
        say(
            f"Read {count_of(result.dumps.read, 'Flight Recorder dump')}: {result.dumps.added:,} added. "
            f"See who waits for whom with: {command}",
            keep=[command],
        )
    if result.ranges.read:
        say(
            f"Read {count_of(result.ranges.read, 'NVTX range')}: {result.ranges.added:,} added to "
            f"{output_dir}.",
            keep=[output_dir],
        )
        print_table("The longest, by name", _RANGE_COLUMNS, result.ranges.totals[:_MOST_RANGES])
    if result.read or not (result.spans.read or result.dumps.read or result.ranges.read):
        say(
            f"Read {count_of(result.read, 'record')}: {result.added:,} added to {output_dir}, "
            f"{result.already_there:,} already there. Skipped {result.skipped:,}.",
            keep=[output_dir],
        )
    elif result.skipped:
        say(f"Skipped {count_of(result.skipped, 'damaged line or span', 'damaged lines or spans')}:")
    train = result.train
    if train.events:
        say(
            f"Read {count_of(train.events, 'Ray Train event')}: "
            f"{count_of(train.spans, 'run or attempt', 'runs and attempts')} "
            f"added, {train.never_ended:,} that never ended."
        )
    for problem in result.problems:
        say(f"  {problem.file}:{problem.line}: {problem.reason}", keep=[problem.file])
    if result.hidden_by_ray:
        say(
            f"Ray's log deduplication hid ranks: about {count_of(result.hidden_by_ray, 'record')}, marked "
            "[repeated Nx across cluster]. Set RAY_DEDUP_LOGS=0, or import the workers' own log files."
        )
    if result.time_estimated:
        say(
            f"The time of day was estimated for {count_of(result.time_estimated, 'record')} with no "
            f"timestamp; durations are exact."
        )


def _say_of_spans(spans: ImportedSpans, folder: Path) -> None:
    say(
        f"Read {count_of(spans.read, 'span')}: {spans.added:,} added to {folder}, "
        f"{spans.already_there:,} already there.",
        keep=[folder],
    )
    if spans.traced_live:
        say(
            f"Left out {count_of(spans.traced_live, 'span')} of rollouts that this folder has already, from "
            "our own tracer. To read XTuner's spans of them, import into another folder."
        )
    if spans.in_no_rollout:
        say(
            f"Left out {count_of(spans.in_no_rollout, 'span')} in no rollout, with no xtuner.rollout_id and "
            "no parent of ours."
        )


def export(
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="The file to write. For tensorboard a folder; for jsonl either."),
    ],
    path: Location = DEFAULT_LOCATION,
    kind: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="perfetto (.json), otlp-json (.jsonl), parquet or csv, by default from the file's name; "
            "jsonl for the records as they were written; or tensorboard.",
        ),
    ] = None,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """Write the spans for Perfetto, as OTLP JSON lines, Parquet or CSV; or the steps for TensorBoard."""
    if kind == "jsonl":
        if (run, steps, task) != (None, None, None):
            raise InputError("--format jsonl gives every record back, and takes no --run, --step or --task")
        return _print_restored(restore(storage_at(path), output), as_json)
    if kind == "tensorboard":
        with opened(path, run, steps, task) as found:
            count = write_tensorboard(found.model, output)
        if as_json:
            return print_json({"steps": count, "output": output, "format": kind})
        command = f"tensorboard --logdir {shlex.quote(str(output))}"
        return say(f"Wrote {count_of(count, 'step')}. See them with: {command}", keep=[command])
    known_kind = _format_of(output, kind)
    with opened(path, run, steps, task) as found:
        count = exporting.export(found.model, output, known_kind)
    if as_json:
        return print_json({"spans": count, "output": output, "format": known_kind})
    hint = " Open it in Perfetto's UI." if known_kind == "perfetto" else ""
    say(f"Wrote {count_of(count, 'span')} to {output}.{hint}", keep=[output])


def _print_restored(result: Restored, as_json: bool) -> None:
    if as_json:
        return print_json(result)
    say(f"Wrote {count_of(result.lines, 'line')} to {result.output}.", keep=[result.output])
    if result.damaged:
        lines = count_of(result.damaged, "damaged line")
        say(f"Kept {lines} aside, in {result.damaged_file}.", keep=[result.damaged_file])


def _format_of(output: Path, given: str | None) -> exporting.Format:
    names = get_args(exporting.Format)
    by_name: dict[str, exporting.Format] = {"chrome": "perfetto", "otlp": "otlp-json"}
    by_name.update(zip(names, names, strict=True))
    found = exporting.BY_SUFFIX.get(output.suffix.lower()) if given is None else by_name.get(given)
    if found is None:
        raise InputError(f"give --format as one of {', '.join(names)}, jsonl, tensorboard")
    return found
