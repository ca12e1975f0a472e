"""Gets lines onto disk. The mode decides whether the caller's thread writes them, or ours."""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from otel_rl_exporters import process
from otel_rl_exporters.budget import Budget
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.loops import blocked_loops
from otel_rl_exporters.modes import STALLED_WRITE_S, ModeChooser, WriteMode
from otel_rl_exporters.schema import (
    FORMAT_VERSION,
    OTHER_PREFIX,
    ROLLOUT_PREFIX,
    Line,
    Otel,
    OtherLine,
    RolloutLine,
    encode_line,
)
from otel_rl_exporters.shards import SHARD_BYTES, Shards, on_network_disk

HEARTBEAT_INTERVAL_S = 5.0
PAUSE_FILE = "PAUSE"
BUFFER_BYTES = 64 * 2**20
_DRAIN_INTERVAL_S = 0.05
_RETRY_AFTER_S = 0.25
_LINES_A_WRITE = 4096
_CLOSE_TIMEOUT_S = 2.0
_MOST_LISTED = 200_000

_guard = Guard("writing trace files")


class _Lane:
    """Lines on their way to one kind of file."""

    def __init__(self, shards: Shards, *, events: bool) -> None:
        self.shards, self.events = shards, events
        self.queue: deque[bytes] = deque()


