"""One process as a writer of trace files: it numbers its lines, and keeps records of how it is doing."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from otel_rl_exporters import process
from otel_rl_exporters.budget import Budget
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.loops import blocked_loops
from otel_rl_exporters.modes import ModeChooser, WriteMode
from otel_rl_exporters.parcel import Parcel
from otel_rl_exporters.schema import (
    FORMAT_VERSION,
    OTHER_PREFIX,
    Line,
    Otel,
    OtherLine,
    encode_line,
)
from otel_rl_exporters.shards import SHARD_BYTES, Shards, on_network_disk
from otel_rl_exporters.spool import BUFFER_BYTES, Spool

HEARTBEAT_INTERVAL_S = 5.0
PAUSE_FILE = "PAUSE"
_DRAIN_INTERVAL_S = 0.05
_CLOSE_TIMEOUT_S = 2.0
_MOST_LISTED = 200_000

_guard = Guard("writing trace files")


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
        self._min_free_bytes, self._buffer_bytes = min_free_bytes, buffer_bytes
        self._shard_bytes = shard_bytes if budget is None else budget.shard_bytes
        self._network_disk = mode == "auto" and on_network_disk(folder)
        self._closed = self._paused = False
        self._become_new_writer()
        process.adopt(self, closes_last=True)  # so that the closing record counts what OTLP lost

    def _become_new_writer(self) -> None:
        self.id = os.urandom(8).hex()
        self._drops_accounted_for = 0
        self.open_spans: set[str | None] = set()
        self._seq = itertools.count(1)
        self._spool = Spool(
            self.folder,
            self._shards,
            ModeChooser(self._wanted_mode, network_disk=self._network_disk),
            self._buffer_bytes,
            self._record_mode,
        )
        self.dropped = self._spool.dropped
        self._has_thread = False
        self._thread_claim = threading.Lock()
        self._finished = process.Bell()
        self._started = False
        self._last_resource: Mapping[str, Any] = {}

    def _shards(self, prefix: str, on_loss: Callable[[int, OSError], None]) -> Shards:
        return Shards(
            self.folder,
            prefix + self.id,
            shard_bytes=self._shard_bytes,
            min_free_bytes=self._min_free_bytes,
            header=self._resource_line if prefix == OTHER_PREFIX else bytes,
            on_loss=on_loss,
        )

    @property
    def mode(self) -> ModeChooser:
        return self._spool.mode

    @property
    def events(self) -> int:
        return self._spool.events

    @property
    def written(self) -> int:
        return self._spool.written

    @property
    def pending(self) -> int:
        return self.events - self.written - sum(self.dropped.values())

    def start(self) -> None:
        """Begin the records and heartbeats, which the first line does otherwise."""
        with self._spool.lock:
            if self._started:
                return
            self._record_mode()
            self._has_thread = process.start_thread("otel-rl-trace-writer", self._run) is not None
            self._started = True
            if not self._has_thread:
                self._spool.mode = ModeChooser("direct", network_disk=False)
                self._record_mode()

    def wrap(self, line: Line) -> Parcel:
        """Give a line its writer and its number, and encode it."""
        otel = line.otel
        assert otel is not None
        otel.writer = self.id
        otel.seq = next(self._seq)
        return Parcel(line, encode_line(line))

    def take(self, parcel: Parcel) -> None:
        """Queue one event. In direct mode, `settle` then writes it."""
        otel = parcel.line.otel
        assert otel is not None
        if otel.kind == "start":
            self.open_spans.add(otel.span)
        else:
            self.open_spans.discard(otel.span)
        if self._closed:
            self._write_late(parcel)
            return
        if not self._started:
            self.start()
        self._spool.put(parcel)

    def settle(self) -> None:
        self._spool.write_if_direct()

    def write(self, line: Line) -> None:
        """Take one event that goes nowhere else."""
        self.take(self.wrap(line))
        self.settle()

    def flush(self, timeout_s: float) -> bool:
        """Wait for the events taken so far. False if they are late, or the disk is refusing them."""
        deadline, taken = time.monotonic() + timeout_s, self.events
        while self.events - self.pending < taken:
            if time.monotonic() >= deadline:
                return False
            self._spool.bell.ring()
            time.sleep(0.001)
        return not self._spool.refused

    def close(self) -> bool:
        """Write what is left and the closing record. False if the disk did not take it all in time."""
        dropped = sum(self.dropped.values())
        if not self._closed:
            self._closed = True
            self._spool.retry_now()
            self._spool.bell.ring()
            if self._has_thread:
                self._finished.wait(_CLOSE_TIMEOUT_S)
            elif self._started:
                self._finish()
        return self.pending == 0 and not self._spool.refused and dropped == sum(self.dropped.values())

    def after_fork(self) -> None:
        for shards in self._spool.series:
            shards.disown()
        self._become_new_writer()
        if self._paused and self.on_pause is not None:
            self._paused = False  # or no line would ever start the thread that reads the control file
            self.on_pause(False)

    def _write_late(self, parcel: Parcel) -> None:
        """A span that was open at `close` still gets its end, or it would look stuck for ever."""
        spool = self._spool
        is_end = parcel.line.otel is not None and parcel.line.otel.kind == "end"
        if is_end and self._started and not spool.is_stalled():
            spool.put(parcel)
            self._finish()
        else:
            spool.drop(parcel, "closed")

    def _run(self) -> None:
        if not self._thread_claim.acquire(blocking=False):
            return  # an interrupted `start` had begun a thread after all
        spool, check_interval_s = self._spool, min(1.0, self._heartbeat_interval_s)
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
                spool.drain()
                self._list_open_spans_after_drops()
            spool.bell.wait(max(next_check - time.monotonic(), 0) if spool.mode.direct else _DRAIN_INTERVAL_S)
        with _guard:
            self._finish()
        self._finished.ring()

    def _inspect(self) -> None:
        if self._budget is not None:
            self._budget.enforce()
            for shards in self._spool.series:
                shards.shard_bytes = self._budget.shard_bytes
        self._spool.inspect()
        if self._last_resource and self.resource() != self._last_resource:
            self._spool.put_record(self._resource_line())

    def _obey_control_file(self) -> None:
        if self.on_pause is not None and (paused := os.path.exists(self.folder / PAUSE_FILE)) != self._paused:
            self._paused = paused
            self.on_pause(paused)
            self._record("pause" if paused else "resume", {})

    def _list_open_spans_after_drops(self) -> None:
        """Or a span whose end was dropped would look stuck for ever."""
        spool, dropped = self._spool, sum(self.dropped.values())
        if dropped != self._drops_accounted_for and not spool.refused and not spool.queued_bytes:
            before, spans = next(self._seq), list(self.open_spans)
            if len(spans) <= _MOST_LISTED:
                self._record("open", {"before": before, "spans": spans})
                spool.drain()
            if not spool.refused:
                self._drops_accounted_for = dropped

    def _finish(self) -> None:
        self._inspect()
        self._spool.drain()
        self._spool.inspect()  # so that the record counts what the server refuses late
        self._spool.retry_now()
        self._record("close", self._counts())
        self._spool.drain()
        self._list_open_spans_after_drops()
        self._spool.release()

    def _counts(self) -> dict[str, Any]:
        counts: dict[str, Any] = {"events": self.events, "open": len(self.open_spans)}
        if self._budget is not None and self._budget.removed["shards"]:
            counts["removed"] = dict(self._budget.removed)
        if dropped := {cause: n for cause, n in {**self.dropped, **self.other_drops()}.items() if n}:
            counts["dropped"] = dropped
        return counts

    def _record_mode(self) -> None:
        self._record("mode", {"mode": self.mode.name, "reason": self.mode.reason})
        self._spool.bell.ring()

    def _record(self, kind: str, data: dict[str, Any]) -> None:
        self._spool.put_record(self._record_line(kind, data))

    def _record_line(self, kind: str, data: dict[str, Any]) -> bytes:
        otel = Otel(FORMAT_VERSION, kind, self.id, next(self._seq), data=data)
        return encode_line(OtherLine(timestamp_s=round(time.time(), 6), otel=otel))

    def _resource_line(self) -> bytes:
        self._last_resource = self.resource()
        data = {"attrs": dict(self._last_resource), "heartbeat_interval_s": self._heartbeat_interval_s}
        return self._record_line("resource", data)
