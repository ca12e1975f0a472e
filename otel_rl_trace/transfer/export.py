"""Writes a selection's spans in other tools' formats."""

import heapq
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

import duckdb
import msgspec

from otel_rl_exporters.format.perfetto import Slice, write_chrome_trace
from otel_rl_exporters.otlp.json_lines import otlp_json_line
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.database import script
from otel_rl_trace.analysis.ingest.storage import Storage
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.transfer.batches import batches

Format = Literal["perfetto", "otlp-json", "parquet", "csv"]
BY_SUFFIX: dict[str, Format] = {
    ".json": "perfetto",
    ".jsonl": "otlp-json",
    ".parquet": "parquet",
    ".csv": "csv",
}


def export(model: TraceModel, output: Path, kind: Format) -> int:
    """Returns how many spans were written."""
    write = _write_table if kind in ("parquet", "csv") else _write_trace
    with replacing(output, model.source.storage) as partial:
        return write(model, partial, kind)


@contextmanager
def replacing(output: Path, inputs: Storage | None) -> Iterator[Path]:
    """A file to write that then becomes `output`. A failure leaves what was there alone."""
    shards = inputs.shards() if inputs else ()
    if output.resolve() in {shard.local_path.resolve() for shard in shards if shard.local_path}:
        raise InputError(f"{output} is one of the trace files")
    partial = output.parent / f".{output.name}.{os.getpid()}.part"
    try:
        # DuckDB ignores an error at close. A descriptor that was open all along is told of it at `fsync`.
        with partial.open("wb") as witness:
            yield partial
            os.fsync(witness.fileno())
        partial.replace(output)
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"cannot write {output}: {getattr(error, 'strerror', error)}") from None
    finally:
        if partial.exists():
            partial.unlink()


def _write_table(model: TraceModel, file: Path, kind: Format) -> int:
    db = model.need("user_views")
    columns = "*"
    if kind == "csv":
        # A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first.
        text = db.column("SELECT column_name FROM (DESCRIBE spans) WHERE column_type = 'VARCHAR'")
        guarded = (rf"regexp_replace({name}, '^(\s*[=+\-@]|[\t\r])', '''\1') AS {name}" for name in text)
        columns = f"* REPLACE ({', '.join(guarded)})"
    table = db.connection.sql(f"SELECT {columns} FROM spans ORDER BY start_s")
    if kind == "csv":
        table.write_csv(str(file), header=True, use_tmp_file=False)
    else:
        table.write_parquet(str(file), use_tmp_file=False)
    return int(db.value("SELECT count(*) FROM spans"))


def _write_trace(model: TraceModel, file: Path, kind: Format) -> int:
    db = model.need("open_spans")
    db.execute(script(__package__, "exportable"))
    db.execute("CREATE OR REPLACE TABLE exported AS FROM all_ended")
    with file.open("wb") as opened:
        if kind == "perfetto":
            write_chrome_trace(opened, _all_lanes(model))
        else:
            opened.writelines(map(otlp_json_line, batches(model, "exported")))
    return int(db.value("SELECT count(*) FROM exported"))


class _Span(NamedTuple):
    id: int
    parent: int | None
    slice: Slice


def _all_lanes(model: TraceModel) -> Iterator[tuple[str, list[Slice]]]:
    """The slices that share a track, with the name of their section, trace by trace."""
    rows = model.db.stream(
        """SELECT coalesce(l.subject, 'rollout') || 's' AS section, e.trace::VARCHAR,
            e.span, e.parent, e.name,
            round((e.start_s - min(e.start_s) OVER ()) * 1e6)::BIGINT,
            round((e.end_s - min(e.start_s) OVER ()) * 1e6)::BIGINT,
            json_object('rollout', e.rollout, 'train_step', l.train_step, 'outcome', e.outcome,
                'error', l.error, 'actor', l.actor, 'host', l.host,
                'span_id', hex_id(e.span), 'parent_id', hex_id(e.parent))::VARCHAR,
            CASE WHEN l.attrs LIKE '{%' THEN l.attrs::VARCHAR ELSE '{}' END
        FROM exported e JOIN all_events l USING (row_id)
        ORDER BY min(e.start_s) OVER (PARTITION BY e.trace), e.trace, section"""
    )
    for (section, _), trace in groupby(rows, key=lambda row: row[:2]):
        spans = [_Span(span, parent, _slice(*columns)) for _, _, span, parent, *columns in trace]
        for lane in _lanes(spans):
            yield section, lane


def _slice(name: str, start_us: int, end_us: int, fields: str, attributes: str) -> Slice:
    ours = msgspec.json.decode(fields)
    args = {key: value for key, value in ours.items() if value is not None}
    for key, value in msgspec.json.decode(attributes).items():
        args[f"attrs.{key}" if key in ours else key] = value
    # Perfetto colours a slice by its name, and has no other mark for one that failed or never ended.
    if ours["outcome"] not in ("ok", "closed"):
        name = f"{name} ({ours['outcome']})"
    return Slice(name, start_us, end_us, args)


def _lanes(spans: list[_Span]) -> list[list[Slice]]:
    """Splits one trace into lanes, in which a slice lies inside another only if it descends from it.

    Perfetto takes a slice's parent from the times alone. So a span that overlaps a sibling, or does not fit
    in its parent, goes to the top of the first lane that is idle.
    """
    parents = {span.id: span.parent for span in spans}
    spans = sorted(spans, key=lambda s: (s.slice.start_us, -s.slice.end_us, _depth(s.id, parents)))
    lanes: list[list[Slice]] = []
    room: dict[int | None, tuple[int, int, int]] = {}  # under each span: its lane, free from, free until
    busy: list[tuple[int, int]] = []  # a heap of (until, lane)
    idle: list[int] = []  # a heap of lanes
    for span, parent, each in spans:
        until = max(each.end_us, each.start_us + 1)  # a point takes room too
        lane, free_from, free_until = room.get(parent, (0, 0, 0))
        if free_from <= each.start_us and until <= free_until:
            room[parent] = (lane, until, free_until)
        else:
            while busy and busy[0][0] <= each.start_us:
                heapq.heappush(idle, heapq.heappop(busy)[1])
            if not idle:
                idle.append(len(lanes))
                lanes.append([])
            lane = heapq.heappop(idle)
            heapq.heappush(busy, (until, lane))
        lanes[lane].append(each)
        room[span] = (lane, each.start_us, each.end_us)
    return lanes


def _depth(span: int, parents: dict[int, int | None]) -> int:
    ancestors: set[int] = set()  # a damaged file may make a span its own
    while (parent := parents.get(span)) is not None and parent not in ancestors:
        ancestors.add(parent)
        span = parent
    return len(ancestors)
