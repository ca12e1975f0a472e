"""What a dump of PyTorch's Flight Recorder says of each group, for a heartbeat or from a file."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

_KEPT = 4
_MAX_PEERS = 16


class Entry(Struct):
    process_group: tuple[str, str]  # its name and its description
    profiling_name: str  # such as `nccl:all_reduce`, or `nccl:send 0->1`
    collective_seq_id: int = 0
    seq_id: int = 0  # its name before torch 2.4
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    time_created_ns: int = 0
    time_discovered_completed_ns: int | None = None

    @property
    def seq(self) -> int:
        return self.collective_seq_id or self.seq_id

    @property
    def is_done(self) -> bool:
        """gloo's entries are retired, and never completed."""
        return self.retired or self.state == "completed"


class GroupConfig(Struct):
    desc: str = ""
    ranks: str | list[int] = "[]"


class Dump(Struct):
    version: str
    entries: list[Entry] = []
    pg_config: dict[str, GroupConfig] = {}


def by_group(entries: Iterable[Entry]) -> dict[tuple[str, str], dict[str, Any]]:
    """For each group and backend, the keys of docs/file-format.md that come from the recorder."""
    found: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        backend = entry.profiling_name.partition(":")[0]
        found.setdefault((entry.process_group[0], backend), []).append(entry)
    return {key: _describe(its) for key, its in found.items()}


def _describe(entries: list[Entry]) -> dict[str, Any]:
    collectives = [entry for entry in entries if not entry.is_p2p]
    # With NCCL many may be queued behind the one that is stuck.
    stuck = [entry for entry in collectives[:-_KEPT] if not entry.is_done][:1]
    described: dict[str, Any] = {
        "last": [_call(entry) for entry in [*stuck, *collectives[len(stuck) - _KEPT :]]]
    }
    peers: dict[str, int] = {}
    for entry in entries:
        peer = entry.profiling_name.replace("<-", "->").rpartition("->")[2]
        if entry.is_p2p and not entry.is_done and peer.isdecimal():
            peers[peer] = peers.get(peer, 0) + 1
    if peers:
        described["transfers"] = dict(list(peers.items())[:_MAX_PEERS])
    if entries[0].process_group[1] not in ("", "undefined", "default_pg"):
        described["purpose"] = entries[0].process_group[1]
    return described


def _call(entry: Entry) -> dict[str, Any]:
    ended_ns = entry.time_discovered_completed_ns or entry.time_created_ns
    return {
        "op": entry.profiling_name.partition(":")[2].strip("_"),
        "seq": entry.seq,
        "start_s": round(entry.time_created_ns / 1e9, 6),
        "end_s": round(ended_ns / 1e9, 6) if entry.is_done else None,
    }
