"""Which span is current for each rollout. It lives in the OpenTelemetry context, and travels with it."""

import inspect
import sys
from types import FrameType

from opentelemetry import trace
from opentelemetry.context import Context, attach, create_key, get_current

from otel_rl_trace.tracing.span import AnySpan

SCOPE_KEY = create_key("otel-rl-trace-scope")
# The API keeps this key private. Knowing it saves copying the context twice for each span.
(SPAN_KEY,) = trace.set_span_in_context(trace.INVALID_SPAN, Context())


class Scope:
    """The spans of one call: one for each of its rollouts, or one that belongs to a step, refit or trial."""

    __slots__ = ("ended", "frame", "outer", "rollouts")

    def __init__(self, rollouts: dict[str, AnySpan], frame: AnySpan | None, outer: "Scope | None") -> None:
        self.rollouts = rollouts
        self.frame = frame
        self.outer = outer
        self.ended = False

    def spans(self) -> list[AnySpan]:
        """What a target of None means here."""
        return list(self.rollouts.values()) or ([] if self.frame is None else [self.frame])

    def first(self) -> AnySpan | None:
        for span in self.rollouts.values():
            return span
        return self.frame

    def find(self, rollout_id: str) -> AnySpan | None:
        scope: Scope | None = self
        while scope is not None:
            span = scope.rollouts.get(rollout_id)
            if span is not None:
                return span
            scope = scope.outer
        return None

    def end(self) -> None:
        self.ended = True
        # Or tasks that each start the next from inside a span would build a chain without end.
        while self.outer is not None and self.outer.ended:
            self.outer = self.outer.outer

    def is_within(self, other: "Scope") -> bool:
        scope = self.outer
        while scope is not None and scope is not other:
            scope = scope.outer
        return scope is other


def current_scope() -> Scope | None:
    return get_current().get(SCOPE_KEY)  # type: ignore[return-value]


def context_with(scope: Scope, context: Context) -> Context:
    return Context({**context, SCOPE_KEY: scope, SPAN_KEY: scope.first()})


class Activation:
    """Makes a scope current for a while.

    It never calls `detach`, which fails when a generator is finished in another context than it began in.
    """

    __slots__ = ("_inside", "_left_in_order", "_outside", "_scope")

    def __init__(self, scope: Scope, outside: Context, inside: Context | None = None) -> None:
        self._scope = scope
        self._outside = outside
        self._inside = context_with(scope, outside) if inside is None else inside
        self._left_in_order = False

    def enter(self) -> None:
        attach(self._inside)

    def leave(self, error: BaseException | None) -> None:
        """Safe to repeat, and to call when `enter` was not."""
        current: Scope | None = get_current().get(SCOPE_KEY)  # type: ignore[assignment]
        if current is self._scope:
            self._left_in_order = True
            attach(self._outside)
            if type(error) is GeneratorExit:
                self._erase()
        if self._left_in_order:
            return
        self._erase()
        # A generator that is still suspended has left its scope on top of ours. If instead we are the
        # generator, what is on top is our caller's, and stays.
        if current is not None and current.is_within(self._scope) and not _left_by_a_generator():
            attach(self._outside)

    def _erase(self) -> None:
        """A `with` in a generator leaks into whoever iterates it, in a context that is out of our reach.

        Undo that in the one object that they all share.
        """
        for key in (SCOPE_KEY, SPAN_KEY):
            dict.__setitem__(self._inside, key, self._outside.get(key))


def _left_by_a_generator() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame is not None and bool(
        frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    )
