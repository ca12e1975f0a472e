"""XTuner's analysis functions, over our one engine."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle, groupby
from pathlib import Path
from typing import Any, get_args

import msgspec

from otel_rl_exporters.format.schema import encode_line
from otel_rl_exporters.guard import logger
from otel_rl_trace.analysis.database import Database, Row, script
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.files import Piece, Shard
from otel_rl_trace.analysis.source import Source
from otel_rl_trace.config.settings import TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH, TraceViewerScope
from otel_rl_trace.tracing.event import KEYS, TraceEvent, line_of

# The payload's colours and sizes are part of its format.
_COLOURS = "#2563eb #059669 #d97706 #7c3aed #dc2626 #0891b2 #9333ea #4d7c0f #be123c #0f766e #b45309 #475569"
_LANE_PX, _ROW_PX, _THINNEST_PERCENT, _SHORTEST_S = 22, 56, 0.2, 0.001
_LABELS = {
    "producer.sample_group": "sampler",
    "producer.generate_group": "producer.generate",
    "producer.put_generated_group": "producer.put",
    "rollout_controller.generate": "rollout.generate",
    "rollout_engine.generate": "engine.generate",
    "judger.judge": "judger",
}


def load_trace_jsonl(path: str | os.PathLike[str]) -> list[TraceEvent]:
    """The rollout events of a file or a folder, in file order. Damaged lines are skipped, with a warning."""
    source = Source(Path(path).expanduser())
    try:
        source.read_new()
        source.require_lines(allow_empty=True)
        count, problems = source.skipped()
        if count:
            first = problems[0]
            logger.warning("otel-rl-trace: skipped %d line(s), first %s:%s", count, first.file, first.line)
        lines = source.db.stream("SELECT text FROM clean_lines WHERE rollout IS NOT NULL ORDER BY row_id")
        return [TraceEvent.from_dict(msgspec.json.decode(text)) for (text,) in lines]
    finally:
        source.db.close()


def build_viewer_payload_from_events(
    events: Iterable[TraceEvent],
    *,
    trace_source: str,
    scope: TraceViewerScope = TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH,
) -> dict[str, Any]:
    """XTuner's view of what is running. Ages count from now."""
    with _loaded(events) as db:
        return viewer_payload(db, trace_source, scope)


def build_hotspot_payload_from_events(
    events: Iterable[TraceEvent],
    *,
    trace_source: str,
    scope: TraceViewerScope = TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH,
) -> dict[str, Any]:
    """XTuner's stage statistics and nested bars. Open spans run to the last event in scope."""
    with _loaded(events) as db:
        _choose(db, scope)
        spans = db.rows(
            """SELECT rollout AS trace_id, name AS span, label AS display_stage, start_s, until_s AS end_s,
                length_s AS duration_s, ending AS outcome, depth, task AS task_name, uid, status, train_step,
                worker_rank, error AS error_msg
            FROM scoped_spans JOIN scoped_depths USING (row_id) ORDER BY rollout, start_s, depth, until_s"""
        )
        stats = db.rows(
            """SELECT label AS stage, count(*) AS count, count(*) FILTER (ending = 'open') AS open_count,
                count(*) FILTER (ending = 'error') AS error_count,
                sum(length_s) AS total_s, avg(length_s) AS avg_s, quantile_cont(length_s, 0.5) AS p50_s,
                quantile_cont(length_s, 0.95) AS p95_s, max(length_s) AS max_s
            FROM scoped_spans GROUP BY label ORDER BY p95_s DESC, total_s DESC, label"""
        )
    colours = dict(zip(sorted(row["stage"] for row in stats), cycle(_COLOURS.split())))
    rows = [_bars(list(own), colours) for _, own in groupby(spans, key=lambda span: span["trace_id"])]
    rows.sort(key=lambda row: -row["duration_s"])
    start_s = min((row["start_s"] for row in rows), default=0.0)
    end_s = max((row["end_s"] for row in rows), default=1.0)
    return {
        "title": "Producer Trace Hotspots",
        "trace_source": trace_source,
        "scope": scope,
        "task_count": len(rows),
        "span_count": len(spans),
        "raw_span_count": len(spans),
        "timeline_start_s": start_s,
        "timeline_end_s": end_s,
        "timeline_duration_s": max(end_s - start_s, _SHORTEST_S),
        "max_task_duration_s": rows[0]["duration_s"] if rows else 0.0,
        "scale_mode": "task_relative",
        "stage_colors": colours,
        "stage_stats": stats,
        "rows": rows,
    }


