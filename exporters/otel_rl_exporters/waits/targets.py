"""From where a thread or a task stands to what it waits for.

Locals are read only in the frames of the calls listed here, which end when the wait does.
"""

import os
import sys
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from types import FrameType
from typing import Any

from msgspec.structs import replace

from otel_rl_exporters.format.evidence import Wait
from otel_rl_exporters.format.frames import is_users
from otel_rl_exporters.format.values import MAX_NAME_BYTES, clean_text
from otel_rl_exporters.identity import status_of
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.owners import native_id
from otel_rl_exporters.waits import plain_locks
from otel_rl_exporters.waits.channels import Channels
from otel_rl_exporters.waits.kernel import UNREADABLE, call_of
from otel_rl_exporters.waits.ledger import Holder, ledgers
from otel_rl_exporters.walking import Position, Walker, awaiting, first_pending, module_of, source_of

_DEEPEST_CALL = 10
_MAX_TASKS = 2000
_PRIMITIVES = ("asyncio.locks", "asyncio.queues", "asyncio.tasks", "asyncio.taskgroups")
_STREAMS = ("asyncio.streams", "aiohttp.", "anyio._backends", "websockets.")


@dataclass
class Target:
    wait: Wait
    held: list[tuple[Holder, str | None]] = field(default_factory=list)
    mark: Hashable = None  # the same for as long as the wait is, where its thread wakes now and then


# Other packages' waits, such as Ray's. Each gives None for a position that is not its own.
finders: list[Callable[[Position], Target | None]] = []


