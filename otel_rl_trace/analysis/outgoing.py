"""From rows back to SDK spans, through the same `rebuild_span` as live OTLP."""

from collections.abc import Iterator
from typing import Any

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from otel_rl_exporters import attributes as names
from otel_rl_exporters.rebuild import rebuild_span
from otel_rl_exporters.schema import BAD_JSON, FORMAT_VERSION, Line, OtherLine, RolloutLine
from otel_rl_exporters.sender import BATCH_BYTES, BATCH_SPANS
from otel_rl_exporters.values import clean_attributes, clean_error
from otel_rl_trace.analysis.model.trace_model import TraceModel as Frame
from otel_rl_trace.tracing.pipeline import DEFAULT_SERVICE_NAME

_ENDINGS = {"ok": ".end", "closed": ".end"}


def batches(frame: Frame, table: str, shift_s: float = 0.0) -> Iterator[list[ReadableSpan]]:
    """The spans of `table`, which is shaped like `outgoing`, in batches that a gRPC receiver will take."""
    resources = {None: Resource({names.SERVICE_NAME: DEFAULT_SERVICE_NAME})}
    for writer, attrs in frame.db.execute(
        "SELECT writer, attrs FROM writers WHERE attrs LIKE '{%'"
    ).fetchall():
        resources[writer] = Resource(clean_attributes(msgspec.json.decode(attrs)))
    rows = frame.db.stream(
        f"""SELECT l.text, l.writer, hex_trace(o.trace), hex_id(o.span), hex_id(o.parent),
            o.name, o.point, o.end_s, o.duration_s, o.outcome
        FROM {table} o JOIN clean_lines l USING (row_id) ORDER BY o.trace, o.start_s"""
    )
    batch: list[ReadableSpan] = []
    size = 0
    for text, writer, *columns in rows:
        if batch and (len(batch) == BATCH_SPANS or size + len(text) > BATCH_BYTES):
            yield batch
            batch, size = [], 0
        size += len(text)
        batch.append(
            _span(msgspec.json.decode(text), resources.get(writer, resources[None]), shift_s, *columns)
        )
    if batch:
        yield batch


def _span(
    line: dict[str, Any],
    resource: Resource,
    shift_s: float,
    trace: str,
    span: str,
    parent: str | None,
    name: str,
    point: bool,
    end_s: float,
    duration_s: float,
    outcome: str,
) -> ReadableSpan:
    otel = line["otel"] or {}
    otel |= {
        "v": FORMAT_VERSION,
        "kind": "point" if point else "end",
        "trace": trace,
        "span": span,
        "parent": parent,
    }
    otel["attrs"] = clean_attributes(otel.get("attrs"))
    line |= {"otel": otel, "timestamp_s": end_s + shift_s}
    if not point:
        otel["outcome"] = outcome
        line |= {"stage": name + _ENDINGS.get(outcome, ".error"), "elapsed_s": duration_s}
    if outcome == "stuck":
        otel |= {"links": None, "attrs": otel["attrs"] | {names.STUCK_IN: name}}
        line |= {"stage": "rl.stuck.error", "error_msg": clean_error(f"still in {name}")}
    elif outcome == "unfinished":
        line["error_msg"] = "the span never ended"
    try:
        return _rebuild(line, resource, shift_s)
    except (*BAD_JSON, KeyError, TypeError):
        # Damage in the parts that are rarely there costs only those parts.
        otel |= {"links": None, "events": None, "span_kind": None, "library": None}
        return _rebuild(line | {"uid": str(line["uid"]), "session_uid": None}, resource, shift_s)


def _rebuild(fields: dict[str, Any], resource: Resource, shift_s: float) -> ReadableSpan:
    line: Line = (
        msgspec.convert(fields, OtherLine)
        if fields["trace_id"] is None
        else msgspec.convert(fields, RolloutLine)
    )
    for event in (line.otel and line.otel.events) or ():
        event.timestamp_s += shift_s
    return rebuild_span(line, resource)
