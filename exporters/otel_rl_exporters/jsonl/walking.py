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
from typing import Any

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


class Walker:
    """A look at the process at one moment. Let go of it soon, since it holds every thread's frame."""

    def of_owner(self, owner: Owner) -> list[Place]:
        """Innermost first. Empty if the task or the thread has ended."""
        if owner.task is not None:
            return self._of_task(owner.task(), owner.ident)
        if owner.lifetime() is None:
            return []
        return self.of_thread(owner.ident)

    def of_thread(self, ident: int) -> list[Place]:
        return [place_of(frame) for frame in _outwards(self._threads.get(ident))]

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
    def _pool_work(self) -> dict[int, list[Place]]:
        """Where each call that a thread pool is running stands, by the id of its future."""
        found = {}
        for innermost in self._threads.values():
            places: list[Place] = []
            for frame in _outwards(innermost):
                if frame.f_code.co_name == "run" and _module_of(frame) == "concurrent.futures.thread":
                    found[id(getattr(frame.f_locals.get("self"), "future", frame))] = places
                    break
                places.append(place_of(frame))
        return found

    def _of_task(self, task: Any, ident: int) -> list[Place]:
        places: list[Place] = []
        for _ in range(_MOST_FOLLOWED):
            if task is None or task.done():
                break
            if not hasattr(task, "get_coro"):
                return self._in_pool(task) + places
            coroutine = task.get_coro()
            if type(coroutine) is CoroutineType and coroutine.cr_running:
                return self._down_to(coroutine.cr_frame, ident) + places
            if _is_compiled(coroutine) and coroutine.cr_running:
                return self.of_thread(ident) + places
            frames = list(_awaiting(coroutine))
            places = [place_of(frame) for frame in reversed(frames)] + places
            task = _awaited(task, frames[-1]) if frames else None
        return places

    def _down_to(self, outermost: FrameType | None, ident: int) -> list[Place]:
        """A running task's part of its thread's stack. Empty if it has only just begun to run."""
        places = []
        for frame in _outwards(self._threads.get(ident)):
            places.append(place_of(frame))
            if frame is outermost:
                return places
        return []

    def _in_pool(self, future: Any) -> list[Place]:
        """A future from `to_thread` or `run_in_executor` knows the pool's only through a callback."""
        for callback, _ in getattr(future, "_callbacks", None) or ():
            if getattr(callback, "__module__", None) == "asyncio.futures":
                for cell in callback.__closure__ or ():
                    if places := self._pool_work.get(id(cell.cell_contents)):
                        return places
        return []


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(_DEEPEST):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def _awaiting(call: Any) -> Iterator[FrameType]:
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
    if _module_of(innermost) in ("asyncio.tasks", "asyncio.taskgroups"):
        function = innermost.f_code.co_name
        if function == "wait_for":
            waited = innermost.f_locals.get("fut")
        elif function == "_wait":
            waited = _first_pending(innermost.f_locals.get("fs"))
        elif function in ("__aexit__", "_aexit"):
            waited = _first_pending(getattr(innermost.f_locals.get("self"), "_tasks", None))
    while type(waited).__name__ == "_GatheringFuture":
        waited = _first_pending(waited._children)  # type: ignore[union-attr]
    return waited if sys.modules["asyncio"].isfuture(waited) else None


def _first_pending(futures: Any) -> Any:
    for future in list(islice(futures or (), _MOST_SIBLINGS)):
        if not future.done():
            return future
    return None


def _module_of(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")
