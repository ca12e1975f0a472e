"""Keeps one run's files within a size, by removing its oldest shards."""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from otel_rl_exporters.format.attributes import RUN_ID
from otel_rl_exporters.format.schema import BAD_JSON, OtherLine
from otel_rl_exporters.format.shard_names import OTHER_PREFIX, parse_shard_name, shard_name
from otel_rl_exporters.jsonl.shards import SHARD_BYTES

_WRITER_ID = re.compile("[0-9a-f]{16}")
_SMALLEST_SHARD_BYTES = 64 * 2**10
_GONE_AFTER_S = 3600.0  # of silence, a writer's last shards may go too
_S_FOR_EACH_WRITER = 0.05  # so that a job's writers together list the folder about 20 times a second


class _Shard(NamedTuple):
    number: int
    changed_at_s: float
    size: int
    path: str


_Series = dict[tuple[str, str], list[_Shard]]  # by prefix and writer, in order


class Budget:
    """Every writer of the run enforces it, since any of them may die."""

    def __init__(self, folder: Path, run_id: str, limit_bytes: int) -> None:
        self._folder = folder
        self._run_id = run_id
        self._limit_bytes = limit_bytes
        self._is_ours: dict[str, bool] = {}
        self._next_s = 0.0
        self.shard_bytes = self._shard_bytes(2)
        self.removed = {"shards": 0, "bytes": 0}

    def enforce(self) -> None:
        """Remove shards until the run fits, unless it was looked at only just now."""
        if time.monotonic() < self._next_s:
            return
        series = self._list()
        ours = {key: shards for key, shards in series.items() if self._belongs(key[1], series)}
        self._next_s = time.monotonic() + len(ours) * _S_FOR_EACH_WRITER
        self.shard_bytes = self._shard_bytes(len(ours))
        excess = sum(shard.size for shards in ours.values() for shard in shards) - self._limit_bytes
        for shard in _removable(ours):
            if excess <= 0:
                break
            excess -= shard.size
            with suppress(OSError):
                os.unlink(shard.path)
                self.removed["shards"] += 1
                self.removed["bytes"] += shard.size

    def _list(self) -> _Series:
        """Only files as a writer names them: a copy or an archive is the user's."""
        series: _Series = defaultdict(list)
        entries = []
        with suppress(OSError):
            entries = list(os.scandir(self._folder))
        for entry in entries:
            name = parse_shard_name(entry.name)
            if name is None or name.number is None or not _WRITER_ID.fullmatch(name.writer):
                continue
            if entry.name == shard_name(name.prefix, name.writer, name.number):
                with suppress(OSError):  # another writer has just removed it
                    status = entry.stat()
                    shard = _Shard(name.number, status.st_mtime, status.st_size, entry.path)
                    series[name.prefix, name.writer].append(shard)
        return {key: sorted(shards) for key, shards in series.items()}

    def _shard_bytes(self, series: int) -> int:
        # The shards in use cannot be removed, so together they get a quarter of the budget.
        share = self._limit_bytes // (4 * max(series, 1))
        return min(max(share, _SMALLEST_SHARD_BYTES), SHARD_BYTES)

    def _belongs(self, writer: str, series: _Series) -> bool:
        """A writer names its run at the top of each `rl_trace` shard. In doubt, its files are not ours."""
        if writer not in self._is_ours:
            with suppress(*BAD_JSON, OSError, KeyError, TypeError):
                with open(series[OTHER_PREFIX, writer][-1].path, "rb") as file:
                    data = msgspec.json.decode(file.readline(), type=OtherLine).otel.data or {}
                self._is_ours[writer] = data["attrs"][RUN_ID] == self._run_id
        return self._is_ours.get(writer, False)


def _removable(series: _Series) -> list[_Shard]:
    """Oldest first. The last shard of a writer that may be alive is not."""
    removable = []
    for (_, writer), shards in series.items():
        heard_s = max(shard.changed_at_s for shard in series.get((OTHER_PREFIX, writer), shards))
        if time.time() - heard_s > _GONE_AFTER_S:
            removable += shards
        else:
            removable += shards[:-1]
    return sorted(removable, key=lambda shard: (shard.changed_at_s, shard.number))
