"""XTuner's recorders: thin names over a store's pipeline."""

from collections.abc import Iterable
from typing import Any

import msgspec
from opentelemetry.sdk.trace import TracerProvider

from otel_rl_exporters.format.lines import SpanRecord
from otel_rl_exporters.format.schema import FORMAT_VERSION, Otel
from otel_rl_exporters.format.values import MAX_NAME_BYTES, clean_text
from otel_rl_exporters.guard import Guard
from otel_rl_trace import samples
from otel_rl_trace.samples.fields import split
from otel_rl_trace.tracing import clock
from otel_rl_trace.tracing.event import TraceEvent
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.points import events_of, record_points
from otel_rl_trace.xtuner.store import InMemoryTraceStore

_guard = Guard("recording an event")


class TraceRecorder:
    """Records into one store."""

    def __init__(self, store: InMemoryTraceStore) -> None:
        self.store = store
        self.pipeline: Pipeline | None = store.pipeline if store.config.enabled else None

    @property
    def tracer_provider(self) -> TracerProvider:
        """The SDK provider that our spans are on. Add your own span processors to it."""
        return self.store.pipeline.provider

    def record(self, target: Any, stage: str, **fields: Any) -> TraceEvent | None:
        """Record a point event for one sample. None if it has no uid."""
        return next(iter(events_of(record_points(self.pipeline, target, stage, fields))), None)

    def record_many(self, targets: Iterable[Any], stage: str, **fields: Any) -> list[TraceEvent]:
        """Record a point event for each sample that has a uid."""
        return events_of(record_points(self.pipeline, list(targets), stage, fields))

    async def mark(self, target: Any, stage: str, **fields: Any) -> TraceEvent | None:
        """`record`, for callers that await."""
        return self.record(target, stage, **fields)

    async def mark_many(self, targets: Iterable[Any], stage: str, **fields: Any) -> list[TraceEvent]:
        """`record_many`, for callers that await."""
        return self.record_many(targets, stage, **fields)


class NoopTraceRecorder:
    """Records nothing."""

    pipeline: Pipeline | None = None

    def record(self, *args: Any, **kwargs: Any) -> None:
        """Ignore the event, and return None."""
        return None

    def record_many(self, *args: Any, **kwargs: Any) -> list[TraceEvent]:
        """Ignore the events, and return an empty list."""
        return []

    async def mark(self, *args: Any, **kwargs: Any) -> None:
        """`record`, for callers that await."""
        return None

    async def mark_many(self, *args: Any, **kwargs: Any) -> list[TraceEvent]:
        """`record_many`, for callers that await."""
        return []


Recorder = TraceRecorder | NoopTraceRecorder


def build_trace_event(target: Any, stage: str, **fields: Any) -> TraceEvent | None:
    """The event for `target` as it is now, without recording it. None without a uid."""
    with _guard:
        own, given, _ = split(fields)
        if (rollout := samples.read(target, own)) is not None:
            name = clean_text(stage, MAX_NAME_BYTES)
            point = SpanRecord(name, Otel(FORMAT_VERSION, "point"), {}, clock.start()[0], None)
            point.kind = "point"
            point.end_us = point.start_us
            point.rollout = samples.complete(rollout)
            point.given = given
            point.error_msg = given.get("error_msg")
            return TraceEvent.from_dict(msgspec.to_builtins(point.end_line()) | {"otel": None})
    return None
