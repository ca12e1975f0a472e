"""Hands out a shard's bytes in pieces that hold whole lines, and remembers how far it has got."""

import codecs
import gzip
import io
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import IO, TYPE_CHECKING, Any, NamedTuple, cast

import msgspec

from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_exporters.format.shard_names import parse_archive_name, parse_shard_name
from otel_rl_exporters.jsonl.shards import SHARD_BYTES
from otel_rl_trace.analysis.ingest.storage import Storage, StoredShard
from otel_rl_trace.analysis.results.health import Problem

if TYPE_CHECKING:
    from otel_rl_trace.analysis.ingest.archived import ArchivedShard

MAX_LINE_BYTES = 8 * 2**20
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
READ_ERRORS = (OSError, EOFError, zlib.error)
_STILL_WRITING_S = 2.0
_BLOCK_BYTES = 2**19
_FINGERPRINT_BYTES = 1024
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_RATIO = 10


@contextmanager
def unzipped(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Read a file that may be gzipped, whatever its name, and close it afterwards."""
    with io.BufferedReader(cast(Any, file)) as buffered:
        if buffered.peek(2).startswith(_GZIP_MAGIC):
            yield cast(IO[bytes], gzip.GzipFile(fileobj=buffered))
        else:
            yield buffered


def expected_bytes(stored: StoredShard) -> int:
    """About how long a shard's lines are together, without reading it."""
    name = stored.name
    size = stored.size
    if archived := parse_archive_name(os.path.basename(name)):
        name = archived.shard
        size = archived.size
    return size * _GZIP_RATIO if name.endswith(".gz") else size


class LineRange(NamedTuple):
    """Whole lines of a shard, from one position up to another: a byte, or in a compacted shard a row."""

    start: int
    end: int
    first_line: int


@dataclass
class Piece:
    """Whole lines, and where they came from."""

    file: str
    where: LineRange
    lines: int
    data: bytes
    whole_shard: "Shard | None" = None  # if all of it is being read, and DuckDB may read it without a copy
    archive: "ArchivedShard | None" = None  # which has the lines, in place of `data`

    @property
    def size(self) -> int:
        """About how long its lines are as text."""
        return len(self.data) if self.archive is None else self.lines * self.archive.line_bytes


def writer_of(file: str) -> str:
    """Who wrote a shard, by its name. For lines that do not say."""
    name = os.path.basename(file)
    if archived := parse_archive_name(name):
        name = archived.shard
    parts = parse_shard_name(name)
    return parts.writer if parts else name


class Shard:
    """One file, and how far it has been read."""

    def __init__(self, storage: Storage, stored: StoredShard) -> None:
        self._storage = storage
        self.stored = stored  # as it was last listed
        self._listed_at_s = time.time()
        self.name = stored.name.encode(errors="backslashreplace").decode()
        self.offset = 0
        self.lines = 0
        self.fingerprint = 0
        self.size_seen = -1
        self.changed_s_seen = 0.0
        self.problems: list[Problem] = []
        self.torn: Problem | None = None  # a last line that its writer may yet finish
        self.has_vanished = False  # since it was listed
        self.was_replaced = False  # by another file of its name, since some of it was read

    def listed_again(self, stored: StoredShard) -> None:
        self.stored = stored
        self._listed_at_s = time.time()
        self.has_vanished = False

    @property
    def identity(self) -> tuple[str, int]:
        """The same for a shard and its compacted copy, once some of it has been read."""
        return os.path.basename(self.stored.name), self.fingerprint

    @property
    def bytes_read(self) -> int:
        return self.offset

    @property
    def is_quiet(self) -> bool:
        """Whether its writer had left it alone for a while when it was listed."""
        return self._listed_at_s - self.stored.changed_s > _STILL_WRITING_S

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return unzipped(self._storage.open(self.stored.name))

    def read_new(self) -> Iterator[Piece]:
        """The lines that have been added since the last call."""
        if (self.stored.size, self.stored.changed_s) == (self.size_seen, self.changed_s_seen):
            return
        self.size_seen = self.stored.size
        self.changed_s_seen = self.stored.changed_s
        self.torn = None
        try:
            with self.open() as file:
                is_zipped = isinstance(file, gzip.GzipFile)
                is_shorter = self.stored.size < self.offset and not is_zipped
                if self.offset and (is_shorter or fingerprint_of(file) != self.fingerprint):
                    self.was_replaced = True
                    return
                in_place = self.offset == 0 and self._is_settled() and not is_zipped
                for piece in self._pieces(file):
                    piece.whole_shard = self if in_place else None
                    yield piece
        except FileNotFoundError:
            self.has_vanished = True
        except READ_ERRORS as error:
            self.cannot_read(error, self.lines + 1)

    def cannot_read(self, error: Exception, line: int) -> None:
        reason = getattr(error, "strerror", None)
        if reason is not None:
            self.size_seen = -1  # an outage may pass, so the next call tries again
        reason = reason or f"damaged gzip data: {error}"
        self.torn = Problem(self.name, line, f"cannot be read from here on ({reason})")

    def line_starts(self, lines_after: dict[int, int]) -> dict[int, list[int]]:
        """For each of some lines' positions, that and the positions of so many lines after it."""
        starts = {}
        with self.open() as file:
            for position, lines in sorted(lines_after.items()):
                file.seek(position)
                lengths = (len(file.readline()) for _ in range(lines))
                starts[position] = list(accumulate(lengths, initial=position))
        return starts

    def read_again(self, ranges: Iterable[LineRange]) -> Iterator[Piece]:
        """Lines that are known to be there."""
        with suppress(*READ_ERRORS), self.open() as file:
            for start, end, line in ranges:
                file.seek(start)
                while start < end and (data := file.read(min(end - start, _BLOCK_BYTES))):
                    if not data.endswith(b"\n"):
                        data += file.readline(MAX_LINE_BYTES)
                    piece = self._piece(start, line, data)
                    start += len(data)
                    line += piece.lines
                    yield piece

    def has_only_grown(self, size: int, changed_s: float, fingerprint: int) -> bool:
        """Whether this is still the file that was once seen so, and not another with its name."""
        if (self.stored.size, self.stored.changed_s) == (size, changed_s):
            return True
        try:
            with self.open() as file:
                return self.stored.size > size and fingerprint_of(file) == fingerprint
        except READ_ERRORS:
            return False

    def _is_settled(self) -> bool:
        is_large = _BLOCK_BYTES <= self.size_seen <= 2 * SHARD_BYTES
        is_pattern = re.search(r"[*?[\\]", self.name)
        return self.stored.local_path is not None and is_large and self.is_quiet and not is_pattern

    def _pieces(self, file: IO[bytes]) -> Iterator[Piece]:
        file.seek(self.offset)
        # `read1` gives what a damaged gzip file has before the damage, where `read` would only raise.
        read = file.read1 if isinstance(file, gzip.GzipFile) else file.read
        while data := read(_BLOCK_BYTES):
            if self.offset == 0 and data.startswith(UTF16_MARKS):
                self.torn = Problem(self.name, None, "it is UTF-16, and trace files are UTF-8")
                return
            whole = data.rfind(b"\n") + 1
            last = data[whole:]
            if whole:
                yield self._next_piece(data[:whole])
            if not last:
                continue
            last += file.readline(MAX_LINE_BYTES - len(last))
            if last.endswith(b"\n"):
                yield self._next_piece(last)
            elif len(last) == MAX_LINE_BYTES:
                self._skip_long_line(file)
            elif is_json_object(last.removeprefix(codecs.BOM_UTF8)):
                yield self._next_piece(last)
            else:
                self._note_torn(last)
                return

    def _piece(self, offset: int, first_line: int, data: bytes) -> Piece:
        if not data.endswith(b"\n"):
            data += b"\n"
        where = LineRange(offset, offset + len(data), first_line)
        # `replace` searches with memchr, and is four times as fast as `count`.
        lines = len(data) - len(data.replace(b"\n", b""))
        return Piece(self.name, where, lines, data.removeprefix(codecs.BOM_UTF8))

    def _next_piece(self, data: bytes) -> Piece:
        piece = self._piece(self.offset, self.lines + 1, data)
        if self.offset == 0:
            self.fingerprint = _fingerprint(data[:_FINGERPRINT_BYTES])
        self.offset += len(data)
        self.lines += piece.lines
        return piece

    def _note_torn(self, last: bytes) -> None:
        if b"}\r{" in last:
            self.torn = Problem(self.name, self.lines + 1, "its lines end in CR, not LF")
        elif last.strip():
            self.torn = Problem(self.name, self.lines + 1, "the last line is cut short")

    def _skip_long_line(self, file: IO[bytes]) -> None:
        while (rest := file.readline(_BLOCK_BYTES)) and not rest.endswith(b"\n"):
            pass
        self.offset = file.tell()
        self.lines += 1
        self.problems.append(Problem(self.name, self.lines, f"longer than {MAX_LINE_BYTES >> 20} MiB"))


def is_json_object(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=dict)
    except (*BAD_JSON, RecursionError):
        return False
    return True


def fingerprint_of(file: IO[bytes]) -> int:
    """Of a file that has just been opened."""
    return _fingerprint(file.readline(_FINGERPRINT_BYTES))


def _fingerprint(start: bytes) -> int:
    return zlib.crc32(start.partition(b"\n")[0])
