"""Each `torch.distributed` group's count of collectives, and once those stand still, what is under way."""

import os
import sys
import time
from typing import Any

import msgspec

from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.waits.usual import Usual
from otel_rl_trace.integrations.collectives import flight_recorder

MODULE = "torch.distributed.distributed_c10d"
_MAX_GROUPS = 32
_MAX_RANKS_LISTED = 128
_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json", "_dump_xccl_trace_json")

_inherited: set[str] = set()  # a forked child, such as a data loader's, is in none of its parent's groups


class _Status(msgspec.Struct):
    pg_status: dict[str, Any] = {}


class _Reader:
    """A whole dump holds the GIL for tens of milliseconds, so one is taken only in a stall, and once."""

    def __init__(self) -> None:
        self._usual = Usual()
        self._status: object = None
        self._since = time.monotonic()
        self._details: dict[tuple[str, str], dict[str, Any]] | None = None

    def details(self) -> dict[tuple[str, str], dict[str, Any]]:
        bindings = sys.modules["torch._C._distributed_c10d"]
        dumps = [getattr(bindings, name) for name in _DUMPS if hasattr(bindings, name)]
        status = [msgspec.json.decode(dump(False, False), type=_Status) for dump in dumps]
        now = time.monotonic()
        if status != self._status:
            self._usual.note_end(None, now - self._since)
            self._status, self._since, self._details = status, now, None
        elif self._details is None and self._usual.is_overdue(None, now - self._since):
            self._details = {}
            for dump in dumps:
                read = msgspec.json.decode(dump(True, False), type=flight_recorder.Dump, strict=False)
                self._details |= flight_recorder.by_group(read.entries)
        return self._details or {}


_reader = _Reader()


def follow() -> None:
    """Called about once a second, so that a stall is known by the next heartbeat."""
    if _groups():
        _reader.details()


def entry() -> dict[str, Any]:
    groups = _groups()
    if not groups:
        return {}
    details = _reader.details()
    described: list[dict[str, Any]] = []
    for group, name in groups.items():
        with ignoring(KeyError, RuntimeError):  # it is being destroyed
            for backend, seq in _counts(group).items():
                more = details.get((name, backend), {"last": []})
                described.append(_describe(group, name) | {"backend": backend, "seq": seq} | more)
    # Of very many groups, those in which this rank waits come first, and then the busiest.
    described.sort(key=lambda each: (all(one["end_s"] for one in each["last"]), -(each["seq"] or 0)))
    return {"collectives": described[:_MAX_GROUPS]}


def _world() -> Any:
    return getattr(sys.modules.get(MODULE), "_world", None)


def _groups() -> dict[Any, str]:
    names = {} if _world() is None else dict(_world().pg_names)
    return {group: name for group, name in names.items() if name not in _inherited}


def _counts(group: Any) -> dict[str, int | None]:
    """By backend. The group's own count is that of one alone."""
    counts: dict[str, int | None] = {}
    for device in group._device_types:
        backend = group._get_backend(device)
        name = backend.name().lower()
        counts[name] = None
        with ignoring(RuntimeError):  # not every backend counts
            counts[name] = int(backend._get_sequence_number_for_group())
    return counts


def _describe(group: Any, name: str) -> dict[str, Any]:
    described = {"group": name, "size": group.size(), "rank": group.rank()}
    if group.size() <= _MAX_RANKS_LISTED:
        described["ranks"] = list(_world().pg_group_ranks.get(group, ()))
    # Every world numbers its groups from 0, and each meets at a store of its own.
    store = _world().pg_map[group][1]
    store = getattr(store, "_underlying_non_prefix_store", store)
    if hasattr(store, "port"):
        described |= {"world": str(store.port), "master": store.host}
    elif hasattr(store, "path"):
        described["world"] = store.path
    return described


def _forget_the_parents() -> None:
    _inherited.update(_groups().values())


os.register_at_fork(after_in_child=_forget_the_parents)
