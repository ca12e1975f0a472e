"""Adds what logs hold to a trace folder, and nothing that is there already."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import Struct

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.values import clean_attributes
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.ingest.storage import LocalFiles
from otel_rl_trace.analysis.results.health import MOST_LOCATED, Problem
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.config import environment
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.refit.stages import MX_REFIT_TIMING_PREFIX
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.transfer.importing import dumps, nsight
from otel_rl_trace.transfer.importing.logs import read_once
from otel_rl_trace.transfer.importing.otlp_json import OtlpFiles
from otel_rl_trace.transfer.importing.otlp_spans import ImportedSpans, Process, Translator
from otel_rl_trace.transfer.importing.refit_logs import RefitLog, new_cycles, write_cycle
from otel_rl_trace.transfer.importing.train_events import TrainEvents, write_train_spans

DEFAULT_RUN_ID = "imported"
_DUMP = "rl.imported.dump"


class ImportedTrain(Struct):
    """What came from Ray Train's export events."""

    events: int  # how many events were read
    spans: int  # how many runs and attempts were added, or got their ends
    never_ended: int  # how many runs and attempts have no final status in these events


class ImportedDumps(Struct):
    """Dumps of PyTorch's Flight Recorder, one for each rank."""

    read: int  # how many dumps were read
    added: int  # how many of those were new to the folder


class Imported(Struct):
    """What was imported, by kind. The counts at the top level are of refit records, apart from `skipped`."""

    train: ImportedTrain  # what came from Ray Train's export events
    read: int  # how many refit records the logs have
    added: int  # how many of those were new to the folder
    already_there: int  # how many the folder had already
    skipped: int  # how many damaged lines or spans, of any kind, could not be used
    problems: list[Problem]  # where the first 20 of those are
    hidden_by_ray: int  # about how many records Ray's log deduplication hid
    time_estimated: int  # added records with no timestamp, whose time of day is estimated
    spans: ImportedSpans  # what came from OTLP JSON
    dumps: ImportedDumps  # what came from Flight Recorder dumps
    ranges: nsight.ImportedRanges  # what came from Nsight's exports


def import_logs(paths: Sequence[Path], folder: Path, run_id: str | None = None) -> Imported:
    """Write the files' OTLP spans, refit records and Ray Train events in `folder`, which must exist.

    Without `run_id`, spans stay in the run that they name.
    """
    refits = RefitLog()
    train = TrainEvents()
    otlp = OtlpFiles()
    exports = list(filter(nsight.is_export, paths))
    ranges = [each for path in exports for each in nsight.read(path)]
    dump_files, logs = dumps.part([path for path in paths if path not in exports])
    ranks = list(dumps.read(dump_files))
    read_once(logs, otlp, refits, train)
    cycles = refits.cycles
    problems = refits.problems + train.problems + otlp.problems
    if not cycles and not train.read and not otlp.spans and not ranks and not ranges:
        why = f" ({problems[0].file}, line {problems[0].line}: {problems[0].reason})" if problems else ""
        wanted = f"{MX_REFIT_TIMING_PREFIX} records, Ray Train events, OTLP JSON spans, Flight Recorder dumps"
        wanted += " or NVTX ranges"
        raise InputError(f"no {wanted} in {', '.join(map(str, paths))}{why}")
    with closing(Source(LocalFiles(folder))) as source:
        source.read_new()
        db = TraceModel(source, Selection()).need("refits")
        # A live cycle names its host, and a log line its address, so only the pids can be compared.
        known = db.tuples("SELECT digest, CASE WHEN imported THEN host END, pid FROM cycles")
        ended = db.tuples(
            """SELECT coalesce(attr(attrs, 'rl.train.attempt.id'), attr(attrs, 'rl.train.run.id')),
                bool_or(end_s IS NOT NULL OR attr(attrs, 'rl.train.imported') IS NULL)
            FROM selected_spans WHERE name IN ('train.run', 'train.attempt') GROUP BY 1"""
        )
        translator = Translator(db, otlp)
        dumped = set(db.column(f"SELECT attr(attrs, '{_DUMP}') FROM writers"))
        new_ranges = {each.id: each for each in ranges}
        for span in db.column("SELECT span FROM good_lines WHERE subject = 'other'") if ranges else ():
            new_ranges.pop(span, None)
    added = list(new_cycles(cycles, known))
    with _writing(folder, DEFAULT_RUN_ID if run_id is None else run_id) as pipeline:
        for cycle in added:
            write_cycle(pipeline, cycle)
        train_spans = write_train_spans(pipeline, train, dict(ended))
    for process in translator.processes(run_id, DEFAULT_RUN_ID):
        _write_process(folder, process)
    for pid, its in grouped(new_ranges.values(), lambda each: each.pid).items():
        resource = {
            names.RUN_ID: run_id or DEFAULT_RUN_ID,
            names.LAUNCH_ID: DEFAULT_RUN_ID,
            names.PROCESS_PID: pid,
        }
        _write_process(folder, Process(resource, list(map(nsight.line_of, its))))
    new_ranks = [each for each in ranks if each.digest not in dumped]
    for each in new_ranks:
        _write_dump(folder, DEFAULT_RUN_ID if run_id is None else run_id, each)
    return Imported(
        train=ImportedTrain(train.read, train_spans, train.never_ended()),
        read=len(cycles),
        added=len(added),
        already_there=len(cycles) - len(added),
        skipped=len(problems),
        problems=problems[:MOST_LOCATED],
        hidden_by_ray=sum(cycle.hidden for cycle in cycles),
        time_estimated=sum(cycle.estimated for cycle in added),
        spans=translator.counts,
        ranges=nsight.ImportedRanges(len(ranges), len(new_ranges), nsight.totals(ranges)),
        dumps=ImportedDumps(len(ranks), len(new_ranks)),
    )


def _write_process(folder: Path, process: Process) -> None:
    """In files of its own, which describe it and not this process."""
    with _writing(folder, DEFAULT_RUN_ID) as pipeline:
        assert pipeline.writer is not None
        pipeline.writer.resource = lambda: clean_attributes(process.resource)
        for line in process.lines:
            pipeline.emit(line)


def _write_dump(folder: Path, run_id: str, dump: dumps.RankDump) -> None:
    """As the last heartbeat of that rank."""
    with _writing(folder, run_id) as pipeline:
        assert pipeline.writer is not None
        ids = {names.RUN_ID: run_id, names.LAUNCH_ID: pipeline.launch_id}
        pipeline.writer.resource = lambda: ids | {names.PROCESS_RANK: dump.rank, _DUMP: dump.digest}
        pipeline.writer.record("heartbeat", {"collectives": dump.groups})


@contextmanager
def _writing(folder: Path, run_id: str) -> Iterator[Pipeline]:
    try:
        config = TraceConfig(
            enabled=True,
            output_dir=folder,
            run_id=run_id,
            launch_id="imported",  # the same each time, so that a version's ranks meet in one trace
            error_messages=environment.read("error_messages") or "redacted",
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
