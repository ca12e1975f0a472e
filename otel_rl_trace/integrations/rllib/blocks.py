"""Blocks for work that is recorded away from the place or the time at which it runs."""

import time
from typing import Any

from opentelemetry.context import get_current

from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.held import HeldSpan
from otel_rl_trace.tracing.scope import Activation, Scope


class Under(Block[None]):
    """Surrounds another block, and makes a scope that was kept current again, if it is given one."""

    _activation: Activation | None = None

    def __init__(self, scope: Scope | None, inner: Block[Any] | None = None) -> None:
        self._scope = scope
        self._inner = inner or Block()

    def open(self) -> None:
        if self._scope is not None:
            self._activation = Activation(self._scope, get_current())
            self._activation.enter()
        self._inner.__enter__()

    def close(self, error: BaseException | None) -> None:
        self._inner.result = self.result
        self._inner.leave(None, error, None)
        if self._activation is not None:
            self._activation.leave(error)
            self._activation = None


def record_past(name: str, length_s: float, error: BaseException | None, fields: dict[str, Any]) -> None:
    """Write a whole span that ends now."""
    span = HeldSpan()
    try:
        span.start(None, name, timestamp_s=time.time() - length_s, elapsed_s=length_s, **fields)
    finally:
        span.end(error)
