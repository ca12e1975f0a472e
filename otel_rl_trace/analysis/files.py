"""Finds trace files and hands out their bytes in pieces that hold whole lines."""

import codecs
import gzip
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import msgspec

from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_exporters.format.shard_names import OTHER_PREFIX, ROLLOUT_PREFIX
from otel_rl_exporters.jsonl.shards import SHARD_BYTES
from otel_rl_trace.analysis.errors import InputError

MAX_LINE_BYTES = 8 * 2**20
_BLOCK_BYTES = 2**19
FINGERPRINT_BYTES = 1024
MOST_LOCATED = 20  # problems that are listed, and not only counted
STILL_WRITING_S = 2.0
_SEARCH_DEPTH = 4
_NAME = re.compile(rf"(?:{ROLLOUT_PREFIX}|{OTHER_PREFIX})(.*?)(?:_\d{{6}}.*)?\.jsonl(?:\.gz)?")
_GZIP_MAGIC = b"\x1f\x8b"
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def find_shards(path: Path) -> list[Path]:
    """`path` if it is a file; else the shards in it; else those in the folders below it."""
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not path.is_file():
            raise InputError(f"{path} is not a regular file or a folder")
        return [path]
    if not os.access(path, os.R_OK | os.X_OK):
        raise InputError(f"cannot read {path}: permission denied")
    found: list[Path] = []
    for folder, below, names in os.walk(path):
        here = Path(folder)
        found += [here / name for name in sorted(names) if _NAME.fullmatch(name)]
        if found and here == path:
            break
        deep = len(here.relative_to(path).parts) >= _SEARCH_DEPTH
        below[:] = [] if deep else sorted(name for name in below if not name.startswith("."))
    return found


def is_shard(name: str) -> bool:
    return "/" not in name and _NAME.fullmatch(name) is not None


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file that may be gzipped, whatever its name."""
    file = path.open("rb")
    if file.peek(2)[:2] != _GZIP_MAGIC:
        return file
    file.close()
    return cast(IO[bytes], gzip.open(path, "rb"))


@dataclass(frozen=True)
class Problem:
    """A line, or the rest of a file, that could not be used."""

    file: str
    line: int | None
    reason: str


@dataclass
class Piece:
    """Whole lines, and where in their shard they are."""

    shard: "Shard"
    offset: int
    end: int
    first_line: int
    lines: int
    data: bytes
    in_place: bool = False  # the whole shard is being read, and DuckDB may read it without a copy


class Shard:
    """One file, and how far it has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path).encode(errors="backslashreplace").decode()
        self.offset = self.lines = self.head = 0
        self.size_seen, self.changed_at_s = -1, 0.0
        self.problems: list[Problem] = []
        self.torn: Problem | None = None  # a last line that its writer may yet finish

    @property
    def writer(self) -> str:
        """For lines that do not name theirs."""
        name = os.path.basename(self.name)
        return match[1] if (match := _NAME.fullmatch(name)) else name

    def read_new(self) -> Iterator[Piece]:
        try:
            status = self.path.stat()
            if status.st_size == self.size_seen:
                return
            if status.st_size < self.size_seen:  # replaced by a shorter file
                self.offset = self.lines = 0
            self.size_seen, self.changed_at_s, self.torn = status.st_size, status.st_mtime, None
            with open_bytes(self.path) as file:
                in_place = self.offset == 0 and self._is_settled() and not isinstance(file, gzip.GzipFile)
                for piece in self._pieces(file):
                    piece.in_place = in_place
                    yield piece
        except FileNotFoundError:
            pass  # removed since it was listed
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or f"damaged gzip data: {error}"
            self.torn = Problem(self.name, self.lines + 1, f"cannot be read from here on ({reason})")

    def read_again(self, ranges: list[tuple[int, int, int]]) -> Iterator[Piece]:
        """Whole lines that are known to be there, given as start, end and first line's number."""
        with suppress(OSError, EOFError, zlib.error), open_bytes(self.path) as file:
            for start, end, line in ranges:
                file.seek(start)
                while start < end and (data := file.read(min(end - start, _BLOCK_BYTES))):
                    data += b"" if data.endswith(b"\n") else file.readline(MAX_LINE_BYTES)
                    piece = self._piece(start, line, data if data.endswith(b"\n") else data + b"\n")
                    start, line = start + len(data), line + piece.lines
                    yield piece

    def _is_settled(self) -> bool:
        large = _BLOCK_BYTES <= self.size_seen <= 2 * SHARD_BYTES
        is_pattern = re.search(r"[*?[\\]", self.name)
        return large and not is_pattern and time.time() - self.changed_at_s > STILL_WRITING_S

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
                yield self._next_piece(data[:whole], whole)
            if not last:
                continue
            last += file.readline(MAX_LINE_BYTES - len(last))
            if last.endswith(b"\n"):
                yield self._next_piece(last, len(last))
            elif len(last) == MAX_LINE_BYTES:
                self._skip_long_line(file)
            elif _is_json(last):
                yield self._next_piece(last + b"\n", len(last))
            else:
                why = "its lines end in CR, not LF" if b"}\r{" in last else "the last line is cut short"
                self.torn = Problem(self.name, self.lines + 1, why) if last.strip() else None
                return

    def _piece(self, offset: int, first_line: int, data: bytes) -> Piece:
        return Piece(
            self,
            offset,
            offset + len(data),
            first_line,
            data.count(b"\n"),
            data.removeprefix(codecs.BOM_UTF8),
        )

    def _next_piece(self, data: bytes, size: int) -> Piece:
        piece = self._piece(self.offset, self.lines + 1, data)
        if self.offset == 0:
            self.head = fingerprint(data[:FINGERPRINT_BYTES])
        self.offset += size
        self.lines += piece.lines
        return piece

    def _skip_long_line(self, file: IO[bytes]) -> None:
        while (rest := file.readline(_BLOCK_BYTES)) and not rest.endswith(b"\n"):
            pass
        self.offset = file.tell()
        self.lines += 1
        self.problems.append(Problem(self.name, self.lines, f"longer than {MAX_LINE_BYTES >> 20} MiB"))


def fingerprint(start: bytes) -> int:
    """Tells a file that has grown from another with its name."""
    return zlib.crc32(start.partition(b"\n")[0])


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8), type=dict)
    except BAD_JSON:
        return False
    return True
