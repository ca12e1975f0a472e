"""Looks for an exception that a reward function catches, once its rewards have long been all the same.

A few of its calls then run under `sys.settrace`, each for a moment. No other call does.
"""

import re
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format import roles
from otel_rl_exporters.format.frames import frames_of, is_users, place_of
from otel_rl_exporters.format.values import Attributes, describe_error
from otel_rl_exporters.guard import Guard
from otel_rl_trace.tracing import compiler

SAME_REWARDS = 48
CALLS = 3  # that are looked into, for each such stretch
_LONGEST_S = 0.25  # a verifier may have a time limit, and tracing slows it
_MAX_FRAMES = 5000
_MAX_FUNCTIONS = 256
_ANY = ""  # the reward was set on a rollout, so the stage that gave it is not known
_FUNCTION = re.compile(names.FUNCTION_REWARD)
_CONTROL_FLOW = (StopIteration, StopAsyncIteration)

wanted: dict[str, int] = {}  # how many more calls, by stage. Each span looks at it
probes: dict[int, "_Probe"] = {}  # by the id of a span
_stretches: dict[str, tuple[object, int]] = {}
_guard = Guard("looking into a reward function")


def note(span: Any, attrs: Attributes) -> None:
    """These were set on one rollout's span, with a reward among them."""
    found = {f"reward.{match[1]}": attrs[match[0]] for match in map(_FUNCTION.fullmatch, attrs) if match}
    for stage, reward in (found or {span.name if _scores(span) else _ANY: attrs[names.REWARD]}).items():
        last, count = _stretches.get(stage, (None, 0))
        count = count + 1 if reward == last else 1
        if stage in _stretches or len(_stretches) < _MAX_FUNCTIONS:
            _stretches[stage] = reward, count
        # Before Python 3.11, a trace function can undo another thread's write to a closure.
        if count == SAME_REWARDS and sys.version_info >= (3, 11):
            wanted[stage] = CALLS
        elif count == 1:
            wanted.pop(stage, None)


def begin(span: Any, current_scope: Callable[[], Any]) -> None:
    with _guard:
        stage = span.name if span.name in wanted else _ANY
        # A debugger or a profiler has the first claim.
        if (
            stage in wanted
            and span.has_rollouts
            and span.kind == "span"
            and _scores(span)
            and not sys.gettrace()
        ):
            if (left := wanted.pop(stage, 0) - 1) > 0:
                wanted[stage] = left
            probes[id(span)] = probe = _Probe(span, current_scope)
            sys.settrace(probe)


def end(span: Any, error: BaseException | None) -> None:
    with _guard:
        if (probe := probes.pop(id(span), None)) is not None:
            probe.stop()
            if probe.found and error is None:
                span.set_attributes(probe.found)


def _scores(span: Any) -> bool:
    return (span.attrs.get(names.ROLE) or roles.role_by_name(span.name)) == "reward"


class _Probe:
    """It keeps the last exception that reached the user's own code. Libraries raise many on purpose."""

    def __init__(self, span: Any, current_scope: Callable[[], Any]) -> None:
        self._current_scope = current_scope
        self.found: Attributes = {}
        self._span = span
        self._thread = threading.get_ident()
        self._until = time.monotonic() + _LONGEST_S
        self._frames_left = _MAX_FRAMES

    def stop(self) -> None:
        self._frames_left = 0  # for its own thread, if this is another
        if sys.gettrace() is self:
            sys.settrace(None)

    @compiler.skipped
    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_Probe | None":
        if event == "call":
            self._frames_left -= 1
            if self._frames_left < 0 or time.monotonic() > self._until:
                self.stop()
            elif is_users(frame):
                frame.f_trace_lines = False
                return self
            return None
        if event == "exception":
            with _guard:
                self._keep(argument[1], frame)
        return self

    def _keep(self, error: BaseException, frame: FrameType) -> None:
        scope = self._current_scope()  # on an event loop, other rollouts' code runs meanwhile
        while scope is not None and scope is not self._span:
            scope = scope.outer
        if scope is not None and isinstance(error, Exception) and not isinstance(error, _CONTROL_FLOW):
            self.found = {
                names.SWALLOWED: describe_error(error, self._span.mode),
                names.SWALLOWED_AT: str(frames_of([place_of(frame)])[0]),
            }