class Targets:
    """One look. `threads` are those that Python knows, by `ident`."""

    def __init__(self, walker: Walker, channels: Channels, threads: dict[int, threading.Thread]) -> None:
        self._walker = walker
        self._channels = channels
        self._threads = threads
        self._frames: list[FrameType] = []
        self._replies: dict[Any, list[Wait]] = {}  # by event loop

    def of(self, position: Position, *, asks_kernel: bool) -> Target | None:
        """Without `asks_kernel`, only what the frames say."""
        for find in finders:
            if target := find(position):
                return target
        self._frames = position.frames
        calls = list(takewhile(lambda frame: not is_users(frame), islice(position.frames, _DEEPEST_CALL)))
        with ignoring(*UNREADABLE, AttributeError, KeyError):  # it has moved on meanwhile
            for frame in reversed(calls):
                known = _CALLS.get((module_of(frame), frame.f_code.co_name))
                if known is not None and (target := known(self, frame)):
                    return target
            if position.thread is None:
                if not calls and position.awaited is not None and source_of(position.awaited) is None:
                    return self._of_bare_future(position.awaited.get_loop())
                return self._of_future(source_of(position.awaited)) or self._of_stream(calls)
            if asks_kernel:
                return self._of_system_call(position)
        return None

    def _of_system_call(self, position: Position) -> Target | None:
        thread = self._threads.get(position.thread or 0)
        call = call_of(os.getpid(), native_id(thread)) if thread else None
        if call is None:
            return None
        if call.name == "sleep":
            return Target(Wait("sleep", timed=True))
        if call.name == "shared futex":
            return Target(Wait("shared lock", timed=call.timed))
        if call.name == "futex":
            return self._of_plain_lock(position.frames[0], call.timed)
        wait = self._channels.of_call(os.getpid(), call)
        return None if wait is None else Target(wait)

    def _of_plain_lock(self, frame: FrameType, timed: bool) -> Target | None:
        found = plain_locks.awaited(frame)
        if found is None:
            return None
        name, key = found
        holders = [
            ident
            for ident in self._threads
            if plain_locks.holds(self._walker.at_thread(ident).frames, key, name)
        ]
        wait = Wait("lock", clean_text(name, MAX_NAME_BYTES), timed, slots=1, sure=len(holders) == 1)
        return Target(wait, [(ident, None) for ident in holders])

    def _of_stream(self, calls: list[FrameType]) -> Target | None:
        for frame in calls:
            if not str(module_of(frame)).startswith(_STREAMS):
                continue
            stream = frame.f_locals.get("self")
            for owner in (stream, getattr(stream, "_protocol", None)):
                transport = getattr(owner, "_transport", None) or getattr(owner, "transport", None)
                if transport is None:
                    continue
                remote = transport.get_extra_info("peername")
                if isinstance(remote, tuple):
                    local = transport.get_extra_info("sockname")
                    return Target(self._channels.of_address(local[:2], remote[:2]))
                end = transport.get_extra_info("socket") or transport.get_extra_info("pipe")
                return Target(self._channels.of_descriptor(os.getpid(), end.fileno(), False))
        return None

    def _of_bare_future(self, loop: Any) -> Target:
        """As a rule one task reads all replies from a connection, and completes such futures."""
        if loop not in self._replies:
            tasks = sys.modules["asyncio"].all_tasks(loop)
            stacks = [self._walker.at_task(task, 0).frames for task in tasks if len(tasks) <= _MAX_TASKS]
            streams = filter(None, (self._of_stream(frames[:_DEEPEST_CALL]) for frames in stacks))
            self._replies[loop] = list({each.wait.name: each.wait for each in islice(streams, 8)}.values())
        if len(self._replies[loop]) == 1:
            return Target(replace(self._replies[loop][0], sure=False))
        return Target(Wait("event", "a future that other code must complete"))

    def _of_future(self, future: Any) -> Target | None:
        """A call in a pool of threads or processes."""
        if future is None:
            return None
        if running := self._walker.in_pools.get(id(future)):
            return Target(Wait("thread"), [(running.thread, None)])
        for thread in self._threads.values():
            if future in (item.future for item in list(getattr(thread, "pending_work_items", {}).values())):
                return Target(Wait("process pool", pids=list(thread.processes)))  # type: ignore[attr-defined]
        # Nothing says which pool it is queued in, unless only one has a queue.
        workers = [self._threads[each.thread or 0] for each in self._walker.in_pools.values()]
        queues = {thread.ident: _work_queue(thread) for thread in workers}
        busy = {ident: queue for ident, queue in queues.items() if queue is not None and not queue.empty()}
        if future._state != "PENDING" or not busy:
            return Target(Wait("event", "a future"))
        wait = Wait("pool", "a pool of threads", slots=len(busy), sure=len(set(busy.values())) == 1)
        return Target(wait, [(ident, None) for ident in busy])

    def future(self, frame: FrameType) -> Target | None:
        return self._of_future(frame.f_locals["self"])

    def futures(self, frame: FrameType) -> Target | None:
        return self._of_future(first_pending(frame.f_locals["fs"]))

    def thread(self, frame: FrameType) -> Target:
        return Target(Wait("thread"), [(frame.f_locals["self"].ident, None)])

    def threads_at_exit(self, frame: FrameType) -> Target | None:
        if self._frames[0] is not frame:
            return None  # it is in a handler, which may wait for anything
        main = threading.main_thread()
        left = [each for each in self._threads.values() if not each.daemon and each is not main]
        return Target(Wait("thread"), [(each.ident, None) for each in left])

    def child(self, frame: FrameType) -> Target | None:
        """Once the child is dead, what keeps `communicate` is the pipe that another process has inherited."""
        pid = frame.f_locals["self"].pid
        with ignoring(OSError):
            if status_of(Path(f"/proc/{pid}")).state not in "ZX":
                return Target(Wait("child", pids=[pid]), mark=f"child {pid}")
        return None

    def slots(self, frame: FrameType) -> Target:
        owner = frame.f_locals["self"]
        is_queue = frame.f_code.co_name == "get"
        ledger = ledgers.get(owner)
        is_pool = ledger is not None and ledger.is_pool and not ledger.is_signal
        if is_queue and not is_pool:
            return Target(Wait("queue"))
        kind = "pool" if is_queue else "lock" if hasattr(owner, "_locked") else "semaphore"
        if ledger is None:
            return Target(Wait(kind, sure=False))
        return Target(Wait(kind, slots=ledger.slots or len(ledger.held), sure=is_pool), list(ledger.held))

    def shared_queue(self, frame: FrameType) -> Target:
        writes = frame.f_code.co_name == "put"
        queue = frame.f_locals["self"]
        end = queue._writer if writes else queue._reader
        wait = self._channels.of_descriptor(os.getpid(), end.fileno(), writes)
        return Target(replace(wait, timed=frame.f_locals.get("timeout") is not None))

    def process_pool(self, frame: FrameType) -> Target | None:
        workers = frame.f_locals["self"]._pool._pool
        if not hasattr(workers[0], "pid"):  # they are threads
            return None
        return Target(Wait("process pool", pids=[worker.pid for worker in workers]))

    def file_lock(self, frame: FrameType) -> Target:
        path = os.fspath(frame.f_locals["self"].lock_file)
        return Target(replace(self._channels.of_file_lock(path, os.getpid()), timed=True), mark=path)

    def event_loop(self, frame: FrameType) -> Target | None:
        """It is timed if anything but another thread could give it work."""
        if self._frames[0].f_back is not frame or self._frames[0].f_code.co_name != "select":
            return None
        loop = frame.f_locals["self"]
        has_timers = any(not timer.cancelled() for timer in list(loop._scheduled))
        is_idle = not (loop._ready or has_timers) and len(loop._selector.get_map()) == 1  # its own pipe
        if is_idle and all(map(_waits_inside_its_loop, sys.modules["asyncio"].all_tasks(loop))):
            return Target(Wait("event loop"), mark="idle")
        return Target(Wait("event loop", timed=True))

    def idle_worker(self, frame: FrameType) -> Target | None:
        return Target(Wait("idle")) if self._frames[0] is frame else None


