"""Warnings about hooks and variables, which hold for a whole job: each comes once, from one of its processes.

Whatever a job starts inherits its variables, such as a tool's child whose output the model will read. So a
process speaks only if it is the job's root, shares the root's standard error, is a Ray worker, or has begun
to trace. Until then it keeps its warnings. An empty file in the trace folder says that one has been given.
"""

import os
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

from otel_rl_exporters.guard import warn_once
from otel_rl_exporters.interruptions import ignoring

# otel_rl_trace_startup.py sets these in the first Python process of a job that variables turn on.
JOB = "OTEL_RL_TRACE_JOB"
ROOT = "OTEL_RL_TRACE_JOB_ROOT"
STDERR = "OTEL_RL_TRACE_JOB_STDERR"

_FOLDERS = ("OTEL_RL_TRACE_OUTPUT_DIR", "XTUNER_TRACE_OUTPUT_DIR")
_UNDER_RUN = "run"  # how the token of a job begins that `otel-rl-trace run` waits for
_FOR_THE_END = ".later"
_ATTACHED = ".attached"
_UNTRACED = "untraced"
_IDS = "ids"

_kept: dict[str, str | None] = {}  # by key. None is a warning that others must not give
_seen: set[str] = set()
_tracing_pid: int | None = None


def warn(message: str, *, key: str | None = None) -> None:
    """Log `message`, unless a process of this job has logged one with the same key (by default its text)."""
    _add(key or message, message)


def warn_at_the_end(message: str, *, key: str) -> None:
    """Give a warning that a process yet to come could still rule out. Under `run`, that gives it."""
    note = _own_note(key)
    if note is None or not _is_under_run():
        warn(message, key=key)
        return
    with ignoring(OSError):
        note.with_suffix(_FOR_THE_END).write_bytes(os.fsencode(message))
        return
    warn(message, key=key)


def rule_out(key: str) -> None:
    """Keep the job's other processes from giving a warning that this one knows to be wrong."""
    if _is_under_run() or not is_root():
        _add(key, None)


def note_attached(describe: Callable[[], str], *, key: str) -> None:
    """Under `run`, leave word for it of a framework or function that is now traced."""
    note = _own_note(key)
    if note is not None and _is_under_run() and key not in _seen:
        _seen.add(key)
        with ignoring(OSError):
            if not note.with_suffix(_ATTACHED).exists():
                note.with_suffix(_ATTACHED).write_bytes(os.fsencode(describe()))


def attached(folder: Path, token: str) -> set[str]:
    """What the job's processes have left word of."""
    notes = folder.glob(f".job-{token}-*{_ATTACHED}")
    return {os.fsdecode(note.read_bytes()) for note in notes} - {""}


def note_untraced(reason: str) -> None:
    """Under `run`, leave word for it of why nothing may be recorded."""
    note = _own_note(_UNTRACED)
    if note is not None and _is_under_run():
        with ignoring(OSError):
            note.write_bytes(os.fsencode(reason))


def untraced(folder: Path, token: str) -> str | None:
    with ignoring(OSError):
        return os.fsdecode(_note(folder, token, _UNTRACED).read_bytes())
    return None


def note_ids(run_id: str, launch_id: str) -> None:
    """Under `run`, leave word for it of the ids that the job has taken in place of those it was given."""
    note = _own_note(_IDS)
    if note is not None and _is_under_run():
        with ignoring(OSError):
            note.write_bytes(os.fsencode(f"{run_id}\n{launch_id}\n"))


def noted_ids(folder: Path, token: str) -> tuple[str, str] | None:
    """The run id and the launch id from `note_ids`, once they are there whole."""
    with ignoring(OSError, ValueError):
        run_id, launch_id, _ = os.fsdecode(_note(folder, token, _IDS).read_bytes()).split("\n")
        return run_id, launch_id
    return None


def is_root() -> bool:
    """Whether this is the first Python process of its job."""
    return os.getenv(ROOT, _this_process()) == _this_process()


def marks() -> dict[str, str]:
    """The variables that make this process the root of a job. None are needed inside a job."""
    if ROOT in os.environ:
        return {}
    return {JOB: os.getenv(JOB) or os.urandom(8).hex(), ROOT: _this_process(), STDERR: _stderr()}


def tracing_began() -> None:
    """This process is now one of the job's own, and knows the job's folder."""
    global _tracing_pid
    _tracing_pid = os.getpid()
    _say_what_is_kept()


def forget() -> None:
    """Return to the state just after import."""
    global _tracing_pid
    _tracing_pid = None
    _kept.clear()
    _seen.clear()


def token_for_run() -> str:
    """The token of a new job, whose last warnings the caller will fetch with `end_job`."""
    return _UNDER_RUN + os.urandom(8).hex()


def end_job(folder: Path, token: str) -> list[str]:
    """The warnings that were left for the end and still hold. The job's notes are removed."""
    notes = sorted(folder.glob(f".job-{token}-*"))
    messages = []
    for note in notes:
        if note.suffix == _FOR_THE_END and note.with_suffix("") not in notes:
            messages.append(os.fsdecode(note.read_bytes()))
        note.unlink()
    return messages


def _add(key: str, message: str | None) -> None:
    if key not in _seen:
        _seen.add(key)
        _kept[key] = message
    if _may_speak():
        _say_what_is_kept()


def _say_what_is_kept() -> None:
    for key, message in list(_kept.items()):
        note = _own_note(key)
        if note is None:
            _kept[key] = None  # it is claimed once there is a job, and a folder
        else:
            _kept.pop(key, None)
        if (note is None or _claim(note)) and message is not None:
            warn_once(message, key=key)


def _claim(note: Path) -> bool:
    """Whether this process is the first. Where that cannot be known, a warning twice is better than none."""
    with ignoring(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        try:
            note.touch(exist_ok=False)
        except FileExistsError:
            return False
    return True


def _own_note(key: str) -> Path | None:
    token = os.getenv(JOB, "")
    folder = next(filter(None, map(os.getenv, _FOLDERS)), "").strip().replace("{dollar}", "$")
    if not (token.isalnum() and folder) or "://" in folder:
        return None
    return _note(Path(os.path.expanduser(folder)), token, key)


def _note(folder: Path, token: str, key: str) -> Path:
    digest = zlib.crc32(key.encode(errors="replace"))
    return folder / f".job-{token}-{digest:08x}"


def is_ray_worker() -> bool:
    """It can tell before Ray has connected."""
    return any(argument.endswith("/workers/default_worker.py") for argument in sys.orig_argv)


def _may_speak() -> bool:
    return is_root() or is_ray_worker() or _tracing_pid == os.getpid() or os.getenv(STDERR) == _stderr()


def _is_under_run() -> bool:
    return os.getenv(JOB, "").startswith(_UNDER_RUN)


def _this_process() -> str:
    return f"{os.getpid()}@{os.uname().nodename}"


def _stderr() -> str:
    with ignoring(OSError):
        status = os.fstat(2)
        return f"{status.st_dev}:{status.st_ino}"
    return "closed"
