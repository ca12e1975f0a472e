"""The `opentelemetry_instrumentor` entry point."""

import os
from typing import Any

from otel_rl_trace.config import environment
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.tracing import runtime

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_started: list[object] = []  # the pipeline, once we have started one


class RlInstrumentor:
    """Has `BaseInstrumentor`'s methods but not its package, which pins the SDK to one version."""

    def instrumentation_dependencies(self) -> tuple[str, ...]:
        """None: each integration waits for its own package."""
        return ()

    def instrument(self, *, tracer_provider: Any = None, **unused: Any) -> None:
        """Start tracing as the variables say, unless they turn it off."""
        if environment.read("enabled") is False or (_started and _started[0] is runtime.current()):
            return
        config = TraceConfig(enabled=True)
        # With an endpoint we send spans ourselves, and the application's provider would send them again.
        sends = environment.read("otlp_endpoint") or any(map(os.getenv, _ENDPOINTS))
        if not sends and tracer_provider is None and environment.read("forward_to_global_provider") is None:
            config.forward_to_global_provider = True
        _started[:] = [runtime.configure(config, provider=tracer_provider)]

    def uninstrument(self, **unused: Any) -> None:
        """Stop tracing, and put every function back."""
        _started.clear()
        runtime.close_trace()
