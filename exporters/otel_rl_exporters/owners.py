"""Which thread, event loop and task a span was begun in."""

import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct


class WatchedLoop:
    """An event loop that has run a span, and whether it has answered our last ping."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.thread = threading.get_ident()
        self.asked_at: float | None = None

    def answer(self) -> None:
        self.asked_at = None


class Owner(Struct, gc=False):
    """Its references are weak, so that it changes nothing's lifetime."""

    ident: int  # Python's number for the thread
    thread: int  # the system's
    lifetime: "weakref.ref[Any]"  # dead once the thread has ended, when another may get its numbers
    loop: int | None = None
    task: "weakref.ref[Any] | None" = None


class _Thread:
    """What one thread remembers, so that a span need not look it up."""

    def __init__(self) -> None:
        self.owner = Owner(threading.get_ident(), threading.get_native_id(), weakref.ref(self))
        self.last_loop: Any = _no_loop
        self.loop_number = 0


watched_loops: "weakref.WeakKeyDictionary[Any, WatchedLoop]" = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)
_local = threading.local()


def current_owner() -> Owner:
    """The caller's thread and task. Its event loop is watched from now on."""
    try:
        here: _Thread = _local.here
    except AttributeError:
        here = _local.here = _Thread()
    owner = here.owner
    # A process that has not imported asyncio has no loop, and should not pay for the import.
    asyncio = sys.modules.get("asyncio")
    if asyncio is None or (loop := asyncio._get_running_loop()) is None:
        return owner
    if here.last_loop() is not loop:
        here.loop_number = _watch(loop)
        here.last_loop = weakref.ref(loop)
    task = asyncio.current_task(loop)
    if task is not None:
        task = weakref.ref(task)
    return Owner(owner.ident, owner.thread, owner.lifetime, here.loop_number, task)


def native_id(thread: threading.Thread) -> int:
    """After a fork, older Pythons leave the parent's in the child's main thread."""
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0


def working_thread(last: Owner | None) -> Owner:
    """The thread that began the latest span, or else the main one."""
    if last is not None and last.lifetime() is not None:
        return last
    main = threading.main_thread()
    return Owner(main.ident or 0, native_id(main), weakref.ref(main))


@contextmanager
def acting_for(owner: Owner) -> Iterator[None]:
    """In a background thread with no event loop, begin spans that belong to another thread."""
    own = current_owner()
    try:
        _local.here.owner = owner
        yield
    finally:
        _local.here.owner = own


def _watch(loop: Any) -> int:
    watched = watched_loops.get(loop)
    if watched is None:
        watched = watched_loops[loop] = WatchedLoop(next(_numbers))
    watched.thread = threading.get_ident()
    return watched.number


def _no_loop() -> None:
    return None


def _after_fork() -> None:
    """The child's thread has a new number, and the parent's loops will never answer here."""
    vars(_local).clear()
    watched_loops.clear()


os.register_at_fork(after_in_child=_after_fork)