class JsonlWriter:
    """One process's files in one folder. It makes no file or thread before its first line."""

    def __init__(
        self,
        folder: Path,
        *,
        mode: WriteMode = "auto",
        heartbeat_interval_s: float = HEARTBEAT_INTERVAL_S,
        min_free_bytes: int | None = None,
        shard_bytes: int = SHARD_BYTES,
        buffer_bytes: int = BUFFER_BYTES,
        budget: Budget | None = None,
    ) -> None:
        self.folder, self._budget = folder, budget
        self.on_pause: Callable[[bool], None] | None = None  # set by an owner that can pause
        # Set by the owner; both are asked again at each heartbeat.
        self.resource: Callable[[], Mapping[str, Any]] = dict
        self.other_drops: Callable[[], Mapping[str, int]] = dict
        self._wanted_mode, self._heartbeat_interval_s = mode, heartbeat_interval_s
        self._min_free_bytes, self._shard_bytes, self._buffer_bytes = (
            min_free_bytes,
            shard_bytes,
            buffer_bytes,
        )
        self._network_disk = mode == "auto" and on_network_disk(folder)
        self._closed = self._paused = False
        self._become_new_writer()
        process.adopt(self)

    def _become_new_writer(self) -> None:
        self.id = os.urandom(8).hex()
        self.mode = ModeChooser(self._wanted_mode, network_disk=self._network_disk)
        self.events = self.written = self._drops_accounted_for = 0
        self.open_spans: set[int] = set()
        self.dropped = {"disk": 0, "buffer": 0, "closed": 0}
        self._seq = itertools.count(1)
        rollouts, others = (
            self._shards(ROLLOUT_PREFIX, bytes),
            self._shards(OTHER_PREFIX, self._resource_line),
        )
        self._rollouts, self._others = _Lane(rollouts, events=True), _Lane(others, events=True)
        self._records = _Lane(others, events=False)
        self._queued_bytes = 0
        # Reentrant, since a signal handler or a finalizer can end a span in the middle of a write.
        self._lock = threading.RLock()
        self._draining = False
        self._retry_at = 0.0
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._started = False
        self._last_resource: Mapping[str, Any] = {}

    def _shards(self, prefix: str, header: Callable[[], bytes]) -> Shards:
        return Shards(
            self.folder,
            prefix + self.id,
            shard_bytes=self._shard_bytes if self._budget is None else self._budget.shard_bytes,
            min_free_bytes=self._min_free_bytes,
            header=header,
        )

    @property
    def pending(self) -> int:
        return self.events - self.written - sum(self.dropped.values())

    def write(self, line: Line, more: bool = False) -> bytes:
        """Take one event and return it encoded. With `more`, a direct write waits for the next call."""
        otel = line.otel
        assert otel is not None
        otel.writer, otel.seq = self.id, next(self._seq)
        data = encode_line(line)
        self.events += 1
        lane = self._rollouts if type(line) is RolloutLine else self._others
        if self._closed:
            self._write_late(lane, data, otel.kind)
            return data
        if not self._started:
            self.start()
        if not (more or self._queued_bytes) and self.mode.direct and self._lock.acquire(False):
            try:
                if not self._draining:  # the usual case, which has no need of the queue
                    self._draining = True
                    try:
                        self._append(lane, data, 1)
                    finally:
                        self._draining = False
                    if self._queued_bytes:
                        self._wake.set()
                    return data
            finally:
                self._lock.release()
        full = self._queued_bytes > self._buffer_bytes
        if full and not self.mode.direct:
            self.dropped["buffer"] += 1
            warn_once(f"{self.folder} cannot keep up and the buffer is full. Events are dropped and counted.")
            return data
        self._queued_bytes += len(data)
        lane.queue.append(data)
        if self.mode.direct and (full or not more):
            self._drain(STALLED_WRITE_S if self.mode.adaptive else -1)
        return data

    def flush(self, timeout_s: float) -> bool:
        """Wait for the events taken so far. False if they are late, or the disk is refusing them."""
        deadline, taken = time.monotonic() + timeout_s, self.events
        while self.events - self.pending < taken:
            if time.monotonic() >= deadline:
                return False
            self._wake.set()
            time.sleep(0.001)
        return not self._retry_at

    def close(self) -> bool:
        """Write what is left and the closing record. False if the disk did not take it all in time."""
        if not self._closed:
            self._closed = True
            self._retry_at = min(self._retry_at, 1.0)  # one last try
            self._wake.set()
            if self._thread is not None:
                self._thread.join(_CLOSE_TIMEOUT_S)
            elif self._started:
                self._finish()
        return self.pending == 0 and not self._retry_at

    def after_fork(self) -> None:
        self._rollouts.shards.close()
        self._others.shards.close()
        self._become_new_writer()
        if self._paused and self.on_pause is not None:
            self._paused = False  # or no line would ever start the thread that reads the control file
            self.on_pause(False)

    def _write_late(self, lane: _Lane, data: bytes, kind: str) -> None:
        """A span that was open at `close` still gets its end, or it would look stuck for ever."""
        if kind != "end" or not self._started or not self._lock.acquire(timeout=STALLED_WRITE_S):
            self.dropped["closed"] += 1
            return
        try:
            self._queued_bytes += len(data)
            lane.queue.append(data)
            self._finish()
        finally:
            self._lock.release()

    def start(self) -> None:
        """Begin the records and heartbeats, which the first line does otherwise."""
        with self._lock:
            if self._started:
                return
            self._started = True
            self._thread = process.start_thread("otel-rl-trace-writer", self._run)
            if self._thread is None:
                self.mode = ModeChooser("direct", network_disk=False)
            self._record_mode()

    def _drain(self, timeout_s: float = -1) -> None:
        if not self._lock.acquire(timeout=timeout_s):
            if self.mode.go_buffered("another thread's write is stalled"):
                self._record_mode()
            return
        try:
            if self._draining:
                return
            self._draining = True
            try:
                for lane in (self._rollouts, self._others, self._records):
                    while lane.queue:
                        self._write_some(lane)
            finally:
                self._draining = False
        finally:
            self._lock.release()

    def _write_some(self, lane: _Lane) -> None:
        queue = lane.queue
        count = min(len(queue), _LINES_A_WRITE)
        data = b"".join([queue.popleft() for _ in range(count)])
        try:
            self._append(lane, data, count if lane.events else 0)
        finally:
            self._queued_bytes -= len(data)

    def _append(self, lane: _Lane, data: bytes, events: int) -> None:
        began = time.monotonic()
        written = False
        try:
            if began >= self._retry_at:
                lane.shards.append(data, events)
                written, self._retry_at = True, 0.0
        except OSError as error:
            self._retry_at = time.monotonic() + _RETRY_AFTER_S
            warn_once(
                f"cannot write to {self.folder} ({error.strerror}). "
                "Events are dropped and counted until it can be written again.",
                key=f"disk:{self.folder}",
            )
        finally:
            if written:
                self.written += events
            else:
                self.dropped["disk"] += events
        if written and self.mode.observe(time.monotonic() - began, len(data)):
            self._record_mode()

    def _record_mode(self) -> None:
        self._record("mode", {"mode": self.mode.name, "reason": self.mode.reason})
        self._wake.set()

    def _record(self, kind: str, data: dict[str, Any]) -> None:
        self._queue_record(self._record_line(kind, data))

    def _queue_record(self, line: bytes) -> None:
        self._queued_bytes += len(line)
        self._records.queue.append(line)

    def _record_line(self, kind: str, data: dict[str, Any]) -> bytes:
        otel = Otel(FORMAT_VERSION, kind, self.id, next(self._seq), data=data)
        return encode_line(OtherLine(timestamp_s=round(time.time(), 6), otel=otel))

    def _resource_line(self) -> bytes:
        self._last_resource = self.resource()
        data = {"attrs": dict(self._last_resource), "heartbeat_interval_s": self._heartbeat_interval_s}
        return self._record_line("resource", data)

    def _counts(self) -> dict[str, Any]:
        counts: dict[str, Any] = {"events": self.events, "open": len(self.open_spans)}
        if self._budget is not None and self._budget.removed["shards"]:
            counts["removed"] = dict(self._budget.removed)
        if dropped := {cause: n for cause, n in {**self.dropped, **self.other_drops()}.items() if n}:
            counts["dropped"] = dropped
        return counts

    def _run(self) -> None:
        check_interval_s = min(1.0, self._heartbeat_interval_s)
        next_check = time.monotonic()
        last_beat, was_blocked = next_check, False
        while not self._closed:
            with _guard:
                now = time.monotonic()
                if now >= next_check:
                    next_check = now + check_interval_s
                    self._inspect()
                    self._obey_control_file()
                    blocked = blocked_loops()
                    # A loop that blocks or recovers is news, and does not wait for the next beat.
                    if now - last_beat >= self._heartbeat_interval_s or bool(blocked) != was_blocked:
                        last_beat, was_blocked = now, bool(blocked)
                        self._record("heartbeat", self._counts() | ({"blocked": blocked} if blocked else {}))
                self._drain()
                self._list_open_spans_after_drops()
            self._wake.wait(max(next_check - time.monotonic(), 0) if self.mode.direct else _DRAIN_INTERVAL_S)
            self._wake.clear()
        with _guard:
            self._finish()

    def _obey_control_file(self) -> None:
        if self.on_pause is not None and (paused := os.path.exists(self.folder / PAUSE_FILE)) != self._paused:
            self._paused = paused
            self.on_pause(paused)
            self._record("pause" if paused else "resume", {})

    def _list_open_spans_after_drops(self) -> None:
        """Or a span whose end was dropped would look stuck for ever."""
        dropped = sum(self.dropped.values())
        if dropped != self._drops_accounted_for and not self._retry_at and not self._queued_bytes:
            before, spans = next(self._seq), list(self.open_spans)
            if len(spans) <= _MOST_LISTED:
                self._record("open", {"before": before, "spans": [f"{span:016x}" for span in spans]})
                self._drain()
            if not self._retry_at:
                self._drops_accounted_for = dropped

    def _inspect(self) -> None:
        if self._budget is not None:
            self._budget.enforce()
            self._rollouts.shards.shard_bytes = self._others.shards.shard_bytes = self._budget.shard_bytes
        with self._lock:
            lost = self._rollouts.shards.inspect() + self._others.shards.inspect()
            self.written -= lost
            self.dropped["disk"] += lost
        if lost:
            warn_once(f"trace files in {self.folder} were deleted while in use. Writing goes on in new ones.")
        if self._last_resource and self.resource() != self._last_resource:
            self._queue_record(self._resource_line())

    def _finish(self) -> None:
        self._inspect()
        self._drain()
        self._record("close", self._counts())
        self._drain()
        self._list_open_spans_after_drops()
        with self._lock:
            self._rollouts.shards.release()
            self._others.shards.release()
