"""One look at what is overdue: each thread or task, what it waits for, and what that waits for in turn."""

import os
import signal
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from otel_rl_exporters.format.evidence import Slot, Waiter
from otel_rl_exporters.format.frames import frames_of
from otel_rl_exporters.format.values import MAX_NAME_BYTES, clean_text
from otel_rl_exporters.owners import Owner, native_id
from otel_rl_exporters.waits.channels import Channels
from otel_rl_exporters.waits.kernel import call_of, thread_cpu_ns
from otel_rl_exporters.waits.ledger import Holder
from otel_rl_exporters.waits.targets import Target, Targets
from otel_rl_exporters.waits.usual import STANDING_S
from otel_rl_exporters.walking import Position, Walker, module_of, name_of_task

MAX_WAITERS = 256
_MAX_SLOTS = 256
_MAX_SPANS = 8
_MAX_THREADS = 128
_FRAMES = 6
# Their threads wake by a timer, and never end a wait of the job's.
_BYSTANDERS = ("tqdm.", "opentelemetry.", "wandb.", "tensorboard.", "tensorboardX.")

# Each says whether something outside Python's threads may call into this process, as Ray does.
outside_callers: list[Callable[[], bool]] = []


class Mark(NamedTuple):
    """Something about a thread or a task that changes whenever it runs."""

    value: Hashable
    since: float
    thread: int = 0  # whose CPU time `value` is, if it is that


class Snapshot:
    """`before` has the marks of the look before, by a waiter's id."""

    def __init__(
        self, open_spans: Mapping[Any, Owner | None], channels: Channels, before: Mapping[int, Mark]
    ) -> None:
        self.now = time.monotonic()
        self.walker = Walker()
        self.waiters: dict[int, Waiter] = {}
        self.marks: dict[int, Mark] = {}
        self._open_spans = open_spans
        self._before = before
        self._threads = {
            thread.ident: thread
            for thread in threading.enumerate()
            if thread.ident and not thread.name.startswith("otel-rl-trace")
        }
        self._targets = Targets(self.walker, channels, self._threads)

    def add(self, holder: Holder, since_s: float, *, only_asleep: bool = False) -> None:
        """Describe a thread or a task, and then those that it waits for."""
        pending = [holder]
        for each in pending:
            identity = self._id_of(each)
            if identity is None or identity in self.waiters or len(self.waiters) >= MAX_WAITERS:
                continue
            waiter, target = self._describe(each, identity, only_asleep)
            if only_asleep and not waiter.asleep:
                return
            only_asleep = False
            waiter.since_s = since_s if each is holder else wall_time(self.marks[identity].since)
            self.waiters[identity] = waiter
            if target is not None:
                pending += [each for each, _ in target.held[:_MAX_SLOTS]]

    def is_inert(self) -> bool:
        """Whether nothing in the process can act by itself. If so, each thread with a wait is added."""
        if len(self._threads) > _MAX_THREADS or signal.getitimer(signal.ITIMER_REAL)[0]:
            return False
        if any(may_call() for may_call in outside_callers):
            return False
        active = []
        is_inert = True
        for ident in self._threads:
            frames = self.walker.at_thread(ident).frames
            if any(str(module_of(frame)).startswith(_BYSTANDERS) for frame in frames[-3:]):
                continue
            waiter, _ = self._describe(ident, self._id_of(ident) or 0, only_asleep=False)
            if waiter.wait is None or waiter.wait.timed:
                return False
            is_inert &= waiter.asleep  # the rest are marked all the same, for the next look
            if waiter.wait.kind != "idle":
                active.append(ident)
        if is_inert:
            for ident in active:
                self.add(ident, wall_time(self.marks[self._id_of(ident) or 0].since))
        return is_inert and all(self._id_of(ident) in self.waiters for ident in active)

    def _describe(self, holder: Holder, identity: int, only_asleep: bool) -> tuple[Waiter, Target | None]:
        if isinstance(holder, int):
            position = self.walker.at_thread(holder)
            name = self._threads[holder].name
        else:
            task = holder()
            position = self.walker.at_task(task, getattr(task.get_loop(), "_thread_id", None) or 0)
            name = name_of_task(task)
        target = self._targets.of(position, asks_kernel=False)
        asleep = self._is_asleep(identity, position, target)
        if target is None and (asleep or not only_asleep):
            target = self._targets.of(position, asks_kernel=True)
        waiter = Waiter(
            identity,
            clean_text(name, MAX_NAME_BYTES),
            0,
            frames_of(position.places, _FRAMES),
            self._spans.get(identity, [])[-_MAX_SPANS:] if self._open_spans else [],
            asleep=asleep,
            is_main=holder == threading.main_thread().ident,
        )
        if target is not None:
            waiter.wait = replace(
                target.wait,
                timed=target.wait.timed or self._has_time_limit(position, target),
                held=[Slot(self._id_of(each), rollout) for each, rollout in target.held[:_MAX_SLOTS]],
                sure=target.wait.sure and len(target.held) <= _MAX_SLOTS,
            )
        return waiter, target

    def _is_asleep(self, identity: int, position: Position, target: Target | None) -> bool:
        value: Hashable
        number = 0
        if target is not None and target.mark is not None:
            value = target.mark
        elif position.awaited is not None:
            value = weakref.ref(position.awaited)
        else:
            thread = self._threads.get(position.thread or 0)
            number = native_id(thread) if thread else 0
            value = (number and thread_cpu_ns(number)) or object()
        before = self._before.get(identity)
        mark = before if before is not None and before.value == value else Mark(value, self.now, number)
        self.marks[identity] = mark
        return self.now - mark.since >= STANDING_S * 0.9  # looks are a second apart, give or take

    def _has_time_limit(self, position: Position, target: Target) -> bool:
        thread = self._threads.get(position.thread or 0)
        if thread is None or target.wait.kind == "event loop":
            return False
        call = call_of(os.getpid(), native_id(thread))
        return call is None or call.timed

    def _id_of(self, holder: Holder) -> int | None:
        """None once it has ended."""
        if isinstance(holder, int):
            return native_id(self._threads[holder]) if holder in self._threads else None
        task = holder and holder()
        return None if task is None or task.done() else id(task)

    @cached_property
    def _spans(self) -> dict[int, list[str]]:
        found = defaultdict(list)
        # A copy is made in one step. Listing its items may collect garbage, which lets other threads run.
        for span, owner in dict(self._open_spans).items():
            if owner is not None:
                found[owner.thread if owner.task is None else id(owner.task())].append(span)
        return found


def wall_time(monotonic_s: float) -> float:
    return round(time.time() - time.monotonic() + monotonic_s, 1)
