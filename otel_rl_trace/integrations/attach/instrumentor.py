"""The path that the instrumentor was released under."""

from otel_rl_trace.integrations.instrumentor import RlInstrumentor

__all__ = ["RlInstrumentor"]
