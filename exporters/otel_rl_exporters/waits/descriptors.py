"""Which processes have a pipe or a socket open."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator

from otel_rl_exporters.interruptions import ignoring

_TURN_S = 0.25  # the heartbeats wait meanwhile
_MAX_CPU_S = 0.25


class Scan:
    """One pass over every process's descriptors, the nearest pids first.

    On a busy machine it takes several turns, one in each look. On a very large one it gives up.
    """

    def __init__(self) -> None:
        self.is_whole = False
        self._cpu_s = 0.0
        self._owners: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._unread = _descriptors()
        self._asked: set[str] = set()
        self._is_in_first_look = True
        self._has_had_its_turn = False

    @property
    def goes_on(self) -> bool:
        return not self.is_whole and self._cpu_s < _MAX_CPU_S

    def covers(self, link: str) -> bool:
        """A pipe that is younger than the scan may be open in a process that it has passed."""
        return link in self._asked or self._is_in_first_look

    def owners(self, link: str) -> list[tuple[int, str]]:
        """Each process that has it open, as far as is known, with the descriptor's path."""
        self._asked.add(link)
        if self.goes_on and not self._has_had_its_turn:
            self._has_had_its_turn = True
            self._read_on()
        return self._owners.get(link, [])

    def end_look(self) -> bool:
        """True if the next look should go on with it."""
        was_used, self._has_had_its_turn = self._has_had_its_turn, False
        self._is_in_first_look = False
        return was_used and self.goes_on

    def _read_on(self) -> None:
        deadline, began_s = time.monotonic() + _TURN_S, time.thread_time()
        for pid, path, link in self._unread:
            if link.startswith(("pipe:", "socket:")):
                self._owners[link].append((pid, path))
            if time.monotonic() > deadline:
                break
        else:
            self.is_whole = True
        self._cpu_s += time.thread_time() - began_s


def _descriptors() -> Iterator[tuple[int, str, str]]:
    own = os.getpid()
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    for pid in sorted(pids, key=lambda pid: abs(pid - own)):
        with ignoring(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                path = f"/proc/{pid}/fd/{name}"
                with ignoring(OSError):
                    yield pid, path, os.readlink(path)
