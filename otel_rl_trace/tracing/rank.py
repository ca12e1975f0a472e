"""Which rank this process is."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.interruptions import ignoring
from otel_rl_trace.config import notices

# Together these tell one group's variables from another's.
_OF_A_GROUP = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")

_declared: dict[str, int] = {}


def declare(rank: int) -> None:
    """Give the rank in a group of Ray workers that sets no variable for it."""
    _declared[names.PROCESS_RANK] = rank


def attributes() -> dict[str, int]:
    """The resource attributes for it. Ask again: a framework may set its variables late."""
    found = {}
    for attribute, variable in _variables().items():
        text = os.getenv(variable, "").strip()
        if text.isdecimal() and len(text) < 10:
            found[attribute] = int(text)
    if names.PROCESS_RANK not in found and names.PROCESS_LOCAL_RANK in found:
        found[names.PROCESS_RANK] = found[names.PROCESS_LOCAL_RANK]
    return found | _declared


def _variables() -> dict[str, str]:
    of_torch = {names.PROCESS_RANK: "RANK", names.PROCESS_LOCAL_RANK: "LOCAL_RANK"}
    if notices.is_ray_worker():
        # It inherits the variables of whatever started its node, where they number the nodes.
        return {} if _of_a_group(os.environ) == _of_the_node() else of_torch
    if "RANK" not in os.environ and os.getenv("SLURM_STEP_NUM_TASKS", "1") != "1":
        return {names.PROCESS_RANK: "SLURM_PROCID", names.PROCESS_LOCAL_RANK: "SLURM_LOCALID"}
    return of_torch


def _of_a_group(variables: Mapping[str, str]) -> list[str | None]:
    return [variables.get(name) for name in _OF_A_GROUP]


@cache
def _of_the_node() -> list[str | None]:
    """A Ray worker's parent is its node's raylet."""
    variables = {}
    with ignoring(OSError):
        for entry in os.fsdecode(Path(f"/proc/{os.getppid()}/environ").read_bytes()).split("\0"):
            name, _, value = entry.partition("=")
            variables[name] = value
    return _of_a_group(variables)
