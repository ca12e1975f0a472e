"""`trace_span`, `trace_step` and `trace_event`."""

from collections.abc import Coroutine, Generator, Mapping
from types import TracebackType
from typing import Any, Generic, TypeVar

from opentelemetry.context import get_current

from otel_rl_exporters.guard import Guard
from otel_rl_exporters.values import clean_text
from otel_rl_trace.tracing.call import Call
from otel_rl_trace.tracing.event import TraceEvent
from otel_rl_trace.tracing.handle import NO_SPAN, SpanHandle
from otel_rl_trace.tracing.recorder import events_of, record_points
from otel_rl_trace.tracing.runtime import active
from otel_rl_trace.tracing.scope import Activation
from otel_rl_trace.tracing.span import RlSpan

STEP_SPAN = "train.step"

T = TypeVar("T")
Recorded = TraceEvent | list[TraceEvent] | None

_opening, _closing = Guard("starting a span"), Guard("ending a span")


class EitherWith(Generic[T]):
    """Lets a context manager that never waits be used with `async with` too."""

    __slots__ = ()

    def __enter__(self) -> T:
        raise NotImplementedError

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        raise NotImplementedError

    async def __aenter__(self) -> T:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)


class SpanBlock(EitherWith[SpanHandle]):
    """Keeps a call's spans open, and current, for the length of a block."""

    __slots__ = ("_activation", "_call", "_keywords", "_name", "_target", "result")

    def __init__(self, target: Any, name: str, keywords: Mapping[str, Any]) -> None:
        self._target, self._name, self._keywords = target, name, keywords
        self._call: Call | None = None
        self._activation: Activation | None = None
        self.result: Any = None

    def __enter__(self) -> SpanHandle:
        pipeline = active()
        if pipeline is not None:
            try:
                context = get_current()
                self._call = call = Call(pipeline, self._name, self._keywords, context)
                self._start(call)
                if call.scope is not None:
                    self._activation = Activation(call.scope, context)
                    return SpanHandle(call.spans)
            except Exception as fault:
                _opening.caught(fault)
        return NO_SPAN

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        call, activation = self._call, self._activation
        if call is not None:
            self._call = self._activation = None
            try:
                if activation is not None:
                    activation.leave(error)
                call.end(error, self.result)
            except Exception as fault:
                _closing.caught(fault)

    def _start(self, call: Call) -> None:
        call.start(self._target)


class _StepBlock(SpanBlock):
    __slots__ = ()

    def _start(self, call: Call) -> None:
        call.start_trace("step", clean_text(self._target))


def trace_span(target: Any, name: str, **fields: Any) -> SpanBlock:
    """A span over a `with` or `async with` block, for a sample or for each of a list of samples.

    A target of None means the current rollout, or else the current step. Keywords that are rollout fields
    override the target's; the others become attributes.
    """
    return SpanBlock(target, name, fields)


def trace_step(step: int, name: str = STEP_SPAN, **fields: Any) -> SpanBlock:
    """A span over one train step. Rollouts begun inside take its number and link to it."""
    return _StepBlock(step, name, fields | {"train_step": step})


class AlreadyRecorded(Coroutine[Any, Any, Recorded]):
    """A coroutine to asyncio, but one that gives no warning when nobody awaits it."""

    __slots__ = ("_points",)

    def __init__(self, points: list[RlSpan]) -> None:
        self._points = points

    def __await__(self) -> Generator[Any, Any, Recorded]:
        yield from ()
        events = events_of(self._points)
        return events[0] if len(events) == 1 else events or None

    def send(self, value: Any, /) -> Any:
        return next(self.__await__())

    def throw(self, kind: Any, error: Any = None, traceback: Any = None, /) -> Any:
        raise kind if error is None else error

    def close(self) -> None:
        pass


def trace_event(target: Any, name: str, **fields: Any) -> AlreadyRecorded:
    """Record a point event, at once. Awaiting the result is optional, and gives the event or events."""
    return AlreadyRecorded(record_points(active(), target, name, fields))
