"""Brings every node's shards to one folder, and measures each node's clock."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock

from msgspec import Struct

from otel_rl_exporters.format.schema import FORMAT_VERSION, Otel, OtherLine, encode_line
from otel_rl_exporters.format.shard_names import OTHER_PREFIX, parse_shard_name, shard_name
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.cluster import probes
from otel_rl_trace.cluster.nodes import Node, Unreachable, nodes
from otel_rl_trace.transfer.locks import locked

CHUNK_BYTES = 8 * 2**20
_CLOCK_READINGS = 7
_CLOCK_INTERVAL_S = 300.0
_CLOCK_FILE = shard_name(OTHER_PREFIX, "clocks", 0)


class Collected(Struct):
    """What one pass got from one node."""

    node: str
    shards: int = 0
    bytes: int = 0
    clock_offset_s: float | None = None
    problem: str | None = None


class Collector:
    """Copies the folder `source` of every node to `output`, in which there is a file named `marker`."""

    def __init__(self, source: str, output: Path, marker: str) -> None:
        self._source = source
        self._output = output
        self._marker = marker
        self._clocks: dict[str, tuple[float, float]] = {}  # when each was measured, and its offset
        self._claimed: set[str] = set()
        self._lock = Lock()

    def collect(self) -> list[Collected]:
        """One pass. What is here is a prefix of what is there, so only the rest is fetched."""
        self._claimed.clear()
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self._from_node, nodes()))

    def _from_node(self, node: Node) -> Collected:
        result = Collected(str(node))
        try:
            result.clock_offset_s = self._clock_offset_s(node)
            sizes = node.call(probes.sizes, self._source)
            shards = [name for name in sizes if parse_shard_name(name) and name != _CLOCK_FILE]
            result.shards = len(shards)
            if self._marker in sizes:  # the node writes straight into this folder
                return result
            for name in filter(self._claim, shards):
                result.bytes += self._fetch(node, name, sizes[name])
        except Unreachable as error:
            result.problem = str(error)
        except OSError as error:
            raise _cannot_write(self._output, error) from None
        return result

    def _claim(self, name: str) -> bool:
        """Nodes may share a disk, and then offer the same shard."""
        with self._lock:
            new = name not in self._claimed
            self._claimed.add(name)
        return new

    def _fetch(self, node: Node, name: str, size: int) -> int:
        path = self._output / name
        had = path.stat().st_size if path.exists() else 0
        offset = had
        while offset < size and (data := node.call(probes.chunk, self._source, name, offset, CHUNK_BYTES)):
            _write_at(path, offset, data)
            offset += len(data)
        return offset - had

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
            line = OtherLine(timestamp_s=after, otel=Otel(FORMAT_VERSION, "clock", data=data))
            with self._lock, (self._output / _CLOCK_FILE).open("ab") as file:
                file.write(encode_line(line))
            self._clocks[node.id] = after, offset_s
        return offset_s


@contextmanager
def collector(source: str, output: Path) -> Iterator[Collector]:
    """A collector that has `output` to itself."""
    marker = output / f".collecting-{os.urandom(6).hex()}"
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(output / ".collect.lock", "collect"))
            marker.touch()
        except OSError as error:
            raise _cannot_write(output, error) from None
        stack.callback(marker.unlink, missing_ok=True)
        yield Collector(source, output, marker.name)


def _write_at(path: Path, offset: int, data: bytes) -> None:
    """Not an append, so that two collectors with no lock between them write the same bytes twice."""
    path.touch()
    try:
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)
    except OSError:
        # After an error at close the size may count bytes that were not kept, and the next run trusts it.
        os.truncate(path, offset)
        raise


def _cannot_write(output: Path, error: OSError) -> InputError:
    return InputError(f"cannot write to {output}: {error.strerror}")
