"""Keeps the ledger of who has taken each slot. That cannot be looked up later: a leak leaves no holder."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from otel_rl_exporters.guard import Guard
from otel_rl_exporters.waits.ledger import Holder, Ledger, ledgers
from otel_rl_trace.integrations.patch import Patches
from otel_rl_trace.tracing import compiler
from otel_rl_trace.tracing.scope import current_scope

Method = Callable[..., Any]

_guard = Guard("noting who holds a lock")


def _rollout() -> str | None:
    scope = current_scope()
    span = None if scope is None else scope.first()
    return None if span is None or span.rollout is None else span.rollout.id


def _holder() -> Holder:
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    task = asyncio.current_task(loop) if asyncio and loop else None
    return threading.get_ident() if task is None else weakref.ref(task)


@compiler.skipped
def _take(lock: Any, *, is_scoped: bool) -> None:
    try:
        ledger = ledgers.get(lock)
        if ledger is None:
            ledger = ledgers[lock] = Ledger(getattr(lock, "_value", 0) + 1)
        if not ledger.is_signal:
            ledger.is_pool |= is_scoped
            ledger.take(_holder(), _rollout())
    except Exception as error:
        _guard.caught(error)


@compiler.skipped
def _take_item(queue: Any) -> None:
    """Only a queue that rollouts take from can be their pool."""
    try:
        if (rollout := _rollout()) is not None:
            ledger = ledgers.get(queue) or ledgers.setdefault(queue, Ledger(None))
            if not ledger.is_signal:
                ledger.take(_holder(), rollout)
    except Exception as error:
        _guard.caught(error)


@compiler.skipped
def _give_back(lock: Any) -> None:
    try:
        ledger = ledgers.get(lock)
        if ledger is not None and not ledger.is_signal:
            ledger.give_back(_holder(), _rollout())
    except Exception as error:
        _guard.caught(error)


def _awaiting(original: Method) -> Method:
    @functools.wraps(original)
    async def acquire(self: Any) -> Any:
        taken = await original(self)
        caller = sys._getframe().f_back
        _take(self, is_scoped=caller is not None and caller.f_code.co_name == "__aenter__")
        return taken

    return acquire


def _acquiring(original: Method, *, is_scoped: bool = False) -> Method:
    @functools.wraps(original)
    def acquire(self: Any, *args: Any, **kwargs: Any) -> Any:
        taken = original(self, *args, **kwargs)
        if taken:
            _take(self, is_scoped=is_scoped)
        return taken

    return acquire


def _getting(original: Method) -> Method:
    @functools.wraps(original)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        item = original(self, *args, **kwargs)
        _take_item(self)
        return item

    return get


def _releasing(original: Method) -> Method:
    @functools.wraps(original)
    def release(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _give_back(self)
        return result

    return release


# By module. asyncio's `get` and `put` end in these, and its bounded semaphore in its plain one.
METHODS: dict[str, dict[str, Callable[[Method], Method]]] = {
    "asyncio.locks": {
        "Lock.acquire": _awaiting,
        "Lock.release": _releasing,
        "Semaphore.acquire": _awaiting,
        "Semaphore.release": _releasing,
    },
    "asyncio.queues": {"Queue.get_nowait": _getting, "Queue.put_nowait": _releasing},
    "queue": {"Queue.get": _getting, "Queue.put": _releasing},
    "threading": {
        "Semaphore.__enter__": functools.partial(_acquiring, is_scoped=True),
        "Semaphore.acquire": _acquiring,
        "Semaphore.release": _releasing,
        "BoundedSemaphore.release": _releasing,
    },
}


def attach(module: str, patches: Patches) -> None:
    for name, make in METHODS[module].items():
        owner, method = name.split(".")
        patches.replace(getattr(sys.modules[module], owner), method, make, attach)


def forget() -> None:
    """What is given back while nobody looks would stay on the books."""
    ledgers.clear()
