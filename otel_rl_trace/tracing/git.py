"""The commit that a job was started from. One of its processes asks git, and tells those that it starts."""

import os
from pathlib import Path
from typing import Any

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.interruptions import ignoring
from otel_rl_trace.config import notices

_VARIABLE = "OTEL_RL_TRACE_JOB_GIT"
_DIRTY = "+"
_TIME_LIMIT_S = 2.0
# It takes no lock, starts no monitor, and does not search the tree for files that are not tracked.
_STATUS = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false", "status", "--porcelain=v2", "--branch")


def variables() -> dict[str, str]:
    """What tracing puts in the environment as it starts. A Ray worker's folder is not the job's."""
    if _VARIABLE in os.environ or notices.is_ray_worker():
        return {}
    with ignoring(OSError):
        if state := _state_of(Path.cwd()):
            return {_VARIABLE: state}
    return {}


def attributes() -> dict[str, Any]:
    state = os.getenv(_VARIABLE, "")
    return {names.GIT_COMMIT: state.rstrip(_DIRTY), names.GIT_DIRTY: state.endswith(_DIRTY)} if state else {}


def _state_of(folder: Path) -> str | None:
    if not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None
    import subprocess

    with ignoring(OSError, subprocess.SubprocessError):
        command = [*_STATUS, "--no-ahead-behind", "--untracked-files=no"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_LIMIT_S)
        lines = done.stdout.decode(errors="replace").splitlines()
        commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "")
        if commit.isalnum():
            return commit + _DIRTY * any(not line.startswith("#") for line in lines)
    return None
