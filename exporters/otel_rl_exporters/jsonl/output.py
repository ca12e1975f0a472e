"""Gets one process's lines onto disk, at once or from a bounded queue, and counts those that are lost.

It runs in the job's threads, where a signal handler can raise after any call, and in Python 3.10 at any
branch. So lines stay in the queue until they are written, and counters that must agree change in one run.
"""

import itertools
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from otel_rl_exporters import process
from otel_rl_exporters.format.schema import FORMAT_VERSION, Otel, OtherLine, RolloutLine, encode_line
from otel_rl_exporters.format.shard_names import OTHER_PREFIX, ROLLOUT_PREFIX
from otel_rl_exporters.guard import warn_once
from otel_rl_exporters.identity import own_identity
from otel_rl_exporters.interruptions import raise_interruption
from otel_rl_exporters.jsonl.budget import Budget
from otel_rl_exporters.jsonl.disks import disk_of
from otel_rl_exporters.jsonl.modes import FOR_EVER, SLOW_WRITE_S, ModeChooser, WriteMode
from otel_rl_exporters.jsonl.shards import SHARD_BYTES, Shards
from otel_rl_exporters.owners import Owner
from otel_rl_exporters.sinks import EncodedLine

BUFFER_BYTES = 64 * 2**20
HEARTBEAT_INTERVAL_S = 5.0
_RETRY_AFTER_S = 0.25
_LINES_A_WRITE = 4096

# Gives more keys for a heartbeat, with values that JSON can hold.
HeartbeatEntry = Callable[[], Mapping[str, Any]]


class _Lane:
    """Lines on their way to one series of files. A writer's records of itself are not counted as events."""

    def __init__(self, shards: Shards, *, holds_events: bool) -> None:
        self.shards = shards
        self.holds_events = holds_events
        self.queue: list[bytes] = []


