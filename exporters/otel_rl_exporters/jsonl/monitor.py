"""A writer's background thread: it writes what is buffered, and keeps records of how the writer is doing."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from otel_rl_exporters import cgroup, process
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.jsonl.gaps import GapClock
from otel_rl_exporters.jsonl.loops import blocked_loops
from otel_rl_exporters.jsonl.memory import MemoryGauge
from otel_rl_exporters.jsonl.modes import ModeChooser
from otel_rl_exporters.jsonl.output import Output
from otel_rl_exporters.jsonl.pauses import PauseGauge
from otel_rl_exporters.jsonl.shards import Shards
from otel_rl_exporters.jsonl.stacks import StackRecorder
from otel_rl_exporters.owners import working_thread
from otel_rl_exporters.waits.recorder import WaitRecorder

PAUSE_FILE = "PAUSE"
_DRAIN_INTERVAL_S = 0.05
_CLOSE_TIMEOUT_S = 2.0
_CLOCK_INTERVAL_S = 60.0
_CLOCK_STEP_S = 0.5  # a smaller change is not worth a record
_MAX_LISTED = 200_000
_OWN_KEYS = ("events", "open", "removed", "dropped", "blocked", "memory", "work", "pauses")

_guard = Guard("writing trace files")
_entry_guard = Guard("adding to a heartbeat")
_stack_guard = Guard("looking at stacks")


class Monitor:
    """docs/file-format.md describes the records that it writes."""

    def __init__(self, writer: Output) -> None:
        self.paused = False
        self._writer = writer
        self._has_thread = False
        self._thread_claim = threading.Lock()
        self._finished = process.Bell()
        self._drops_accounted_for = 0
        self._last_beat = 0.0
        self._was_blocked = False
        self.memory = MemoryGauge()
        self._pauses = PauseGauge()
        self._oom_kills: int | None = None
        self._waits = WaitRecorder(writer.open_spans, lambda span: self._stacks.stands_since(span))
        self._stacks: StackRecorder = StackRecorder(writer, writer.queue_record, self._waits.offer)
        self._is_lingering = self._has_lingered = False
        self._exited = process.Bell()
        self._stacks_are_in: object = None
        self._ahead_of_disk_s: float | None = None
        self._next_clock_reading = 0.0

    def start(self) -> None:
        if driver := self._writer.disk.bucket_driver:
            warn_once(
                f"{self._writer.folder} is a bucket mounted by {driver}, which shows a file only once it is "
                "closed. `stuck` cannot follow this job, and a killed process's trace may be lost."
            )
        self._writer.record_mode()
        self._has_thread = process.start_thread("otel-rl-trace-writer", self._run)
        self._writer.started = True
        if not self._has_thread:
            self._writer.mode = ModeChooser("direct", network_disk=False)
            self._writer.record_mode()
        for callback in self._writer.on_start:
            with _guard:
                callback()

    def linger(self, record: Callable[[str, dict[str, Any]], None]) -> None:
        """Look in a new thread, and repeat what it finds in place of heartbeats."""

        def look() -> None:
            data: dict[str, Any] = {}
            due = 0.0
            while not self._exited.wait(1):
                with _stack_guard:
                    news = self._waits.look()
                    if self._is_lingering and (news is not None or (data and time.monotonic() >= due)):
                        self._has_lingered = True
                        data = data if news is None else news
                        due = time.monotonic() + self._writer.heartbeat_interval_s
                        record("waits", data)

        if not self._is_lingering:
            self._is_lingering = process.start_thread("otel-rl-trace-exit", look)

    def stop_lingering(self) -> bool:
        """True if it has said that the process is held."""
        self._is_lingering = False
        self._exited.ring()
        return self._has_lingered

    def stop(self) -> None:
        """Once the writer is closed, wait a while for the closing record."""
        if self._has_thread:
            self._writer.bell.ring()
            self._finished.wait(_CLOSE_TIMEOUT_S)
        elif self._writer.started:
            self.finish()

    def finish(self) -> None:
        """Write what is left and a closing record, and give the descriptors back."""
        writer = self._writer
        self._inspect()
        self._count_oom_kills()
        writer.drain()
        writer.for_each_series(Shards.inspect)  # so that the record counts what the server refuses late
        writer.retry_now()
        self._writer.queue_record("close", self._counts() | self._load(is_last=True))
        writer.drain()
        self._list_open_spans_after_drops()
        writer.for_each_series(Shards.release)

    def _run(self) -> None:
        if not self._thread_claim.acquire(blocking=False):
            return  # an interrupted `start` had begun a thread after all
        writer = self._writer
        next_check = self._last_beat = time.monotonic()
        check_interval_s = min(1.0, writer.heartbeat_interval_s)
        clock = GapClock(check_interval_s)
        self._load()
        while not writer.closed:
            with _guard:
                if gap := clock.gap():
                    self._writer.queue_record("gap", gap)
                now = time.monotonic()
                if now >= next_check:
                    next_check = now + check_interval_s
                    self._inspect()
                    self._obey_control_file()
                    self._look_at_stacks()
                    self._beat_if_due(now)
                    self._describe_self(now)
                    self._count_oom_kills()
                    for callback in writer.on_check:
                        callback()
                writer.drain()
                self._list_open_spans_after_drops()
            if writer.mode.direct:
                self._writer.bell.wait(max(next_check - time.monotonic(), 0))
            else:
                self._writer.bell.wait(_DRAIN_INTERVAL_S)
        with _guard:
            self.finish()
        self.memory.close()
        self._finished.ring()

    def _look_at_stacks(self) -> None:
        writer = self._writer
        # The disk budget removes old shards, and a full disk drops records.
        files = (writer.series[1].number, self._drops_accounted_for, writer.refused)
        if files != self._stacks_are_in:
            self._stacks_are_in = files
            self._stacks.forget()
            self._waits.forget()
        with _stack_guard:
            self._stacks.look()
        with _stack_guard:
            if (waits := self._waits.look()) is not None:
                writer.queue_record("waits", waits)

    def _load(self, *, is_last: bool = False) -> dict[str, Any]:
        with _entry_guard:
            return self._pauses.report(None if is_last else working_thread(self._writer.last_owner).thread)
        return {}

    def _count_oom_kills(self) -> None:
        before = self._oom_kills
        self._oom_kills = kills = cgroup.oom_kills()
        if before is not None and kills is not None and kills > before:
            data = {"kills": kills - before, "limit_bytes": cgroup.memory_limit_bytes()}
            self._writer.queue_record("oom", data)

    def _describe_self(self, now: float) -> None:
        """Tell readers which thread to watch for a frozen GIL, and how this host's clock stands."""
        if now < self._next_clock_reading:
            return
        is_first = not self._next_clock_reading
        self._next_clock_reading = now + _CLOCK_INTERVAL_S
        self._writer.drain()
        ahead_s = self._writer.series[1].clock_ahead_s()
        before = self._ahead_of_disk_s
        if is_first or (ahead_s is not None and (before is None or abs(ahead_s - before) > _CLOCK_STEP_S)):
            self._ahead_of_disk_s = ahead_s
            self._writer.queue_record(
                "monitor", {"thread": threading.get_native_id(), "ahead_of_disk_s": ahead_s}
            )

    def _beat_if_due(self, now: float) -> None:
        blocked = []
        with _stack_guard:
            blocked = blocked_loops(self._writer.open_spans)
        self.memory.measure()
        self._pauses.measure()
        # News does not wait for the next beat.
        is_news = bool(blocked) != self._was_blocked or self.memory.has_leapt
        if not is_news and now - self._last_beat < self._writer.heartbeat_interval_s:
            return
        self._last_beat = now
        self._was_blocked = bool(blocked)
        data = self._counts() | self._load()
        if blocked:
            data["blocked"] = blocked
        if memory := self.memory.report():
            data["memory"] = memory
        for entry in self._writer.heartbeat_entries:
            with _entry_guard:
                # Encoded here, so that a value that JSON cannot hold costs only its own entry.
                more = msgspec.json.decode(msgspec.json.encode(entry()))
                data |= {key: value for key, value in more.items() if key not in _OWN_KEYS}
        self._writer.queue_record("heartbeat", data)
        disk = self._writer.disk
        if disk.is_network and not disk.bucket_driver:
            self._writer.drain()
            for shards in self._writer.series:
                shards.publish()

    def _inspect(self) -> None:
        writer = self._writer
        if writer.budget is not None:
            writer.budget.enforce(is_uploaded=writer.upload_interval_s is not None)
            for shards in writer.series:
                shards.shard_bytes = writer.budget.shard_bytes
        writer.for_each_series(Shards.inspect)
        if writer.last_resource and writer.resource() != writer.last_resource:
            writer.queue_record("resource", writer.describe_process())

    def _obey_control_file(self) -> None:
        on_pause = self._writer.on_pause
        if on_pause is None:
            return
        paused = os.path.exists(self._writer.folder / PAUSE_FILE)
        if paused != self.paused:
            self.paused = paused
            on_pause(paused)
            self._writer.queue_record("pause" if paused else "resume", {})

    def _list_open_spans_after_drops(self) -> None:
        """Or a span whose end was dropped would look stuck for ever."""
        writer = self._writer
        dropped = sum(writer.dropped.values())
        if dropped == self._drops_accounted_for or writer.refused or writer.queued_bytes:
            return
        before = next(writer.numbers)
        spans = list(writer.open_spans)
        if len(spans) <= _MAX_LISTED:
            self._writer.queue_record("open", {"before": before, "spans": spans})
            writer.drain()
        if not writer.refused:
            self._drops_accounted_for = dropped

    def _counts(self) -> dict[str, Any]:
        writer = self._writer
        counts: dict[str, Any] = {"events": writer.events, "open": len(writer.open_spans)}
        if writer.budget is not None and writer.budget.removed["shards"]:
            counts["removed"] = dict(writer.budget.removed)
        by_cause = {**writer.dropped, **writer.other_drops()}
        dropped = {cause: count for cause, count in by_cause.items() if count}
        if dropped:
            counts["dropped"] = dropped
        return counts
