"""The stack at a fatal signal, which `faulthandler` leaves in a small file beside the shards."""

import faulthandler
import os
import re
import signal
import socket
import weakref
from pathlib import Path
from typing import NamedTuple

from otel_rl_exporters.format.frames import Frame, frames_of
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.jsonl.descriptor import Descriptor
from otel_rl_exporters.jsonl.folders import make_folder

_PREFIX = ".fault-"
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Floating": signal.SIGFPE,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
}
_FRAME = re.compile(r'^  File "(.+)", line (\d{1,9}) in (.+)$', re.MULTILINE)
_LARGEST_BYTES = 2**17


class Fault(NamedTuple):
    signal: int
    frames: list[Frame]
    at_s: float


class _Outlet:
    """What `faulthandler` holds. It lets go once the job enables or disables it for itself."""

    def __init__(self, path: Path) -> None:
        self.number = Descriptor(path).number
        self.file = os.fstat(self.number)

    def fileno(self) -> int:
        return self.number

    def lead_to(self, path: Path | None) -> None:
        """It is never disabled, which would also remove any handler that was installed after it."""
        if os.path.samestat(os.fstat(self.number), self.file):
            opened = os.open(path or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            os.dup2(opened, self.number, inheritable=False)
            os.close(opened)
            self.file = os.fstat(self.number)


_outlet: "weakref.ref[_Outlet] | None" = None
_made: Path | None = None


def begin(folder: Path) -> None:
    """Unless the job, or a library in it, handles these signals itself."""
    global _outlet, _made
    outlet = _held_outlet()
    if outlet is None and (_outlet is not None or faulthandler.is_enabled() or _are_handled()):
        return
    with ignoring(OSError):
        make_folder(folder)
        _made = _path(folder, socket.gethostname(), os.getpid())
        if outlet is not None:
            outlet.lead_to(_made)
            return
        _made.unlink(missing_ok=True)
        outlet = _Outlet(_made)
        _outlet = weakref.ref(outlet)
        # Reading the other threads' frames while they run can crash in its turn.
        faulthandler.enable(outlet, all_threads=False)


def end(folder: Path) -> None:
    if _made is not None and _made.parent == folder:
        with ignoring(OSError):
            _made.unlink()
        _let_go()


def fault_of(folder: Path, host: str, pid: int) -> Fault | None:
    """What struck a process, if anything did."""
    with ignoring(OSError, ValueError), _path(folder, host, pid).open("rb") as file:
        text = file.read(_LARGEST_BYTES).decode(errors="replace")
        for words, number in _SIGNALS.items():
            if text.startswith(f"Fatal Python error: {words}"):
                places = ((path, int(line), function) for path, line, function in _FRAME.findall(text))
                return Fault(int(number), frames_of(places), os.fstat(file.fileno()).st_mtime)
    return None


def pids_in(folder: Path) -> list[int]:
    """The processes of this host that have such a file."""
    start = _path(folder, socket.gethostname(), 0).name[:-1]
    ends = [name.removeprefix(start) for name in os.listdir(folder) if name.startswith(start)]
    return [int(end) for end in ends if end.isdecimal()]


def is_kept_by(folder: Path, pid: int) -> bool:
    """So that process is traced, and has not closed its trace."""
    return os.path.exists(_path(folder, socket.gethostname(), pid))


def discard(folder: Path, pid: int) -> None:
    with ignoring(OSError):
        _path(folder, socket.gethostname(), pid).unlink()


def _path(folder: Path, host: str, pid: int) -> Path:
    return folder / f"{_PREFIX}{host.replace('/', '_')}-{pid}"


def _held_outlet() -> _Outlet | None:
    return None if _outlet is None else _outlet()


def _are_handled() -> bool:
    """A JVM takes SIGSEGV in its normal course, and `signal.getsignal` does not see a handler in C."""
    with ignoring(OSError, ValueError, IndexError):
        caught = int(Path("/proc/self/status").read_text().partition("SigCgt:")[2].split()[0], 16)
        return any(caught >> (number - 1) & 1 for number in _SIGNALS.values())
    return True


def _let_go() -> None:
    global _made
    _made = None
    if (outlet := _held_outlet()) is not None:
        with ignoring(OSError):
            outlet.lead_to(None)


os.register_at_fork(after_in_child=_let_go)
