"""Hands our spans to the application's own span processors and providers."""

import threading

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from otel_rl_exporters import process
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_trace.tracing.sdk import Processor, processors_of, tell_of_ending

_CLOSE_TIMEOUT_S = 10.0

_guard = Guard("passing a span to the application's processor")


class Listeners(Processor):
    """The processors added to our provider. One that raises costs the others and the files nothing."""

    def __init__(self) -> None:
        self.processors: tuple[SpanProcessor, ...] = ()
        self._closed = False
        self.after_fork()

    def add(self, processor: SpanProcessor) -> None:
        self.processors = (*self.processors, processor)
        process.adopt(self)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        for processor in self.processors:
            with _guard:
                processor.on_start(span, parent_context=parent_context)

    def on_ending(self, span: Span) -> None:
        for processor in self.processors:
            with _guard:
                tell_of_ending(processor, span)

    def on_end(self, span: ReadableSpan) -> None:
        for processor in self.processors:
            with _guard:
                processor.on_end(span)

    def flush(self, timeout_s: float) -> bool:
        """The SDK's batch processor ignores its timeout, so the wait is for a thread of ours."""
        flushable = [p for p in self.processors if _can_flush(p)]
        if not flushable:
            return True
        flushed: list[bool] = []
        done = process.Bell()
        # After one that is still stuck, no second thread is left to pile up behind it.
        flushing = self._flushing

        def flush_all() -> None:
            if flushing.acquire(timeout=max(timeout_s, 0)):
                for processor in flushable:
                    with _guard:
                        flushed.append(processor.force_flush(max(int(timeout_s * 1000), 1)) is not False)
                flushing.release()
            done.ring()

        if not process.start_thread("otel-rl-trace-flush", flush_all):
            flush_all()
        done.wait(max(timeout_s, 0))
        return flushed.count(True) == len(flushable)

    def close(self) -> bool:
        """Flush only: the processors are the application's, and may serve another provider too."""
        if self._closed:
            return True
        self._closed = True
        flushed = self.flush(_CLOSE_TIMEOUT_S)
        if not flushed:
            warn_once("a span processor of the application's did not flush, and may have lost spans.")
        return flushed

    def shutdown(self) -> None:
        """When the application shuts our provider down."""
        self._closed = True
        for processor in self.processors:
            with _guard:
                processor.shutdown()

    def after_fork(self) -> None:
        self._flushing = threading.Lock()


class Forwarder(Processor):
    """Passes spans on to another provider, which its owner flushes.

    With no provider it follows the global one, which the application may set later.
    """

    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._provider = provider

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        self._processors().on_start(span, parent_context)

    def on_ending(self, span: Span) -> None:
        tell_of_ending(self._processors(), span)

    def on_end(self, span: ReadableSpan) -> None:
        self._processors().on_end(span)

    def _processors(self) -> SpanProcessor:
        provider = self._provider or trace.get_tracer_provider()
        processors = processors_of(provider)
        if processors is not None:
            return processors
        if not isinstance(provider, (trace.ProxyTracerProvider, trace.NoOpTracerProvider)):
            warn_once(
                f"spans are not forwarded to the global provider, a {type(provider).__name__}: "
                "it is not the SDK's, and does not wrap one."
            )
        return SpanProcessor()


def _can_flush(processor: SpanProcessor) -> bool:
    return getattr(type(processor), "force_flush", SpanProcessor.force_flush) is not SpanProcessor.force_flush
