"""Tells an exception that interrupts our code from one that our code caused.

A signal handler, or another thread, can make Python raise at almost any point of whatever is running. Such
an exception is the job's: a time limit, say. Every `except` that can run in the job's threads lets it
through.
"""

import dis
import functools
import inspect
import itertools
import signal
import traceback
from types import CodeType, FrameType, TracebackType
from typing import TypeGuard

_RAISE_INSTRUCTIONS = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])
_RAISED_BARE_BY_PYTHON = (StopIteration, StopAsyncIteration, MemoryError)


def is_interruption(error: BaseException) -> bool:
    """Whether `error` came from a signal handler or was thrown into this thread."""
    if not isinstance(error, Exception):
        return True
    handlers = _handler_codes()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in handlers or _was_called_as_handler(frame):
            return True
    return _was_thrown(error)


def is_fault(error: BaseException) -> TypeGuard[Exception]:
    """Whether our own code caused `error`, which must then not reach the job."""
    return not is_interruption(error)


def raise_interruption(error: BaseException) -> None:
    """Call this first in an `except` block that would otherwise swallow `error`."""
    if is_interruption(error):
        raise error


class ignoring:
    """`contextlib.suppress` that lets interruptions through. A `TimeoutError` is an `OSError`."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)


def _handler_codes() -> set[CodeType]:
    codes = set()
    for number in range(1, signal.NSIG):
        handler = signal.getsignal(number)
        while isinstance(handler, functools.partial):
            handler = handler.func
        if inspect.isfunction(handler) or inspect.ismethod(handler):
            codes.add(handler.__code__)
    return codes


def _was_called_as_handler(frame: FrameType) -> bool:
    """A handler may uninstall itself before it raises, but its arguments are still a number and a frame."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and type(values.get(rest)) is tuple:
        arguments += values[rest]
    pairs = itertools.pairwise(map(type, arguments))
    return any(issubclass(first, int) and second is FrameType for first, second in pairs)


def _was_thrown(error: Exception) -> bool:
    """`PyThreadState_SetAsyncExc` takes a class, so its exception has no message, and no `raise` made it."""
    last = error.__traceback__
    if last is None or error.args or isinstance(error, _RAISED_BARE_BY_PYTHON):
        return False
    while last.tb_next is not None:
        last = last.tb_next
    return last.tb_frame.f_code.co_code[last.tb_lasti] not in _RAISE_INSTRUCTIONS
