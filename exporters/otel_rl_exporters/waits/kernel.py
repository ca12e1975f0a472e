"""The system call in which a thread sleeps, from Linux's /proc."""

import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

from otel_rl_exporters.interruptions import ignoring

UNREADABLE = (OSError, ValueError, IndexError, OverflowError, struct.error)

_NUMBERS = {
    "x86_64": {
        "read": (0, 17, 19, 45, 47),
        "write": (1, 18, 20, 42, 44, 46, 74, 75),  # with `connect` and `fsync`
        "poll": (7,),
        "ppoll": (271,),
        "wait4": (61,),
        "futex": (202,),
        "sleep": (35, 230),
        "flock": (72, 73),
    },
    "aarch64": {
        "read": (63, 65, 67, 207, 212),
        "write": (64, 66, 68, 82, 83, 203, 206, 211),
        "ppoll": (73,),
        "wait4": (260,),
        "futex": (98,),
        "sleep": (101, 115),
        "flock": (25, 32),
    },
}
_NAMES = {number: name for name, its in _NUMBERS.get(os.uname().machine, {}).items() for number in its}
_POLLED = struct.Struct("ihh")
_MAX_POLLED = 8
_POLL_OUT = 4
_PRIVATE_FUTEX = 128


class Call(NamedTuple):
    """`name` is io, child, futex, shared futex, sleep or flock."""

    name: str
    timed: bool = False
    descriptors: tuple[tuple[int, bool], ...] = ()  # each with whether it is written to
    child: int = 0  # any, unless it is above 0


def call_of(pid: int, thread: int) -> Call | None:
    """None if it runs, if the call is another, or if we may not look."""
    with ignoring(*UNREADABLE):
        number, *rest = Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()
        name = _NAMES.get(int(number))
        first, second, third, fourth = (int(word, 16) for word in rest[:4])
        if name in ("read", "write"):
            return Call("io", descriptors=((first, name == "write"),))
        if name in ("poll", "ppoll") and 0 < second <= _MAX_POLLED:
            timed = _signed(third) >= 0 if name == "poll" else third != 0
            return Call("io", timed, _polled(pid, first, second))
        if name == "wait4":
            return Call("child", child=_signed(first))
        if name == "futex":
            return Call("futex" if second & _PRIVATE_FUTEX else "shared futex", timed=fourth != 0)
        if name == "flock":
            return Call(name, descriptors=((first, True),))
        if name == "sleep":
            return Call(name, timed=True)
    return None


def thread_cpu_ns(thread: int) -> int | None:
    """Of a thread of this process. Unlike a clock from `pthread_getcpuclockid`, it is safe once that ends."""
    return _cpu_ns(~thread << 3 | 6)


def process_cpu_ns(pid: int) -> int | None:
    return _cpu_ns(~pid << 3 | 2)


def _cpu_ns(clock: int) -> int | None:
    with ignoring(OSError, OverflowError):
        return time.clock_gettime_ns(clock)
    return None


def _polled(pid: int, address: int, count: int) -> tuple[tuple[int, bool], ...]:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        data = os.pread(memory.fileno(), count * _POLLED.size, address)
    return tuple((number, bool(events & _POLL_OUT)) for number, events, _ in _POLLED.iter_unpack(data))


def _signed(argument: int) -> int:
    """A C `int` from its register."""
    return (argument + 2**31) % 2**32 - 2**31
