"""How the processes stand that a wait leads to, and what they wait for in turn."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

from otel_rl_exporters.format.evidence import Neighbour, Wait
from otel_rl_exporters.identity import name_of, status_of
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.waits.channels import Channels
from otel_rl_exporters.waits.kernel import UNREADABLE, call_of, process_cpu_ns

_MAX_PROCESSES = 32
_MAX_THREADS = 32
_WORKING_SHARE = 0.02  # of a core
_STATES = {"T": "stopped", "t": "stopped", "Z": "dead", "X": "dead", "D": "disk"}


class Neighbours:
    """It compares each look with the one before."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._cpu: dict[int, tuple[float, int]] = {}

    def behind(self, waits: Iterable[Wait]) -> list[Neighbour]:
        before, self._cpu = self._cpu, {}
        own = os.getpid()
        pids = list(dict.fromkeys(pid for wait in waits for pid in wait.pids if pid != own))
        ancestors = _ancestors() if pids else set()
        found: list[Neighbour] = []
        for pid in pids:
            if len(found) == _MAX_PROCESSES:
                break
            neighbour = Neighbour(pid, "", "dead", pid in ancestors)
            with ignoring(*UNREADABLE):
                self._describe(neighbour, before.get(pid))
            found.append(neighbour)
            further = {peer for wait in neighbour.waits for peer in wait.pids}
            pids += sorted(further - {own, *pids})
        return found

    def _describe(self, neighbour: Neighbour, before: tuple[float, int] | None) -> None:
        pid = neighbour.pid
        letter = status_of(Path(f"/proc/{pid}")).state
        neighbour.name = name_of(pid)
        now_s, cpu_ns = self._cpu[pid] = time.monotonic(), process_cpu_ns(pid) or 0
        is_working = letter == "R"
        if before is not None:
            is_working = (cpu_ns - before[1]) / 1e9 > _WORKING_SHARE * (now_s - before[0])
        neighbour.state = _STATES.get(letter, "idle")
        if neighbour.state in ("idle", "disk") and is_working:
            neighbour.state = "working"
        if neighbour.state != "idle":
            return
        threads = os.listdir(f"/proc/{pid}/task")
        calls = [call_of(pid, int(thread)) for thread in threads[:_MAX_THREADS]]
        blocking = [call for call in calls if call is not None and not call.timed]
        neighbour.waits = [wait for call in blocking if (wait := self._channels.of_call(pid, call))]
        explained = len(neighbour.waits) + sum(call.name == "futex" for call in blocking)
        neighbour.inert = explained == len(threads) and before is not None and cpu_ns == before[1] > 0


def _ancestors() -> set[int]:
    found = set()
    pid = os.getppid()
    with ignoring(*UNREADABLE):
        while pid > 0 and pid not in found:
            found.add(pid)
            pid = status_of(Path(f"/proc/{pid}")).parent
    return found
