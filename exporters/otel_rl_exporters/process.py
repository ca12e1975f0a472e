"""Keeps background workers right across `fork` and at exit."""

import _thread
import atexit
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Protocol

from otel_rl_exporters.guard import Guard
from otel_rl_exporters.interruptions import raise_interruption


class Resident(Protocol):
    def after_fork(self) -> None:
        """Forget the parent's queue, locks and thread."""

    def close(self) -> bool: ...


class Bell:
    """Wakes a background thread. An `Event` would not do: an interruption in `set` can leave it locked."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Whether it has rung since the last wait."""
        with suppress(queue.Empty):
            self._rings.get(timeout=timeout_s)
            return True
        return False


_residents: "weakref.WeakKeyDictionary[Resident, bool]" = weakref.WeakKeyDictionary()
_guard = Guard("shutting down or forking")
_finalizer_pid = 0
_exiting_pid = 0


def adopt(resident: Resident, *, closes_last: bool = False) -> None:
    _residents[resident] = closes_last


def note_exit() -> None:
    """Say that the main thread is done, and only what holds the process up is left."""
    global _exiting_pid
    _exiting_pid = os.getpid()


def is_exiting() -> bool:
    return _exiting_pid == os.getpid()


def start_thread(name: str, target: Callable[[], None]) -> bool:
    """Run `target` in a daemon thread. False where none can be made: at interpreter exit, or over a limit.

    `Thread.start` can turn an interruption into an error of its own, so a bare thread calls it for us.
    """
    _close_at_child_exit()
    launcher = _launcher(name, target)
    next(launcher)
    try:
        _thread.start_new_thread(next, (launcher, None))
    except RuntimeError as error:
        raise_interruption(error)
        return False
    return True


def _launcher(name: str, target: Callable[[], None]) -> Iterator[None]:
    """A generator, so that the new thread's very first instruction is inside a `try`."""
    try:
        yield
    except GeneratorExit:  # no thread could be made
        return
    except BaseException:
        # Until it runs, a thread can have its creator's id, and so get what is thrown into that one.
        # Passing it on is worse than losing it: by now the job may have left its time limit.
        pass
    try:
        threading.Thread(target=target, name=name, daemon=True).start()
    except RuntimeError:  # there was room for only one more
        target()


def _close_at_child_exit() -> None:
    """A `multiprocessing` child leaves through `os._exit`, which skips `atexit`."""
    global _finalizer_pid
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and _finalizer_pid != os.getpid():
        from multiprocessing.util import Finalize

        _finalizer_pid = os.getpid()
        Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    for resident in sorted(_residents, key=_residents.__getitem__):
        with _guard:
            resident.close()


def _after_fork() -> None:
    for resident in list(_residents):
        with _guard:
            resident.after_fork()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