def _waits_inside_its_loop(task: Any) -> bool:
    """A bare future may be another library's, which a thread outside Python can complete."""
    if type(task._fut_waiter).__name__ in ("Task", "_GatheringFuture"):
        return True
    frames = list(awaiting(task.get_coro()))
    return bool(frames) and module_of(frames[-1]) in _PRIMITIVES


def _work_queue(worker: threading.Thread) -> Any:
    return next((each for each in getattr(worker, "_args", ()) if hasattr(each, "qsize")), None)


def _just(kind: str, name: str | None = None, *, writes: bool = False) -> Callable[..., Target]:
    return lambda targets, frame: Target(Wait(kind, name, writes=writes))


# Of several on one stack, the outermost that gives a target counts.
_CALLS: dict[tuple[object, str], Callable[[Targets, FrameType], Target | None]] = {
    ("aiohttp.connector", "_wait_for_available_connection"): _just("connection pool", "aiohttp"),
    ("asyncio.base_events", "_run_once"): Targets.event_loop,
    ("asyncio.locks", "acquire"): Targets.slots,
    ("asyncio.locks", "wait"): _just("event"),
    ("asyncio.queues", "get"): Targets.slots,
    ("asyncio.queues", "join"): _just("event", "a queue's tasks to be done"),
    ("asyncio.queues", "put"): _just("queue", writes=True),
    ("asyncio.subprocess", "communicate"): Targets.child,
    ("asyncio.subprocess", "wait"): Targets.child,
    ("asyncio.tasks", "sleep"): _just("sleep"),
    ("concurrent.futures._base", "as_completed"): Targets.futures,
    ("concurrent.futures._base", "result"): Targets.future,
    ("concurrent.futures._base", "wait"): Targets.futures,
    ("concurrent.futures.thread", "_worker"): Targets.idle_worker,
    ("filelock._api", "acquire"): Targets.file_lock,
    ("httpcore._async.connection_pool", "wait_for_connection"): _just("connection pool", "httpx"),
    ("httpcore._sync.connection_pool", "wait_for_connection"): _just("connection pool", "httpx"),
    ("multiprocessing.pool", "next"): Targets.process_pool,
    ("multiprocessing.pool", "wait"): Targets.process_pool,
    ("multiprocessing.process", "join"): Targets.child,
    ("multiprocessing.queues", "get"): Targets.shared_queue,
    ("multiprocessing.queues", "put"): Targets.shared_queue,
    ("multiprocessing.synchronize", "wait"): _just("shared lock"),
    ("queue", "get"): Targets.slots,
    ("queue", "join"): _just("event", "a queue's tasks to be done"),
    ("queue", "put"): _just("queue", writes=True),
    ("subprocess", "communicate"): Targets.child,
    ("subprocess", "wait"): Targets.child,
    ("threading", "_shutdown"): Targets.threads_at_exit,
    ("threading", "acquire"): Targets.slots,
    ("threading", "join"): Targets.thread,
    ("threading", "wait"): _just("event"),
}
