"""Which shards will get no more lines."""

import gzip
import os
import time
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

import msgspec

from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_exporters.format.shard_names import OTHER_PREFIX, parse_shard_name
from otel_rl_exporters.identity import Identity
from otel_rl_trace.analysis.ingest.shards import MAX_LINE_BYTES, READ_ERRORS, unzipped
from otel_rl_trace.analysis.ingest.storage import Storage, StoredShard
from otel_rl_trace.analysis.model import local

SILENT_FOR_S = 600.0  # after which a writer that we cannot look at is taken to be gone
_TAIL_BYTES = 2**18
_TAIL_LINES = 4


class _Otel(msgspec.Struct):
    kind: str = ""
    data: dict[str, Any] = {}


class _Line(msgspec.Struct):
    timestamp_s: float
    otel: _Otel | None = None


def finished_among(storage: Storage, shards: list[StoredShard]) -> set[StoredShard]:
    """Those that their writer has gone on from, and all of a writer that has closed or gone."""
    series: dict[tuple[str, str], dict[str, list[tuple[int, StoredShard]]]] = defaultdict(dict)
    for stored in shards:
        folder, name = os.path.split(stored.name)
        prefix, writer, number = parse_shard_name(name) or ("", name, None)
        series[folder, writer].setdefault(prefix, []).append((number or 0, stored))
    finished = set()
    machine = local.Machine()
    for of_writer in series.values():
        latest = {prefix: max(its, key=lambda each: each[0]) for prefix, its in of_writer.items()}
        _, telling = latest.get(OTHER_PREFIX) or next(iter(latest.values()))
        is_done = _has_ended(storage, telling, machine)
        for prefix, its in of_writer.items():
            finished |= {stored for number, stored in its if is_done or number < latest[prefix][0]}
    return finished


def _has_ended(storage: Storage, stored: StoredShard, machine: local.Machine) -> bool:
    """Whether the writer has, by its last shard."""
    first: list[_Line] = []
    last: list[_Line] = []
    with suppress(*READ_ERRORS), unzipped(storage.open(stored.name)) as file:
        first = _parsed([file.readline(MAX_LINE_BYTES)])
        if not isinstance(file, gzip.GzipFile) and stored.size - _TAIL_BYTES > file.tell():
            file.seek(stored.size - _TAIL_BYTES)
        last = _parsed(list(deque(file, _TAIL_LINES)))
    if any(line.otel and line.otel.kind == "close" for line in last):
        return True
    pid = None
    with suppress(IndexError, KeyError, *BAD_JSON):
        identity = msgspec.convert((first[0].otel or _Otel()).data["process"], Identity)
        pid = machine.find(identity, None, None)
    if pid is not None:
        return pid == local.GONE
    heard_s = max((line.timestamp_s for line in first + last), default=stored.changed_s)
    return time.time() - heard_s > SILENT_FOR_S


def _parsed(lines: list[bytes]) -> list[_Line]:
    parsed = []
    for line in lines:
        with suppress(*BAD_JSON, RecursionError):
            parsed.append(msgspec.json.decode(line, type=_Line, strict=False))
    return parsed
