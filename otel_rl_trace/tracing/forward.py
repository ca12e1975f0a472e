"""Hands our spans to the application's own provider, and so to its exporters."""

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from otel_rl_exporters.guard import Guard

_guard = Guard("passing a span to the application's provider")


def processors_of(provider: trace.TracerProvider) -> SpanProcessor | None:
    # The SDK has no public way to give a provider a span that it did not make.
    return getattr(provider, "_active_span_processor", None)


class ForwardingProcessor(SpanProcessor):
    """With no provider it follows the global one, which the application may set later."""

    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._provider = provider

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with _guard:
            if processors := processors_of(self._provider or trace.get_tracer_provider()):
                processors.on_start(span, parent_context)

    def on_end(self, span: ReadableSpan) -> None:
        with _guard:
            if processors := processors_of(self._provider or trace.get_tracer_provider()):
                processors.on_end(span)
