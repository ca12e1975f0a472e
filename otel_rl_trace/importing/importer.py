"""Adds what logs hold to a trace folder, and nothing that is there already."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.files import MOST_LOCATED
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.selection import Selection
from otel_rl_trace.analysis.source import Source
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.importing.refit_logs import new_cycles, read_refit_log, write_cycle
from otel_rl_trace.importing.train_events import read_train_events, write_train_spans
from otel_rl_trace.refit.stages import MX_REFIT_TIMING_PREFIX
from otel_rl_trace.tracing.pipeline import Pipeline

DEFAULT_RUN_ID = "imported"


def import_logs(paths: Sequence[Path], folder: Path, run_id: str = DEFAULT_RUN_ID) -> Row:
    logs = [read_refit_log(path) for path in paths]
    cycles = [cycle for log in logs for cycle in log.cycles]
    train = read_train_events(paths)
    problems = [problem for log in logs for problem in log.problems] + train.problems
    if not cycles and not train.read:
        why = f" ({problems[0].file}, line {problems[0].line}: {problems[0].reason})" if problems else ""
        raise InputError(
            f"no {MX_REFIT_TIMING_PREFIX} records or Ray Train events in {', '.join(map(str, paths))}{why}"
        )
    with _existing(folder) as frame:
        # A live cycle names its host, and a log line its address, so only the pids can be compared.
        known = frame.db.execute(
            "SELECT digest, CASE WHEN imported THEN host END, pid FROM cycles"
        ).fetchall()
        ended = dict(
            frame.db.execute(
                """SELECT coalesce(attr(attrs, 'rl.train.attempt.id'), attr(attrs, 'rl.train.run.id')),
                bool_or(end_s IS NOT NULL OR attr(attrs, 'rl.train.imported') IS NULL)
            FROM chosen WHERE name IN ('train.run', 'train.attempt') GROUP BY 1"""
            ).fetchall()
        )
    added = list(new_cycles(cycles, known))
    with _writing(folder, run_id) as pipeline:
        for cycle in added:
            write_cycle(pipeline, cycle)
        train_spans = write_train_spans(pipeline, train, ended)
    return {
        "train": {"events": train.read, "spans": train_spans, "never_ended": train.never_ended()},
        "read": len(cycles),
        "added": len(added),
        "already_there": len(cycles) - len(added),
        "skipped": len(problems),
        "problems": [asdict(problem) for problem in problems[:MOST_LOCATED]],
        "hidden_by_ray": sum(cycle.hidden for cycle in cycles),
        "time_estimated": sum(cycle.estimated for cycle in added),
    }


@contextmanager
def _existing(folder: Path) -> Iterator[Frame]:
    source = Source(folder if folder.is_dir() else None)
    try:
        source.read_new()
        yield Frame(source, Selection())
    finally:
        source.db.close()


@contextmanager
def _writing(folder: Path, run_id: str) -> Iterator[Pipeline]:
    try:
        config = TraceConfig(
            enabled=True,
            output_dir=folder,
            run_id=run_id,
            launch_id="imported",  # the same each time, so that a version's ranks meet in one trace
            write_mode="direct",
            min_free_mb=0,
            otlp_enabled=False,
            otlp_sample_ratio=1,
        )
    except ValueError:
        raise InputError(f"{run_id!r} cannot be a run id") from None
    pipeline = Pipeline(config)
    try:
        yield pipeline
    finally:
        complete = pipeline.close()
    if pipeline.writer is not None and (dropped := sum(pipeline.writer.dropped.values())):
        raise InputError(f"{dropped} events could not be written to {folder}; mend that and import again")
    if not complete:
        raise InputError(f"not all could be written to {folder}; mend that and import again")
