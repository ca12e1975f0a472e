"""Brings every node's shards to one folder, and measures each node's clock."""

import itertools
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock

from msgspec import Struct

from otel_rl_exporters.format.schema import FORMAT_VERSION, Otel, OtherLine, encode_line
from otel_rl_exporters.format.shard_names import (
    OTHER_PREFIX,
    parse_archive_name,
    parse_shard_name,
    shard_name,
)
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.archive_notes import ARCHIVES_FILE, EVERY_COPY, is_note, parse_note
from otel_rl_trace.analysis.ingest.storage import archives_in, is_url
from otel_rl_trace.cluster import probes
from otel_rl_trace.cluster.nodes import Node, Unreachable, nodes
from otel_rl_trace.transfer.archive.removal import add_to_note
from otel_rl_trace.transfer.locks import locked

CHUNK_BYTES = 8 * 2**20
_COMPARED_BYTES = 1024
_CLOCK_READINGS = 7
_CLOCK_INTERVAL_S = 300.0
_CLOCK_FILE = shard_name(OTHER_PREFIX, "clocks", 0)


class Collected(Struct):
    """What one pass got from one node."""

    node: str  # its host name, its address and the start of Ray's id for it
    shards: int = 0  # how many trace files it has
    bytes: int = 0  # how much of them was new, and was fetched
    clock_offset_s: float | None = None  # how far its clock is ahead of this host's
    problem: str | None = None  # why it could not be reached or read


class Collector:
    """Copies the folder `source` of every node to `output`, in which there is a file named `marker`."""

    def __init__(self, source: str, output: Path, marker: str) -> None:
        self._source = source
        self._output = output
        self._marker = marker
        self._clocks: dict[str, tuple[float, float]] = {}  # when each was measured, and its offset
        self._claimed: set[str] = set()
        self._noted: dict[str, set[str]] = {}  # what `output` has in each archive
        self._copies: set[str] = set()  # the compacted shards that `output` has, here or in those
        self._compacted: set[tuple[str, int]] = set()  # the name and size of each one's shard
        self._lock = Lock()

    def collect(self) -> list[Collected]:
        """One pass. What is here is a prefix of what is there, so only the rest is fetched."""
        self._claimed.clear()
        try:
            self._noted = archives_in(self._output / ARCHIVES_FILE)
            self._copies = set(os.listdir(self._output)).union(*self._noted.values())
        except OSError as error:
            raise _cannot_write(self._output, error) from None
        parsed = filter(None, map(parse_archive_name, self._copies))
        self._compacted = {(copy.shard, copy.size) for copy in parsed}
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
            # Listed again, since `compact` may have moved a shard meanwhile.
            for folder, name, size in self._compacted_on(node):
                result.shards += 1
                if name not in self._copies and self._claim(name):
                    result.bytes += self._fetch_copy(node, folder, name, size)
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
        had = 0
        with suppress(FileNotFoundError):
            had = path.stat().st_size
        if not had and (name, size) in self._compacted:
            return 0
        if had not in (0, size) and not self._is_same_file(node, name, min(had, size)):
            _set_aside(path)
            had = 0
        offset = had
        while offset < size and (data := node.call(probes.chunk, self._source, name, offset, CHUNK_BYTES)):
            try:
                _write_at(path, offset, data)
            except FileNotFoundError:
                if not offset:
                    raise
                return self._fetch(node, name, size)  # `compact` has taken what there was
            offset += len(data)
        return offset - had

    def _is_same_file(self, node: Node, name: str, end: int) -> bool:
        """Whether the bytes before `end` are alike here and there. After an edit they are not."""
        start = max(end - _COMPARED_BYTES, 0)
        theirs = node.call(probes.part, self._source, name, start, end - start)
        ours = probes.part(str(self._output), name, start, end - start)
        return not theirs or not ours or bool(theirs == ours)

    def _compacted_on(self, node: Node) -> Iterator[tuple[str, str, int]]:
        """The folder, name and size of each copy on the node. Those in a bucket are only noted."""
        sizes = node.call(probes.sizes, self._source)
        yield from ((self._source, name, size) for name, size in sizes.items() if parse_archive_name(name))
        for note in filter(is_note, sizes):
            content = node.call(probes.part, self._source, note, 0, sizes[note])
            for place, names in parse_note(note, content).items():
                if is_url(place):
                    self._note(place.rstrip("/"), names)
                    continue
                folder = os.path.join(self._source, place)
                for name, size in node.call(probes.sizes, folder).items():
                    if name in names or (EVERY_COPY in names and parse_archive_name(name)):
                        yield folder, name, size

    def _note(self, url: str, names: set[str]) -> None:
        with self._lock:
            noted = self._noted.setdefault(url, set())
            if new := sorted(names - noted):
                add_to_note(self._output, [f"{url}/{name}" for name in new])
                noted.update(new)

    def _fetch_copy(self, node: Node, folder: str, name: str, size: int) -> int:
        """It appears whole or not at all."""
        partial = self._output / f".{name}.part"
        with partial.open("wb") as file:
            for offset in range(0, size, CHUNK_BYTES):
                file.write(node.call(probes.part, folder, name, offset, CHUNK_BYTES))
        if partial.stat().st_size != size:
            partial.unlink()
            return 0
        partial.replace(self._output / name)
        return size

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


def _set_aside(path: Path) -> None:
    """Under a name that readers still take. They count a line that is in both files once."""
    stem, suffix, packing = path.name.rpartition(".jsonl")
    names = (path.with_name(f"{stem} ({number}){suffix}{packing}") for number in itertools.count(1))
    path.rename(next(name for name in names if not name.exists()))


def _write_at(path: Path, offset: int, data: bytes) -> None:
    """Not an append, so that two collectors with no lock between them write the same bytes twice."""
    if not offset:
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
