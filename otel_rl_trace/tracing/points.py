"""`trace_event`: spans of no length."""

from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from opentelemetry.context import get_current

from otel_rl_exporters.format.lines import end_line
from otel_rl_exporters.guard import Guard
from otel_rl_trace.tracing.block import Finished
from otel_rl_trace.tracing.call import Call
from otel_rl_trace.tracing.event import TraceEvent
from otel_rl_trace.tracing.keywords import ABSENT, by_keyword, shown_as_ordinary
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.runtime import active
from otel_rl_trace.tracing.span import RlSpan

Recorded = TraceEvent | list[TraceEvent] | None

_guard = Guard("recording an event")


class AlreadyRecorded(Finished):
    """Awaiting it gives the events that `trace_event` recorded."""

    __slots__ = ("_points",)

    def __init__(self, points: list[RlSpan]) -> None:
        self._points = points

    def result(self) -> Recorded:
        events = events_of(self._points)
        if len(events) == 1:
            return events[0]
        return events or None

    if TYPE_CHECKING:

        def __await__(self) -> Generator[Any, Any, Recorded]: ...


@shown_as_ordinary()
def trace_event(target: Any = ABSENT, name: str = ABSENT, /, **fields: Any) -> AlreadyRecorded:
    """Record a point event, at once. Awaiting the result is optional, and gives the event or events.

    trace_event(sample, "queued", depth=queue.qsize())
    """
    if name is ABSENT:
        target, name = by_keyword(fields, target=target, name=name)
    return AlreadyRecorded(record_points(active(), target, name, fields))


def record_points(
    pipeline: Pipeline | None, target: Any, stage: str, fields: Mapping[str, Any]
) -> list[RlSpan]:
    """Record an event for each rollout of `target`, unless tracing is off or paused."""
    if pipeline is not None and not pipeline.paused:
        with _guard:
            call = Call(pipeline, stage, fields, get_current())
            call.point(target)
            return call.spans
    return []


def events_of(points: list[RlSpan]) -> list[TraceEvent]:
    """Those that are a rollout's, as XTuner's events."""
    lines = (end_line(span, span.details) for span in points if span.details.rollout is not None)
    return [TraceEvent.from_dict(msgspec.to_builtins(line)) for line in lines]