class Output(ABC):
    """The files and the queue. `JsonlWriter` adds the thread that tends them."""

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
        self.folder = folder
        self.budget = budget
        self.heartbeat_interval_s = heartbeat_interval_s
        self.closed = False
        # The owner may set these. The last three are asked again at each heartbeat.
        self.upload_interval_s: float | None = None
        self.on_start: list[Callable[[], None]] = []  # at its first line
        self.on_check: list[Callable[[], None]] = []  # about once a second, in the writer's thread
        self.on_close: list[Callable[[], None]] = []  # after any closing record
        self.on_pause: Callable[[bool], None] | None = None
        self.resource: Callable[[], Mapping[str, Any]] = dict
        self.other_drops: Callable[[], Mapping[str, int]] = dict
        self.heartbeat_entries: Sequence[HeartbeatEntry] = ()
        self._wanted_mode = mode
        self._min_free_bytes = min_free_bytes
        self._buffer_bytes = buffer_bytes
        self._shard_bytes = shard_bytes if budget is None else budget.shard_bytes
        self.disk = disk_of(folder)
        self._become_new_writer()

    def _become_new_writer(self) -> None:
        self.id = os.urandom(8).hex()
        self.numbers: Iterator[int] = itertools.count(1)
        self.mode = ModeChooser(self._wanted_mode, network_disk=self.disk.is_network)
        self.open_spans: dict[Any, Owner | None] = {}  # by id, the oldest first
        self.last_owner: Owner | None = None
        self.events = self.written = self.queued_bytes = 0
        self.dropped = {"disk": 0, "buffer": 0, "closed": 0}
        self.started = False
        self.bell = process.Bell()  # wakes the writer's thread
        self.last_resource: Mapping[str, Any] = {}
        self._identity = own_identity()
        rollouts = self._shards(ROLLOUT_PREFIX, header=bytes)
        others = self._shards(
            OTHER_PREFIX, header=lambda: self._record_line("resource", self.describe_process())
        )
        self.series = (rollouts, others)
        self._rollouts = _Lane(rollouts, holds_events=True)
        self._others = _Lane(others, holds_events=True)
        self._records = _Lane(others, holds_events=False)
        self._lanes = (self._rollouts, self._others, self._records)
        # Reentrant, since a signal handler or a finalizer can end a span in the middle of a write.
        self._lock = threading.RLock()
        self._busy = False
        self._retry_at = 0.0

    @property
    def pending(self) -> int:
        return self.events - self.written - sum(self.dropped.values())

    @property
    def refused(self) -> bool:
        """Whether the last write failed."""
        return self._retry_at > 0

    @abstractmethod
    def start(self) -> None:
        """Begin the records and heartbeats, which the first line does otherwise."""

    @abstractmethod
    def _take_late(self, encoded: EncodedLine, is_end: bool) -> None:
        """Take a line that comes after the close."""

    def take(self, encoded: EncodedLine, is_late: bool = False) -> None:
        """Queue one event, or count it as dropped. In direct mode, `write_pending` then writes it."""
        line = encoded.line
        otel = line.otel
        assert otel is not None
        if otel.kind == "start":
            self.open_spans[otel.span] = self.last_owner = encoded.owner
        else:
            self.open_spans.pop(otel.span, None)
        if self.closed and not is_late:
            self._take_late(encoded, is_end=otel.kind == "end")
            return
        if not self.started:
            self.start()
        if self.queued_bytes > self._buffer_bytes:
            self.write_pending()
            if not self.mode.direct:
                self._drop(encoded, "buffer")
                warn_once(
                    f"{self.folder} cannot keep up and the buffer is full. Events are dropped and counted."
                )
                return
        lane = self._rollouts if type(line) is RolloutLine else self._others
        self.queued_bytes = len(encoded.data) + self.queued_bytes
        self.events += 1
        encoded.taken += 1
        lane.queue.append(encoded.data)

    def write_pending(self, timeout_s: float | None = None) -> bool:
        """Write what is queued. False if another thread had the files for all of `timeout_s`.

        With no timeout it does as the mode says, which when buffered is nothing.
        """
        mode = self.mode
        if timeout_s is None and not mode.direct:
            return True
        locked = True  # until `acquire` says otherwise, since its answer is lost if we are interrupted
        try:
            locked = self._lock.acquire(False) or self._lock.acquire(True, timeout_s or mode.patience_s)
            if not locked:
                if timeout_s is None and mode.go_buffered("another thread's write is stalled"):
                    self.record_mode()
            elif self._busy:
                self.bell.ring()  # we are inside this thread's own write, which must finish first
            else:
                try:
                    self._busy = True
                    for lane in self._lanes:
                        while lane.queue:
                            self._write_some(lane)
                finally:
                    self._busy = False
            return locked
        finally:
            try:
                if locked:
                    self._lock.release()
            except RuntimeError as error:  # interrupted while it waited
                raise_interruption(error)

    def queue_record(self, kind: str, data: dict[str, Any]) -> None:
        """Queue a record that is not a span's. docs/file-format.md describes them."""
        line = self._record_line(kind, data)
        self.queued_bytes = len(line) + self.queued_bytes
        self._records.queue.append(line)

    def record_mode(self) -> None:
        self.queue_record("mode", {"mode": self.mode.name, "reason": self.mode.reason})
        self.bell.ring()

    def describe_process(self) -> dict[str, Any]:
        """The data of the record that says which process this is."""
        self.last_resource = self.resource()
        data: dict[str, Any] = {
            "attrs": dict(self.last_resource),
            "heartbeat_interval_s": self.heartbeat_interval_s,
            "process": self._identity,
        }
        if all(shards.locks for shards in self.series):
            data["locks"] = True
        if self.upload_interval_s is not None:
            data["upload_interval_s"] = self.upload_interval_s
        return data

    def drain(self) -> None:
        self.write_pending(FOR_EVER)

    def for_each_series(self, work: Callable[[Shards], None]) -> None:
        """Do `work` on each kind of file, while no other thread writes."""
        for shards in self.series:
            with self._lock:
                if self._busy:
                    return
                try:
                    self._busy = True
                    work(shards)
                finally:
                    self._busy = False

    def retry_now(self) -> None:
        """Do not wait out the pause after a failed write."""
        self._retry_at = min(self._retry_at, 1.0)

    def _shards(self, prefix: str, header: Callable[[], bytes]) -> Shards:
        return Shards(
            self.folder,
            prefix,
            self.id,
            shard_bytes=self._shard_bytes,
            min_free_bytes=self._min_free_bytes,
            # A file server may take long over a lock, and SMB's would keep readers out.
            locks=not self.disk.is_network,
            header=header,
            on_loss=self._count_loss,
        )

    def _record_line(self, kind: str, data: dict[str, Any]) -> bytes:
        otel = Otel(FORMAT_VERSION, kind, self.id, next(self.numbers), data=data)
        return encode_line(OtherLine(timestamp_s=round(time.time(), 6), otel=otel))

    def _drop(self, encoded: EncodedLine, cause: str) -> None:
        self.events += 1
        self.dropped[cause] += 1
        encoded.taken += 1

    def _write_some(self, lane: _Lane) -> None:
        shards = lane.shards
        queue = lane.queue
        count = len(queue)
        if count == 1:
            data = queue[0]
        else:
            count = min(count, _LINES_A_WRITE)
            data = b"".join(queue[:count])
        size = len(data)
        events = count if lane.holds_events else 0
        appends = shards.appends
        began = monotonic()
        refused = began < self._retry_at
        try:
            if not refused:
                shards.append(data, events)
        except OSError as error:
            raise_interruption(error)
            refused = True
            self._refuse(error)
        finally:
            written = shards.appends != appends
            if written:
                self.written += events
                self._retry_at = 0.0
                self.queued_bytes -= size
                del queue[:count]
            elif refused:
                self.dropped["disk"] += events
                self.queued_bytes -= size
                del queue[:count]
        took_s = monotonic() - began
        if written and (took_s >= SLOW_WRITE_S or not self.mode.is_calm) and self.mode.observe(took_s, size):
            self.record_mode()

    def _count_loss(self, events: int, error: OSError) -> None:
        self.written -= events
        self.dropped["disk"] += events
        if not isinstance(error, FileNotFoundError):
            self._refuse(error)
        elif events:
            warn_once(f"trace files in {self.folder} were deleted while in use. Writing goes on in new ones.")

    def _refuse(self, error: OSError) -> None:
        self._retry_at = monotonic() + _RETRY_AFTER_S
        warn_once(
            f"cannot write to {self.folder} ({error.strerror}). "
            "Events are dropped and counted until it can be written again.",
            key=f"disk:{self.folder}",
        )
