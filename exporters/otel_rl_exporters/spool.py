"""Gets encoded lines onto disk, at once or from a bounded queue, and counts those that do not get there.

It runs in the job's threads, where a signal handler can raise after any call. So lines stay in the queue
until they are written, and counters that must agree change with no call between them.
"""

import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from otel_rl_exporters.guard import warn_once
from otel_rl_exporters.interruptions import raise_interruption
from otel_rl_exporters.modes import STALLED_WRITE_S, ModeChooser
from otel_rl_exporters.parcel import Parcel
from otel_rl_exporters.process import Bell
from otel_rl_exporters.schema import OTHER_PREFIX, ROLLOUT_PREFIX, RolloutLine
from otel_rl_exporters.shards import Shards

BUFFER_BYTES = 64 * 2**20
_RETRY_AFTER_S = 0.25
_LINES_A_WRITE = 4096
_FOR_EVER = -1


class _Lane:
    """Lines on their way to one series of files. A writer's records of itself are not counted as events."""

    def __init__(self, shards: Shards, *, holds_events: bool) -> None:
        self.shards = shards
        self.holds_events = holds_events
        self.queue: list[bytes] = []


class Spool:
    """The queues of one writer, and its counts of events."""

    def __init__(
        self,
        folder: Path,
        make_shards: Callable[[str, Callable[[int, OSError], None]], Shards],
        mode: ModeChooser,
        buffer_bytes: int,
        on_mode_change: Callable[[], None],
    ) -> None:
        rollouts = make_shards(ROLLOUT_PREFIX, self._count_loss)
        others = make_shards(OTHER_PREFIX, self._count_loss)
        self.series = (rollouts, others)
        self.mode = mode
        self.events = self.written = self.queued_bytes = 0
        self.dropped = {"disk": 0, "buffer": 0, "closed": 0}
        self.bell = Bell()  # tells the background thread that lines are waiting
        # Reentrant, since a signal handler or a finalizer can end a span in the middle of a write.
        self.lock = threading.RLock()
        self._rollouts = _Lane(rollouts, holds_events=True)
        self._others = _Lane(others, holds_events=True)
        self._records = _Lane(others, holds_events=False)
        self._folder = folder
        self._buffer_bytes = buffer_bytes
        self._on_mode_change = on_mode_change
        self._busy = False
        self._retry_at = 0.0

    @property
    def refused(self) -> bool:
        """Whether the last write failed."""
        return self._retry_at > 0

    def put(self, parcel: Parcel) -> None:
        """Queue one event, or count it as dropped if there is no room."""
        if self.queued_bytes > self._buffer_bytes:
            self.write_if_direct()
            if not self.mode.direct:
                self.drop(parcel, "buffer")
                warn_once(
                    f"{self._folder} cannot keep up and the buffer is full. Events are dropped and counted."
                )
                return
        lane = self._rollouts if type(parcel.line) is RolloutLine else self._others
        self.queued_bytes = len(parcel.data) + self.queued_bytes
        self.events += 1
        parcel.taken += 1
        lane.queue.append(parcel.data)

    def drop(self, parcel: Parcel, cause: str) -> None:
        self.events += 1
        self.dropped[cause] += 1
        parcel.taken += 1

    def put_record(self, data: bytes) -> None:
        self.queued_bytes = len(data) + self.queued_bytes
        self._records.queue.append(data)

    def write_if_direct(self) -> None:
        """In direct mode, write what is queued before the caller goes on."""
        mode = self.mode
        if mode.direct and not self._exclusively(
            self._write_all, STALLED_WRITE_S if mode.adaptive else _FOR_EVER
        ):
            self._go_buffered()

    def drain(self) -> None:
        self._exclusively(self._write_all)

    def inspect(self) -> None:
        """Notice events that were lost after they were written."""
        for shards in self.series:
            self._exclusively(shards.inspect)

    def release(self) -> None:
        for shards in self.series:
            self._exclusively(shards.release)

    def is_stalled(self) -> bool:
        """Whether another thread is stuck in a write."""
        return not self._exclusively(lambda: None, STALLED_WRITE_S)

    def retry_now(self) -> None:
        self._retry_at = min(self._retry_at, 1.0)

    def _exclusively(self, work: Callable[[], None], timeout_s: float = _FOR_EVER) -> bool:
        """Do `work` on the files. False if another thread had them for all of `timeout_s`."""
        locked = True  # until `acquire` says otherwise, since its answer is lost if we are interrupted
        try:
            locked = self.lock.acquire(True, timeout_s)
            if locked and self._busy:
                self.bell.ring()  # we are inside this thread's own write, which must finish first
            elif locked:
                try:
                    self._busy = True
                    work()
                finally:
                    self._busy = False
            return locked
        finally:
            try:
                if locked:
                    self.lock.release()
            except RuntimeError as error:  # interrupted while it waited
                raise_interruption(error)

    def _go_buffered(self) -> None:
        if self.mode.go_buffered("another thread's write is stalled"):
            self._on_mode_change()

    def _write_all(self) -> None:
        for lane in (self._rollouts, self._others, self._records):
            while lane.queue:
                self._write_some(lane)

    def _write_some(self, lane: _Lane) -> None:
        shards = lane.shards
        lines = lane.queue[:_LINES_A_WRITE]
        data = b"".join(lines)
        count = len(lines)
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
            elif refused:
                self.dropped["disk"] += events
            if written or refused:
                self.queued_bytes -= size
                del lane.queue[:count]
        if written and self.mode.observe(monotonic() - began, size):
            self._on_mode_change()

    def _count_loss(self, events: int, error: OSError) -> None:
        self.written -= events
        self.dropped["disk"] += events
        if not isinstance(error, FileNotFoundError):
            self._refuse(error)
        elif events:
            warn_once(
                f"trace files in {self._folder} were deleted while in use. Writing goes on in new ones."
            )

    def _refuse(self, error: OSError) -> None:
        self._retry_at = monotonic() + _RETRY_AFTER_S
        warn_once(
            f"cannot write to {self._folder} ({error.strerror}). "
            "Events are dropped and counted until it can be written again.",
            key=f"disk:{self._folder}",
        )
