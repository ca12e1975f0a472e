"""Writes a `waits` record whenever what the overdue threads and tasks wait for has changed."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from otel_rl_exporters import process
from otel_rl_exporters.format.evidence import Waits
from otel_rl_exporters.owners import Owner
from otel_rl_exporters.waits.channels import Channels
from otel_rl_exporters.waits.kernel import thread_cpu_ns
from otel_rl_exporters.waits.neighbours import Neighbours
from otel_rl_exporters.waits.snapshot import Mark, Snapshot, wall_time
from otel_rl_exporters.waits.usual import Usual
from otel_rl_exporters.walking import Walker

_SPANS_A_STACK = 16
_MAX_STACKS = 16
_SETTLED_S = 5.0  # after so long with no change, looks are as far apart
_CPU_SHARE = 0.002
_BURST_CPU_S = 1.0
_BYTES_A_SECOND = 2048
_BURST_BYTES = 2**20
_UNTELLING = ("sleep", "event loop", "idle")

# Called in our thread at each look that finds something overdue.
on_overdue: list[Callable[[], None]] = []


class WaitRecorder:
    """`stands_since` gives the time at which an open span came to its stack."""

    def __init__(
        self, open_spans: Mapping[Any, Owner | None], stands_since: Callable[[str], float | None]
    ) -> None:
        self._open_spans = open_spans
        self._stands_since = stands_since
        self._usual = Usual()
        self._overdue: dict[int, dict[str, float]] = {}  # by stack, since when each span has stood there
        self._main = (0, time.monotonic())  # the same of the main thread
        self._channels = Channels()
        self._neighbours = Neighbours(self._channels)
        self._marks: dict[int, Mark] = {}
        self._recorded = Waits()
        self._overdue_then: object = None
        self._changed_at = self._next_look = 0.0
        self._cpu_s = _BURST_CPU_S
        self._allowance = float(_BURST_BYTES)
        self._looked_at = time.monotonic()

    def offer(self, span: str, stack: int, since: float) -> None:
        """Of the spans that are overdue at one stack, a few stand for all."""
        if not self._usual.is_overdue(stack, time.monotonic() - since):
            return
        if stack in self._overdue or len(self._overdue) < _MAX_STACKS:
            alike = self._overdue.setdefault(stack, {})
            if len(alike) < _SPANS_A_STACK:
                alike[span] = since

    def forget(self) -> None:
        """Record afresh, since the last record may be lost."""
        if self._recorded != Waits():
            self._recorded = Waits(exiting=not process.is_exiting())
            self._next_look = 0.0

    def look(self) -> dict[str, Any] | None:
        """The data of a record, if one is due."""
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._looked_at) * _BYTES_A_SECOND, _BURST_BYTES)
        self._cpu_s = min(self._cpu_s + (now - self._looked_at) * _CPU_SHARE, _BURST_CPU_S)
        self._looked_at = now
        self._drop_the_moved(now)
        main_since = self._main_overdue_since(now)
        waits = Waits()
        overdue = main_since, [span for alike in self._overdue.values() for span in alike]
        if overdue != self._overdue_then or self._has_woken():
            self._overdue_then = overdue
            self._changed_at = self._next_look = now
        elif now < self._next_look or self._cpu_s <= 0:
            return None
        if (self._overdue or main_since is not None) and self._allowance > 0 and self._cpu_s > 0:
            began_s = time.thread_time()
            try:
                waits = self._snapshot(main_since)
            finally:
                self._channels.end_look()
                self._cpu_s -= time.thread_time() - began_s
        if _timeless(waits) == _timeless(self._recorded):
            is_settled = now - self._changed_at > _SETTLED_S and not self._channels.is_scanning
            self._next_look = now + (_SETTLED_S if is_settled else 0)
            return None
        self._changed_at = now
        self._recorded = waits
        encoded = msgspec.json.encode(waits)
        self._allowance -= len(encoded)
        return msgspec.json.decode(encoded, type=dict)

    def _drop_the_moved(self, now: float) -> None:
        for stack, alike in list(self._overdue.items()):
            for span, since in list(alike.items()):
                if self._stands_since(span) != since:
                    self._usual.note_end(stack, now - since)
                    del alike[span]
            if not alike:
                del self._overdue[stack]

    def _main_overdue_since(self, now: float) -> float | None:
        stack = hash(Walker().at_thread(threading.main_thread().ident or 0).places)
        before, since = self._main
        if stack != before:
            self._usual.note_end(before, now - since)
            self._main = stack, now
            return None
        return since if self._usual.is_overdue(stack, now - since) else None

    def _has_woken(self) -> bool:
        """A record that calls a running thread asleep could make a deadlock of a handover."""
        marks = [self._marks.get(each.id) for each in self._recorded.waiters if each.asleep]
        return any(mark and mark.thread and thread_cpu_ns(mark.thread) != mark.value for mark in marks)

    def _snapshot(self, main_since: float | None) -> Waits:
        snapshot = Snapshot(self._open_spans, self._channels, self._marks)
        for alike in self._overdue.values():
            for span, since in alike.items():
                if (owner := self._open_spans.get(span)) is not None:
                    snapshot.add(owner.task or owner.ident, wall_time(since))
        if main_since is not None:
            snapshot.add(threading.main_thread().ident, wall_time(main_since), only_asleep=True)
        is_inert = bool(snapshot.waiters) and snapshot.is_inert()
        self._marks = snapshot.marks
        waiters = list(snapshot.waiters.values())
        waits = [each.wait for each in waiters if each.wait is not None]
        if all(wait.kind in _UNTELLING for wait in waits):
            return Waits()
        for callback in on_overdue:
            callback()
        return Waits(waiters, self._neighbours.behind(waits), is_inert, process.is_exiting())


def _timeless(waits: Waits) -> Waits:
    """A busy holder's line and time change at every look, which is no news."""
    waiters = [replace(each, since_s=0, frames=each.frames if each.wait else []) for each in waits.waiters]
    return replace(waits, waiters=waiters)
