"""What tells a process from any other that has, or will have, its pid. It comes from Linux's /proc."""

import itertools
import os
from pathlib import Path

from msgspec import Struct

from otel_rl_exporters.interruptions import ignoring


class Identity(Struct, frozen=True):
    boot: str  # the same for all containers of a machine, until it restarts
    namespace: str  # in which `pid` and `parent` count
    pid: int
    parent: int
    started: int  # clock ticks after the boot


class Status(Struct):
    """Of a process or a thread."""

    state: str  # a letter, as in `ps`
    cpu_ticks: int
    started: int
    parent: int


def own_identity() -> Identity | None:
    """None where the system does not say."""
    with ignoring(OSError, ValueError, IndexError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        here = Path("/proc/self")
        return Identity(boot, namespace_of(here), os.getpid(), os.getppid(), status_of(here).started)
    return None


def namespace_of(process: Path) -> str:
    """The pid namespace of a process, given by its folder in /proc."""
    return os.readlink(process / "ns" / "pid")


def status_of(process: Path) -> Status:
    """Raises `OSError` if the process or thread is gone."""
    # Its name comes first, in brackets, and may hold anything.
    fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
    return Status(fields[0].decode(), int(fields[11]) + int(fields[12]), int(fields[19]), int(fields[1]))


def name_of(pid: int) -> str:
    """A process's title, or for Python its script or module. Its other arguments may hold secrets."""
    title = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    if title.startswith(("python", "pt_main_thread")):
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
        for before, word in itertools.pairwise(words[:4]):
            if word == "-c":
                break
            if before == "-m" or word.endswith(".py"):
                return os.path.basename(word)[:64]
    return title
