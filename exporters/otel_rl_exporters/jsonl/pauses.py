"""Time in which the whole process stood still: to collect garbage, or for want of a core."""

import gc
import operator
import time
from collections import deque
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any

from otel_rl_exporters import cgroup
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.waits.kernel import UNREADABLE

_SHORTEST_PAUSE_S = 0.02
_MAX_LISTED = 64
_NOTABLE_SHARE = 0.05
_MAX_THREADS = 256


@cache
def _collections() -> "deque[tuple[bool, float, tuple[int, int, int]]]":
    """The starts and stops of the latest collections, with their times and the collector's counts.

    The callback runs no Python code. A signal's handler would run inside that, and what it raised be lost.
    """
    edges: deque[tuple[bool, float, tuple[int, int, int]]] = deque(maxlen=2**14)

    def noting(is_start: bool) -> property:
        entries = zip(repeat(is_start), iter(time.monotonic, None), iter(gc.get_count, None), strict=False)
        return property(partial(next, map(edges.append, entries)))

    # It is called with "start" or "stop", and so reads the property of that name.
    phases = type("Phases", (), {"start": noting(True), "stop": noting(False)})()
    gc.callbacks.append(partial(getattr, phases))
    return edges


class PauseGauge:
    """`measure` is called about once a second, and `report` for each heartbeat."""

    def __init__(self) -> None:
        self._read_to = time.monotonic()
        self._collected: list[tuple[float, float, int]] = []
        self._threads: dict[int, tuple[float, ...]] = {}  # when each was last read, and what it had used
        self._throttled: int | None = None

    def measure(self) -> None:
        edges = _collections()
        if not edges or edges[-1][1] <= self._read_to:
            return
        ahead_s = time.time() - time.monotonic()
        stop = None
        newest = self._read_to
        # Several writers may share the queue, so nothing is taken out of it.
        for is_start, at, counts in reversed(edges.copy()):
            if not is_start and at <= self._read_to:
                break
            if not is_start:
                stop = at, counts
                newest = max(newest, at)
            elif stop is not None and stop[0] - at >= _SHORTEST_PAUSE_S:
                _, young, old = stop[1]
                generation = 0 if young else 1 if old else 2  # it clears the counts up to its own
                self._collected.append((round(at + ahead_s, 3), round(stop[0] - at, 3), generation))
        self._read_to = newest
        self._collected.sort(key=lambda pause: -pause[1])
        del self._collected[_MAX_LISTED:]

    def report(self, thread: int | None) -> dict[str, Any]:
        """The keys for the time since the last report. `thread` is the one that does the job's work."""
        self.measure()
        pauses: dict[str, Any] = {"gc": sorted(self._collected)} if self._collected else {}
        self._collected = []
        if thread is None:
            return {"pauses": pauses} if pauses else {}
        throttled_before, self._throttled = self._throttled, cgroup.throttled_periods()
        before = self._threads.get(thread)
        used = _used_by(thread)
        found: dict[str, Any] = {}
        if used is not None:
            if len(self._threads) >= _MAX_THREADS:
                self._threads.clear()
            self._threads[thread] = used
        if used is not None and before is not None:
            seconds, cpu_s, queued_s, io_bytes = map(operator.sub, used, before)
            found["work"] = {"seconds": round(seconds, 3), "cpu_s": round(cpu_s, 3), "io_bytes": io_bytes}
            if queued_s >= _NOTABLE_SHARE * seconds:
                is_throttled = throttled_before is not None and self._throttled > throttled_before
                pauses["throttled_s" if is_throttled else "starved_s"] = round(min(queued_s, seconds), 3)
        return found | ({"pauses": pauses} if pauses else {})


def _used_by(thread: int) -> tuple[float, ...] | None:
    """The time now, how long it has run and waited for a core, and the bytes that it has moved."""
    folder = Path(f"/proc/self/task/{thread}")
    with ignoring(*UNREADABLE):
        running_ns, queued_ns, *_ = (folder / "schedstat").read_text().split()
        moved = 0
        with ignoring(OSError):
            moved = sum(int(line.split()[1]) for line in (folder / "io").read_text().splitlines()[:2])
        return time.monotonic(), int(running_ns) / 1e9, int(queued_ns) / 1e9, moved
    return None
