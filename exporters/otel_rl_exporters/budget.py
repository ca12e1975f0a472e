"""Keeps one run's files within a size, by removing its oldest shards."""

import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec

from otel_rl_exporters.attributes import RUN_ID
from otel_rl_exporters.schema import BAD_JSON, OTHER_PREFIX, ROLLOUT_PREFIX, OtherLine
from otel_rl_exporters.shards import SHARD_BYTES

_NAME = re.compile(rf"({ROLLOUT_PREFIX}|{OTHER_PREFIX})([0-9a-f]{{16}})_(\d{{6,}})\.jsonl")
_SMALLEST_SHARD_BYTES = 64 * 2**10
_GONE_AFTER_S = 3600.0  # of silence, a writer's last shards may go too
_S_FOR_EACH_WRITER = 0.05  # so that a job's writers together list the folder about 20 times a second


class Budget:
    """Every writer of the run enforces it, since any of them may die."""

    def __init__(self, folder: Path, run_id: str, limit_bytes: int) -> None:
        self._folder, self._run_id, self._limit_bytes = folder, run_id, limit_bytes
        self._is_ours: dict[str, bool] = {}
        self._next_s = 0.0
        self.shard_bytes = self._shard_bytes(2)
        self.removed = {"shards": 0, "bytes": 0}

    def enforce(self) -> None:
        if time.monotonic() < self._next_s:
            return
        series: dict[tuple[str, str], list[tuple[int, float, int, str]]] = defaultdict(list)
        with suppress(OSError):
            for entry in list(os.scandir(self._folder)):
                with suppress(OSError):  # another writer has just removed it
                    if match := _NAME.fullmatch(entry.name):
                        status = entry.stat()
                        series[match[1], match[2]].append(
                            (int(match[3]), status.st_mtime, status.st_size, entry.path)
                        )
        ours = {key: sorted(shards) for key, shards in series.items() if self._belongs(key[1], series)}
        self._next_s = time.monotonic() + len(ours) * _S_FOR_EACH_WRITER
        self.shard_bytes = self._shard_bytes(len(ours))
        excess = sum(shard[2] for shards in ours.values() for shard in shards) - self._limit_bytes
        removable = []
        for (_, writer), shards in ours.items():
            heard_s = max(shard[1] for shard in ours.get((OTHER_PREFIX, writer), shards))
            removable += shards if time.time() - heard_s > _GONE_AFTER_S else shards[:-1]
        for _, _, size, path in sorted(removable, key=lambda shard: (shard[1], shard[0])):
            if excess <= 0:
                break
            excess -= size
            with suppress(OSError):
                os.unlink(path)
                self.removed["shards"] += 1
                self.removed["bytes"] += size

    def _shard_bytes(self, series: int) -> int:
        # The shards in use cannot be removed, so together they get a quarter of the budget.
        return min(max(self._limit_bytes // (4 * max(series, 1)), _SMALLEST_SHARD_BYTES), SHARD_BYTES)

    def _belongs(self, writer: str, series: dict[tuple[str, str], list[tuple[int, float, int, str]]]) -> bool:
        """A writer names its run at the top of each `rl_trace` shard. In doubt, its files are not ours."""
        if writer not in self._is_ours:
            with suppress(*BAD_JSON, OSError, KeyError, TypeError):
                with open(max(series.get((OTHER_PREFIX, writer), ()))[3], "rb") as file:
                    data = msgspec.json.decode(file.readline(), type=OtherLine).otel.data or {}
                self._is_ours[writer] = data["attrs"][RUN_ID] == self._run_id
        return self._is_ours.get(writer, False)
