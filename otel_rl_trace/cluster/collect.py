"""Brings every node's shards to one folder, and measures each node's clock."""

import fcntl
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from otel_rl_exporters.format.shard_names import parse_shard_name as is_shard
from otel_rl_exporters.schema import FORMAT_VERSION, OTHER_PREFIX, Otel, OtherLine, encode_line
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.results import Data as Row
from otel_rl_trace.cluster import probes
from otel_rl_trace.cluster.nodes import Node, Unreachable, nodes

CHUNK_BYTES = 8 * 2**20
_CLOCK_READINGS = 7
_CLOCK_INTERVAL_S = 300.0
_CLOCK_FILE = f"{OTHER_PREFIX}clocks_000000.jsonl"


class Collector:
    def __init__(self, source: str, output: Path, marker: str) -> None:
        self._source, self._output, self._marker = source, output, marker
        self._clocks: dict[str, tuple[float, float]] = {}  # when each was measured, and its offset
        self._claimed: set[str] = set()
        self._lock = Lock()

    def collect(self) -> list[Row]:
        """One pass. What is here is a prefix of what is there, so only the rest is fetched."""
        self._claimed.clear()
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self._from_node, nodes()))

    def _from_node(self, node: Node) -> Row:
        result: Row = {"node": str(node), "shards": 0, "bytes": 0, "clock_offset_s": None, "problem": None}
        try:
            result["clock_offset_s"] = self._clock_offset_s(node)
            found = node.call(probes.sizes, self._source)
            shards = {name: size for name, size in found.items() if is_shard(name) and name != _CLOCK_FILE}
            result["shards"] = len(shards)
            # A node that sees our marker writes straight into this folder.
            for name, size in shards.items() if self._marker not in found else ():
                if self._claim(name):
                    result["bytes"] += self._fetch(node, name, size)
        except Unreachable as error:
            result["problem"] = str(error)
        except OSError as error:
            raise InputError(f"cannot write to {self._output}: {error.strerror}") from None
        return result

    def _claim(self, name: str) -> bool:
        """Nodes may share a disk, and then offer the same shard."""
        with self._lock:
            new = name not in self._claimed
            self._claimed.add(name)
        return new

    def _fetch(self, node: Node, name: str, size: int) -> int:
        with (self._output / name).open("ab") as file:
            had = file.tell()
            while file.tell() < size and (
                data := node.call(probes.chunk, self._source, name, file.tell(), CHUNK_BYTES)
            ):
                # Whole lines only: a writer takes back a line that it could not finish.
                if not file.write(data[: data.rfind(b"\n") + 1]):
                    break
                file.flush()
            return file.tell() - had

    def _clock_offset_s(self, node: Node) -> float:
        """How far the node is ahead of this host, from the quickest of a few round trips."""
        measured_s, offset_s = self._clocks.get(node.id, (0.0, 0.0))
        if time.time() - measured_s > _CLOCK_INTERVAL_S:
            readings = [(time.time(), node.call(probes.clock), time.time()) for _ in range(_CLOCK_READINGS)]
            before, theirs, after = min(readings, key=lambda reading: reading[2] - reading[0])
            offset_s = round(theirs - (before + after) / 2, 6)
            data = {
                "node_id": node.id,
                "host": node.host,
                "offset_s": offset_s,
                "error_s": round((after - before) / 2, 6),
            }
            with self._lock, (self._output / _CLOCK_FILE).open("ab") as file:
                file.write(
                    encode_line(OtherLine(timestamp_s=after, otel=Otel(FORMAT_VERSION, "clock", data=data)))
                )
            self._clocks[node.id] = after, offset_s
        return offset_s


@contextmanager
def collector(source: str, output: Path) -> Iterator[Collector]:
    marker = output / f".collecting-{os.urandom(6).hex()}"
    with (output / ".collect.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another `collect` is writing to {output}") from None
        marker.touch()
        try:
            yield Collector(source, output, marker.name)
        finally:
            marker.unlink(missing_ok=True)
