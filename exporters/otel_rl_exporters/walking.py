"""Reads where a thread or a task stands, from another thread and without running any of its code.

Locals are read only in asyncio's and the thread pool's own frames, to learn what they wait for.
"""

import gc
import operator
import sys
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple

from otel_rl_exporters.format.frames import Place, place_of
from otel_rl_exporters.owners import Owner

_DEEPEST = 200
_MOST_FOLLOWED = 16  # tasks that await each other
_MOST_SIBLINGS = 4096
# For each kind of suspended call, the attributes that give its frame and what it awaits.
_SUSPENDED = {
    CoroutineType: ("cr_frame", "cr_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
}
_OPAQUE = {"coroutine_wrapper", "async_generator_asend", "async_generator_athrow", "anext_awaitable"}


class Position(NamedTuple):
    """Where a thread stands, or a task with those that it awaits."""

    frames: list[FrameType]  # innermost first. Empty if it has ended
    thread: int | None = None  # the `ident` of the thread that runs the innermost, unless that is suspended
    awaited: Any = None  # the future at which it is suspended

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(map(place_of, self.frames))


class Walker:
    """A look at the process at one moment. Let go of it soon, since it holds every thread's frame."""

    def at_owner(self, owner: Owner) -> Position:
        if owner.task is not None:
            return self.at_task(owner.task(), owner.ident)
        if owner.lifetime() is None:
            return Position([])
        return self.at_thread(owner.ident)

    def at_thread(self, ident: int) -> Position:
        return Position(list(_outwards(self._threads.get(ident))), ident)

    def at_task(self, task: Any, ident: int) -> Position:
        """`ident` is the thread of its event loop."""
        outer: list[FrameType] = []
        for _ in range(_MOST_FOLLOWED):
            if task is None or task.done():
                break
            if not hasattr(task, "get_coro"):
                if running := self.in_pools.get(id(source_of(task))):
                    return Position(running.frames + outer, running.thread)
                return Position(outer, awaited=task)
            coroutine = task.get_coro()
            if type(coroutine) is CoroutineType and coroutine.cr_running:
                return Position(self._down_to(coroutine.cr_frame, ident) + outer, ident)
            if _is_compiled(coroutine) and coroutine.cr_running:
                return Position(self.at_thread(ident).frames + outer, ident)
            frames = list(awaiting(coroutine))
            outer = frames[::-1] + outer
            task = _awaited(task, frames[-1]) if frames else None
        return Position(outer)

    @cached_property
    def _threads(self) -> dict[int, FrameType]:
        if sys.version_info[:2] != (3, 11) or not gc.isenabled():
            return sys._current_frames()
        # In Python 3.11 a collection inside this call can deadlock. No other thread runs between the three.
        steps = (gc.disable, sys._current_frames, gc.enable)
        try:
            _, frames, _ = map(operator.call, steps)  # type: ignore[attr-defined, unused-ignore]
        except Exception:  # an audit hook has refused
            gc.enable()
            raise
        return frames  # type: ignore[no-any-return, return-value, unused-ignore]

    @cached_property
    def in_pools(self) -> dict[int, Position]:
        """Where each call that a thread pool is running stands, by the id of its future."""
        found = {}
        for ident, innermost in self._threads.items():
            frames: list[FrameType] = []
            for frame in _outwards(innermost):
                if frame.f_code.co_name == "run" and module_of(frame) == "concurrent.futures.thread":
                    found[id(getattr(frame.f_locals.get("self"), "future", frame))] = Position(frames, ident)
                    break
                frames.append(frame)
        return found

    def _down_to(self, outermost: FrameType | None, ident: int) -> list[FrameType]:
        """A running task's part of its thread's stack. Empty if it has only just begun to run."""
        frames = []
        for frame in _outwards(self._threads.get(ident)):
            frames.append(frame)
            if frame is outermost:
                return frames
        return []


def source_of(future: Any) -> Any:
    """The concurrent future behind one from `to_thread` or `wrap_future`, which only a callback knows."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__module__", None) == "asyncio.futures":
            for cell in callback.__closure__ or ():
                if hasattr(type(cell.cell_contents), "set_running_or_notify_cancel"):
                    return cell.cell_contents
    return None


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(_DEEPEST):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def awaiting(call: Any) -> Iterator[FrameType]:
    """The frames of a suspended call and of those that it awaits, outermost first."""
    for _ in range(_DEEPEST):
        if type(call).__name__ in _OPAQUE:
            call = next(iter(gc.get_referents(call)), None)
            continue
        if _is_compiled(call):
            call = call.cr_await
            continue
        if type(call) not in _SUSPENDED:
            return
        frame, call = (getattr(call, name) for name in _SUSPENDED[type(call)])
        if frame is not None:
            yield frame


def _is_compiled(call: Any) -> bool:
    """Ray runs an async actor's methods inside Cython's coroutines, which have no real frames."""
    return type(call).__name__ == "coroutine" and type(call) is not CoroutineType


def _awaited(task: Any, innermost: FrameType) -> Any:
    """The task or future that a suspended task waits for; of several, one that is not done."""
    waited = getattr(task, "_fut_waiter", None)
    if module_of(innermost) in ("asyncio.tasks", "asyncio.taskgroups"):
        function = innermost.f_code.co_name
        if function == "wait_for":
            waited = innermost.f_locals.get("fut")
        elif function == "_wait":
            waited = first_pending(innermost.f_locals.get("fs"))
        elif function in ("__aexit__", "_aexit"):
            waited = first_pending(getattr(innermost.f_locals.get("self"), "_tasks", None))
    while type(waited).__name__ == "_GatheringFuture":
        waited = first_pending(waited._children)  # type: ignore[union-attr]
    return waited if sys.modules["asyncio"].isfuture(waited) else None


def first_pending(futures: Any) -> Any:
    for future in list(islice(futures or (), _MOST_SIBLINGS)):
        if not future.done():
            return future
    return None


def name_of_task(task: Any) -> str:
    """By its function, since few tasks are given names."""
    return str(getattr(task.get_coro(), "__qualname__", None) or task.get_name()).rpartition("<locals>.")[2]


def module_of(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")
