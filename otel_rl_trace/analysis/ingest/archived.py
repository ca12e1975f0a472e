"""Compacted shards, and which copy counts where a shard is there in both forms."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from otel_rl_exporters.format.shard_names import ArchiveName, parse_archive_name
from otel_rl_trace.analysis.ingest.shards import (
    READ_ERRORS,
    LineRange,
    Piece,
    Shard,
    expected_bytes,
    fingerprint_of,
    unzipped,
)
from otel_rl_trace.analysis.ingest.storage import Storage, StoredShard
from otel_rl_trace.analysis.results.health import Problem

ARCHIVE_VERSION = 1
VERSION_KEY = "otel_rl_trace_archive"  # in each file's metadata
ROW_GROUP_LINES = 61_440
_PATTERN_MARKS = frozenset("*?[\\")  # DuckDB takes a path with one of these for a pattern


class ArchivedShard(Shard):
    """A Parquet file with one row for each line of a shard. Its positions are rows."""

    def __init__(self, storage: Storage, stored: StoredShard, parts: ArchiveName) -> None:
        super().__init__(storage, stored)
        self.parts = parts
        self.fingerprint = parts.fingerprint
        self.line_bytes = expected_bytes(stored) // max(parts.lines, 1)

    @property
    def identity(self) -> tuple[str, int]:
        return self.parts.shard, self.fingerprint

    @property
    def bytes_read(self) -> int:
        return self.offset * self.line_bytes

    def read_new(self) -> Iterator[Piece]:
        if self.size_seen == self.stored.size:
            return
        self.size_seen = self.stored.size
        self.torn = None
        rest = LineRange(self.offset, self.parts.lines, self.offset + 1)
        self.offset = self.lines = self.parts.lines
        yield from self.read_again([rest])

    def read_again(self, ranges: Iterable[LineRange]) -> Iterator[Piece]:
        for where in ranges:
            if where.start < where.end:
                yield Piece(self.name, where, where.end - where.start, b"", archive=self)

    def has_only_grown(self, size: int, changed_s: float, fingerprint: int) -> bool:
        return True  # its name says what it holds

    def line_starts(self, lines_after: dict[int, int]) -> dict[int, list[int]]:
        return {row: list(range(row, row + lines + 1)) for row, lines in lines_after.items()}

    def local_file(self, spare: Path) -> Path:
        """A path from which DuckDB can read it, which may be `spare`. Raises `OSError`."""
        path = self.stored.local_path
        if path is not None and _PATTERN_MARKS.isdisjoint(str(path)) and str(path) == self.name:
            return path
        self.fetch(os.path.basename(self.stored.name), spare)
        return spare

    def fetch(self, name: str, copy: Path) -> None:
        """Copy a file that lies beside this one. Raises `OSError`."""
        beside = os.path.join(os.path.dirname(self.stored.name), name)
        with self._storage.open(beside) as file, copy.open("wb") as target:
            shutil.copyfileobj(file, target, 2**23)

    def was_not_read(self, piece: Piece, error: OSError | str) -> None:
        """Take back a piece that was handed out."""
        if piece.where.end == self.offset:
            self.offset = self.lines = piece.where.start
        if isinstance(error, OSError):
            self.cannot_read(error, piece.where.first_line)
        else:
            self.torn = Problem(self.name, None, error)


def shard_for(storage: Storage, stored: StoredShard) -> Shard:
    parts = parse_archive_name(os.path.basename(stored.name))
    return Shard(storage, stored) if parts is None else ArchivedShard(storage, stored, parts)


class Listing:
    """Lists a storage's shards, each in one form only: the longest, or else the compacted."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._fingerprints: dict[StoredShard, int | None] = {}

    def shards(self) -> list[StoredShard]:
        listed = list(dict.fromkeys(self._storage.shards()))
        archived = {stored: parse_archive_name(os.path.basename(stored.name)) for stored in listed}
        copies: dict[tuple[str, int | None], list[tuple[int, bool, str]]] = {}
        for stored, parts in archived.items():
            if parts is not None:
                copies.setdefault((parts.shard, parts.fingerprint), []).append(
                    (parts.size, True, stored.name)
                )
        names = {name for name, _ in copies}
        originals = [stored for stored in listed if os.path.basename(stored.name) in names]
        self._fingerprints = {stored: self._fingerprint(stored) for stored in originals}
        for stored, fingerprint in self._fingerprints.items():
            its_copies = copies.get((os.path.basename(stored.name), fingerprint), [])
            its_copies.append((stored.size, False, stored.name))
        outdone = {name for each in copies.values() for *_, name in sorted(each)[:-1]}
        return [stored for stored in listed if stored.name not in outdone]

    def _fingerprint(self, stored: StoredShard) -> int | None:
        if stored in self._fingerprints:
            return self._fingerprints[stored]
        with suppress(*READ_ERRORS), unzipped(self._storage.open(stored.name)) as file:
            return fingerprint_of(file)
        return None
