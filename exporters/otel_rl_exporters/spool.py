"""Gets encoded lines onto disk, at once or from a bounded queue, and counts those that do not get there."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from otel_rl_exporters.guard import warn_once
from otel_rl_exporters.modes import STALLED_WRITE_S, ModeChooser
from otel_rl_exporters.shards import Shards

BUFFER_BYTES = 64 * 2**20
_RETRY_AFTER_S = 0.25
_LINES_A_WRITE = 4096


class Lane:
    """Lines on their way to one series of files. A writer's records of itself are not counted as events."""

    def __init__(self, shards: Shards, *, events: bool) -> None:
        self.shards, self.events = shards, events
        self.queue: deque[bytes] = deque()


class Spool:
    def __init__(
        self,
        folder: Path,
        rollouts: Shards,
        others: Shards,
        mode: ModeChooser,
        buffer_bytes: int,
        on_mode_change: Callable[[], None],
    ) -> None:
        self.rollouts, self.others = Lane(rollouts, events=True), Lane(others, events=True)
        self.records = Lane(others, events=False)
        self.series, self.mode = (rollouts, others), mode
        self.written = self.queued_bytes = 0
        self.dropped = {"disk": 0, "buffer": 0, "closed": 0}
        self.wake = threading.Event()  # tells the background thread that lines are waiting
        # Reentrant, since a signal handler or a finalizer can end a span in the middle of a write.
        self.lock = threading.RLock()
        self._folder, self._buffer_bytes, self._on_mode_change = folder, buffer_bytes, on_mode_change
        self._writing = False
        self._retry_at = 0.0

    @property
    def refused(self) -> bool:
        """Whether the last write failed."""
        return self._retry_at > 0

    def put(self, lane: Lane, data: bytes, more: bool) -> None:
        """Take one event. With `more`, a direct write waits for the next call."""
        direct = self.mode.direct
        if direct and not (more or self.queued_bytes or self._writing) and self.lock.acquire(False):
            self._writing = True  # the usual case, which has no need of the queue
            try:
                self._append(lane, data, 1)
            finally:
                self._writing = False
                self.lock.release()
            if self.queued_bytes:
                self.wake.set()
            return
        full = self.queued_bytes > self._buffer_bytes
        if full and not direct:
            self.dropped["buffer"] += 1
            warn_once(
                f"{self._folder} cannot keep up and the buffer is full. Events are dropped and counted."
            )
            return
        self.enqueue(lane, data)
        if direct and (full or not more):
            self.drain(STALLED_WRITE_S if self.mode.adaptive else -1)

    def enqueue(self, lane: Lane, data: bytes) -> None:
        self.queued_bytes += len(data)
        lane.queue.append(data)

    def drain(self, timeout_s: float = -1) -> None:
        if not self.lock.acquire(timeout=timeout_s):
            if self.mode.go_buffered("another thread's write is stalled"):
                self._on_mode_change()
            return
        try:
            if self._writing:
                return
            self._writing = True
            try:
                for lane in (self.rollouts, self.others, self.records):
                    while lane.queue:
                        self._write_some(lane)
            finally:
                self._writing = False
        finally:
            self.lock.release()

    def retry_now(self) -> None:
        self._retry_at = min(self._retry_at, 1.0)

    def inspect(self) -> None:
        """Notice files that were deleted under us, and count what went with them."""
        with self.lock:
            lost = sum(shards.inspect() for shards in self.series)
            self.written -= lost
            self.dropped["disk"] += lost
        if lost:
            warn_once(
                f"trace files in {self._folder} were deleted while in use. Writing goes on in new ones."
            )

    def release(self) -> None:
        with self.lock:
            for shards in self.series:
                shards.release()

    def _write_some(self, lane: Lane) -> None:
        queue = lane.queue
        count = min(len(queue), _LINES_A_WRITE)
        data = b"".join([queue.popleft() for _ in range(count)])
        try:
            self._append(lane, data, count if lane.events else 0)
        finally:
            self.queued_bytes -= len(data)

    def _append(self, lane: Lane, data: bytes, events: int) -> None:
        began = monotonic()
        written = False
        try:
            if began >= self._retry_at:
                lane.shards.append(data, events)
                written, self._retry_at = True, 0.0
        except OSError as error:
            self._retry_at = monotonic() + _RETRY_AFTER_S
            warn_once(
                f"cannot write to {self._folder} ({error.strerror}). "
                "Events are dropped and counted until it can be written again.",
                key=f"disk:{self._folder}",
            )
        finally:
            if written:
                self.written += events
            else:
                self.dropped["disk"] += events
        if written and self.mode.observe(monotonic() - began, len(data)):
            self._on_mode_change()
