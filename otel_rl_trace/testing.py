"""Capture spans and events in your own tests."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.tracing import runtime
from otel_rl_trace.tracing.event import TraceEvent
from otel_rl_trace.xtuner.current import use_trace_recorder
from otel_rl_trace.xtuner.recorder import TraceRecorder
from otel_rl_trace.xtuner.store import InMemoryTraceStore

__all__ = ["Capture", "capture"]

_UNBOUNDED = 2**62


class Capture(SpanProcessor):
    """What was recorded inside `capture()`. It can still be read afterwards."""

    def __init__(self, recorder: TraceRecorder) -> None:
        self.recorder = recorder
        self.spans: list[ReadableSpan] = []
        """Ended OpenTelemetry spans, in the order in which they ended. A point event is one of no length."""

    @property
    def events(self) -> list[TraceEvent]:
        """Rollout events, as the trace files would have them."""
        return self.recorder.store.events()

    @property
    def stages(self) -> list[str]:
        """The name of each of `events`, in order, such as `judge.start`."""
        return [event.stage for event in self.events]

    def named(self, name: str) -> list[ReadableSpan]:
        """All ended spans of this name, in the order in which they ended."""
        return [span for span in self.spans if span.name == name]

    def span(self, name: str) -> ReadableSpan:
        """The one ended span of this name."""
        found = self.named(name)
        if len(found) != 1:
            names = sorted({span.name for span in self.spans})
            raise AssertionError(f"expected one span named {name!r}, found {len(found)} among {names}")
        return found[0]

    def on_end(self, span: ReadableSpan) -> None:
        """Keep a span that has ended. OpenTelemetry's SDK calls this."""
        self.spans.append(span)


@contextmanager
def capture(**settings: Any) -> Iterator[Capture]:
    """Record this process's spans in memory, in all threads, and put its own recorder back afterwards.

    It reads no `OTEL_RL_TRACE_*` variable and sends no OTLP. Keywords are `TraceConfig` settings.
    """
    defaults = {
        "enabled": True,
        "otlp_enabled": False,
        "max_events": _UNBOUNDED,
        "max_events_per_trace": _UNBOUNDED,
    }
    recorder = TraceRecorder(InMemoryTraceStore(TraceConfig.model_validate(defaults | settings)))
    captured = Capture(recorder)
    recorder.tracer_provider.add_span_processor(captured)
    recorder.store.pipeline.facade = recorder
    previous = runtime.swap(recorder.pipeline)
    try:
        with use_trace_recorder(recorder):
            yield captured
    finally:
        runtime.swap(previous)
        recorder.store.close()
