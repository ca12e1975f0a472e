"""Records a child's exit code or fatal signal, as its parent learns it. It reaps none itself."""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from otel_rl_exporters import cgroup
from otel_rl_exporters.format.evidence import Exit
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.identity import name_of
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.jsonl import faults
from otel_rl_trace.integrations import crashes
from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.tracing import runtime
from otel_rl_trace.tracing.pipeline import Pipeline

_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT

_guard = Guard("recording a child's exit")
_signalled: deque[int] = deque(maxlen=4096)
_recorded: deque[int] = deque(maxlen=256)
_unreaped: set[int] = set()
_oom_kills: int | None = None  # for a launcher, which has no thread of ours to count them


def install() -> None:
    global _oom_kills
    _oom_kills = cgroup.oom_kills()


def start(pipeline: Pipeline) -> None:
    if pipeline.writer is not None and pipeline.config.track_exits:
        pipeline.writer.on_check.append(_look_for_the_unreaped)


def _note(pid: int, status: int | None, name: str | None, *, is_python: bool) -> None:
    """`status` is as `subprocess` gives it. Other programs fail in the normal course of things."""
    if not status or (status > 0 and not is_python) or pid in _recorded or crashes.is_in_a_rollout():
        return
    pipeline = runtime.current()
    if pipeline is None or pipeline.writer is None:
        return
    ended = Exit(pid, name, asked=pid in _signalled)  # one that handles the signal exits with any code
    if ended.asked and not pipeline.writer.started:
        return
    _recorded.append(pid)
    if status > 0:
        ended.code = status
    else:
        ended.signal = -status
    if status < 0 and (fault := faults.fault_of(pipeline.writer.folder, os.uname().nodename, pid)):
        ended.frames = fault.frames
    if status == -signal.SIGKILL and _oom_kills is not None and not pipeline.writer.started:
        ended.oom_kills = (cgroup.oom_kills() or 0) - _oom_kills
        ended.limit_bytes = cgroup.memory_limit_bytes()
    crashes.record("exit", ended, is_routine=True)
    faults.discard(pipeline.writer.folder, pid)


def _look_for_the_unreaped() -> None:
    """A parent that hangs never asks. One that is about to is given a second."""
    global _unreaped
    before, _unreaped = _unreaped, set()
    with _guard, ignoring(OSError):
        first = os.waitid(os.P_ALL, 0, _PEEK)
        if first is None:
            return
        started = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
        names = {child.pid: child.name for child in list(started)}
        for pid in {first.si_pid, *names}:
            with ignoring(OSError):
                if (ended := os.waitid(os.P_PID, pid, _PEEK)) is None:
                    continue
                _unreaped.add(pid)
                if pid in before:
                    status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                    name = names.get(pid) or name_of(pid)
                    _note(pid, status, name, is_python=pid in names or name.startswith("python"))


def _reaped(original: Callable[..., None], child: Any, /, *args: Any, **kwargs: Any) -> None:
    original(child, *args, **kwargs)
    if child.returncode:
        with _guard:
            words = child.args if isinstance(child.args, list | tuple) else ["sh"]
            program = os.path.basename(os.fsdecode(words[0]))
            _note(child.pid, child.returncode, program, is_python=program.startswith("python"))


def _polled(original: Callable[..., int | None], child: Any, /, *args: Any, **kwargs: Any) -> int | None:
    was_running = child.returncode is None
    status = original(child, *args, **kwargs)
    if status and was_running:
        with _guard:
            started = list(sys.modules["multiprocessing.process"]._children)
            name = next((each.name for each in started if each._popen is child), None)
            _note(child.pid, status, name, is_python=True)
    return status


def _signal(original: Callable[..., None], child: Any, /, sig: int) -> None:
    if sig in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        _signalled.append(child.pid)
    original(child, sig)


def _python(module: str, wrappers: dict[str, Callable[..., Any]]) -> Integration:
    return Integration(
        "Python",
        ">=3.10",
        module=module,
        wrappers={Known(f"{module}:Popen.{method}"): wrapper for method, wrapper in wrappers.items()},
        without=f"the exit codes of children from {module} are not recorded",
        wanted=lambda config: config.track_exits,
    )


INTEGRATIONS = (
    _python("subprocess", {"_handle_exitstatus": _reaped, "send_signal": _signal}),
    _python("multiprocessing.popen_fork", {"poll": _polled, "_send_signal": _signal}),
    _python("multiprocessing.popen_forkserver", {"poll": _polled}),
)
