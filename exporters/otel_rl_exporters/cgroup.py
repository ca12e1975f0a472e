"""What the kernel has counted for this process's control group, in version 1 or 2."""

from functools import cache
from pathlib import Path

from otel_rl_exporters.interruptions import ignoring

ROOT = Path("/sys/fs/cgroup")
_NO_LIMIT = 2**62


def oom_kills() -> int | None:
    """How many of its processes the kernel has killed for lack of memory, the group's or the machine's."""
    for folder in _folders("memory")[:1]:
        return _counts(folder, "memory.events", "memory.oom_control").get("oom_kill")
    return None


def memory_limit_bytes() -> int | None:
    limits = [_number(folder, "memory.max", "memory.limit_in_bytes") for folder in _folders("memory")]
    return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)


def throttled_periods() -> int:
    """How often it has used up its CPU quota."""
    folder = _with_a_quota()
    return 0 if folder is None else _counts(folder, "cpu.stat").get("nr_throttled", 0)


@cache
def _with_a_quota() -> Path | None:
    return next((each for each in _folders("cpu") if _number(each, "cpu.max", "cpu.cfs_quota_us")), None)


@cache
def _folders(controller: str) -> list[Path]:
    """Its own, then those around it. A container sees only the part of the path that is its own."""
    with ignoring(OSError, ValueError):
        rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        mounts = [(ROOT / controller, path) for _, names, path in rows if controller in names.split(",")]
        for mount, path in mounts or [(ROOT, path) for _, names, path in rows if not names]:
            own = mount / path.lstrip("/")
            return [each for each in (own, *own.parents) if each.is_relative_to(mount) and each.is_dir()]
    return []


def _counts(folder: Path, *files: str) -> dict[str, int]:
    for file in files:
        with ignoring(OSError, ValueError):
            pairs = (line.split() for line in (folder / file).read_text().splitlines())
            return {name: int(value) for name, value in pairs}
    return {}


def _number(folder: Path, *files: str) -> int | None:
    """None for `max` or -1."""
    for file in files:
        with ignoring(OSError, IndexError):
            word = (folder / file).read_text().split()[0]
            return int(word) if word.isdecimal() else None
    return None
