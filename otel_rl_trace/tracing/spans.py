"""`trace_span`, `trace_step` and `trace_event`."""

from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry.context import get_current

from otel_rl_exporters.values import clean_text
from otel_rl_trace.tracing.block import Block, Finished
from otel_rl_trace.tracing.call import Call
from otel_rl_trace.tracing.event import TraceEvent
from otel_rl_trace.tracing.handle import NO_SPAN, SpanHandle
from otel_rl_trace.tracing.keywords import ABSENT, by_keyword, shown_as_ordinary
from otel_rl_trace.tracing.recorder import events_of, record_points
from otel_rl_trace.tracing.runtime import active
from otel_rl_trace.tracing.scope import Activation
from otel_rl_trace.tracing.span import RlSpan

STEP_SPAN = "train.step"

Recorded = TraceEvent | list[TraceEvent] | None


class SpanBlock(Block[SpanHandle]):
    """Keeps a call's spans open, and current, for the length of a block."""

    fallback = NO_SPAN
    _call: Call | None = None
    _activation: Activation | None = None

    def __init__(self, target: Any, name: str, keywords: Mapping[str, Any]) -> None:
        self._target = target
        self._name = name
        self._keywords = keywords

    def open(self) -> SpanHandle:
        pipeline = active()
        if pipeline is None:
            return NO_SPAN
        context = get_current()
        call = self._call = Call(pipeline, self._name, self._keywords, context)
        self._start(call)
        if call.scope is None:
            return NO_SPAN
        self._activation = Activation(call.scope, context)
        self._activation.enter()
        return SpanHandle(call.spans)

    def close(self, error: BaseException | None) -> None:
        if self._activation is not None:
            self._activation.leave(error)
            self._activation = None
        if self._call is not None:
            self._call.end(error, self.result)
            self._call = None

    def _start(self, call: Call) -> None:
        call.start(self._target)


class _IdleBlock(SpanBlock):
    """Made while tracing is off, when watching for a skipped exit would be most of the cost."""

    __exit__ = Block.leave


class _StepBlock(SpanBlock):
    def _start(self, call: Call) -> None:
        call.start_trace("step", clean_text(self._target))


@shown_as_ordinary()
def trace_span(target: Any = ABSENT, name: str = ABSENT, /, **fields: Any) -> SpanBlock:
    """A span over a `with` or `async with` block, for a sample or for each of a list of samples.

    A target of None means the current rollout, or else the current step. Keywords that are rollout fields
    override the target's; the others become attributes.

        with trace_span(sample, "judge", role="reward") as span:
            span.set(reward=judge(sample))
    """
    if name is ABSENT:
        target, name = by_keyword(fields, target=target, name=name)
    if active() is None:
        return _IdleBlock(target, name, fields)
    return SpanBlock(target, name, fields)


@shown_as_ordinary(name=STEP_SPAN)
def trace_step(step: int = ABSENT, name: str = ABSENT, /, **fields: Any) -> SpanBlock:
    """A span over one train step. Rollouts begun inside take its number and link to it.

    with trace_step(step):
        train_on(generate(prompts))
    """
    (step,) = by_keyword(fields, step=step)
    if name is ABSENT:
        name = fields.pop("name", STEP_SPAN)
    return _StepBlock(step, name, fields | {"train_step": step})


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