def viewer_payload(db: Database, trace_source: str, scope: str) -> dict[str, Any]:
    now_s = time.time()
    _choose(db, scope)
    timelines: dict[str, list[Row]] = {}
    for (text,) in db.execute(
        "SELECT text FROM clean_lines SEMI JOIN scoped USING (row_id) ORDER BY at_s, row_id"
    ).fetchall():
        event = msgspec.json.decode(text)
        timelines.setdefault(event["trace_id"], []).append({key: event[key] for key in KEYS})
    rows = db.rows(
        """SELECT rollout AS trace_id, latest.task AS task_name, latest.uid, latest.status,
            latest.stage AS latest_stage, latest.at_s AS latest_timestamp_s, event_count, open_span,
            CASE WHEN since_s IS NOT NULL THEN greatest($now_s - since_s, 0) END AS open_age_s
        FROM (
            SELECT rollout, count(*) AS event_count,
                arg_max({task: task, uid: uid, status: status, stage: name || edge, at_s: at_s},
                    (at_s, row_id)) AS latest
            FROM scoped GROUP BY rollout
        ) LEFT JOIN (
            SELECT rollout, arg_max(name, (start_s, row_id)) AS open_span, max(start_s) AS since_s
            FROM scoped_spans WHERE ending = 'open' GROUP BY rollout
        ) USING (rollout)
        ORDER BY since_s NULLS LAST, latest_timestamp_s DESC, rollout""",
        now_s=now_s,
    )
    summaries = db.rows(
        """SELECT name AS span, count(*) AS open_count, max(age_s) AS oldest_age_s,
            quantile_cont(age_s, 0.5) AS p50_age_s, quantile_cont(age_s, 0.95) AS p95_age_s,
            first(rollout ORDER BY start_s, row_id) AS oldest_trace_id,
            first(task ORDER BY start_s, row_id) AS oldest_task_name,
            first(uid ORDER BY start_s, row_id) AS oldest_uid
        FROM (SELECT *, greatest($now_s - start_s, 0) AS age_s FROM scoped_spans WHERE ending = 'open')
        GROUP BY name ORDER BY oldest_age_s DESC, open_count DESC, name""",
        now_s=now_s,
    )
    running = Counter(_label(row["open_span"]) for row in rows if row["open_span"] is not None)
    return {
        "generated_at_s": now_s,
        "trace_dir": trace_source,
        "scope": scope,
        "event_count": sum(row["event_count"] for row in rows),
        "raw_event_count": db.value("SELECT count(rollout) FROM good_lines"),
        "trace_count": len(rows),
        "open_trace_count": running.total(),
        "task_summary": {
            "total_tasks": len(rows),
            "running_tasks": running.total(),
            "completed_tasks": len(rows) - running.total(),
            "current_stage_counts": dict(running.most_common()),
        },
        "latest_stage_counts": dict(Counter(row["latest_stage"] for row in rows).most_common()),
        "open_span_summaries": [row | {"oldest_uid": _uid(row["oldest_uid"])} for row in summaries],
        "rows": [row | {"uid": _uid(row["uid"])} for row in rows],
        "timelines": timelines,
    }


@contextmanager
def _loaded(events: Iterable[TraceEvent]) -> Iterator[Database]:
    def encoded(event: TraceEvent) -> bytes:
        line = line_of(event)
        line.otel = getattr(event, "otel", None)
        return encode_line(line)

    source, lines = Source(None), list(map(encoded, events))
    try:
        source.add([Piece(Shard(Path("events")), 0, 0, 1, len(lines), b"".join(lines))])
        yield source.db
    finally:
        source.db.close()


def _choose(db: Database, scope: str) -> None:
    if scope not in get_args(TraceViewerScope):
        raise InputError(f"scope must be one of {', '.join(get_args(TraceViewerScope))}, not {scope!r}")
    names = [name for (name,) in db.execute("SELECT DISTINCT name FROM paired").fetchall()]
    db.execute(
        """CREATE OR REPLACE TABLE labels AS
        SELECT unnest($names::VARCHAR[]) AS name, unnest($labels::VARCHAR[]) AS label""",
        names=names,
        labels=list(map(_label, names)),
    )
    db.execute(
        """CREATE OR REPLACE TABLE latest_batch AS
        SELECT arg_max(batch,
            (coalesce(train_step, -1), coalesce(model_step, -1), coalesce(future_step, -1), at_s)) AS batch
        FROM good_lines WHERE batch IS NOT NULL AND $latest""",
        latest=scope == TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH,
    )
    db.execute(script("xtuner"))


def _label(name: str) -> str:
    name = name.removeprefix("xtuner.")
    return _LABELS.get(name, name)


def _uid(text: str | None) -> int | str | None:
    return None if text is None else msgspec.json.decode(text)


def _bars(spans: list[Row], colours: dict[str, str]) -> Row:
    start_s, end_s = spans[0]["start_s"], max(span["end_s"] for span in spans)
    scale_s = max(end_s - start_s, _SHORTEST_S)
    for span in spans:
        left = (span["start_s"] - start_s) / scale_s * 100
        width = max(min(span["duration_s"] / scale_s * 100, 100 - left), _THINNEST_PERCENT)
        span["uid"] = _uid(span["uid"])
        span.update(
            left_pct=left,
            width_pct=width,
            top_px=span["depth"] * _LANE_PX,
            color=colours[span["display_stage"]],
        )
    return {
        **{key: spans[-1][key] for key in ("trace_id", "task_name", "uid")},
        "duration_s": end_s - start_s,
        "start_s": start_s,
        "end_s": end_s,
        "row_height_px": _ROW_PX + (max(span["depth"] for span in spans) + 1) * _LANE_PX,
        "spans": spans,
    }
