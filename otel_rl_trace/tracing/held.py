"""A span that no block surrounds: one call of a framework's begins it, and a later one ends it."""

from typing import Any

from opentelemetry.context import Context, get_current

from otel_rl_exporters.format.values import clean_text
from otel_rl_exporters.guard import Guard
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.call import Call
from otel_rl_trace.tracing.handle import NO_SPAN, SpanHandle
from otel_rl_trace.tracing.runtime import active
from otel_rl_trace.tracing.scope import Activation, Scope
from otel_rl_trace.tracing.spans import STEP_SPAN

_starting = Guard("starting a span")
_ending = Guard("ending a span")


class HeldSpan:
    """Keep it where its end will find it, and then start it. Until then, and once ended, it does nothing.

    It is not current, except in `with held.current():` or after `stay_current`.
    """

    def __init__(self) -> None:
        self._call: Call | None = None
        self._staying: Block[None] = Block()

    def start(self, target: Any, name: str, /, **fields: Any) -> None:
        """Start it as `trace_span` would, inside whatever is current."""
        with _starting:
            if (call := self._new_call(name, fields, get_current())) is not None:
                call.start(target)

    def start_step(self, number: int, /, **fields: Any) -> None:
        """Start it as `trace_step` would."""
        with _starting:
            call = self._new_call(STEP_SPAN, fields | {"train_step": number}, get_current())
            if call is not None:
                call.start_trace("step", clean_text(number))

    @property
    def is_open(self) -> bool:
        return self._call is not None

    @property
    def handle(self) -> SpanHandle:
        """For setting fields and attributes."""
        if self._call is None:
            return NO_SPAN
        return SpanHandle(self._call.spans)

    def current(self) -> Block[None]:
        """A block in which it is the current span."""
        if self._call is None or self._call.scope is None:
            return Block()
        return _Current(self._call.scope)

    def stay_current(self) -> None:
        """Make it current until it ends, which it must do in this thread or task."""
        self._staying = self.current()
        self._staying.__enter__()

    def end(self, error: BaseException | None = None) -> None:
        """End it, as failed or cancelled if `error` says so. Twice is once."""
        if self._call is not None:
            self._staying.leave(None, error, None)
            _ending.insist(self._call.end, error)
            self._call = None

    def _new_call(self, name: str, fields: dict[str, Any], context: Context) -> Call | None:
        self.end()
        if (pipeline := active()) is not None:
            self._call = Call(pipeline, name, fields, context)
        return self._call


class _Current(Block[None]):
    _activation: Activation | None = None

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def open(self) -> None:
        self._activation = Activation(self._scope, get_current())
        self._activation.enter()

    def close(self, error: BaseException | None) -> None:
        if self._activation is not None:
            self._activation.leave(error)
            self._activation = None
