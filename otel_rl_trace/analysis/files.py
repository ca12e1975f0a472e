"""Finds trace files and hands out their bytes in pieces that hold whole lines."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from otel_rl_exporters.schema import OTHER_PREFIX, ROLLOUT_PREFIX
from otel_rl_trace.analysis.errors import InputError

MAX_LINE_BYTES = 8 * 2**20
_SEARCH_DEPTH = 4
_NAME = re.compile(rf"(?:{ROLLOUT_PREFIX}|{OTHER_PREFIX})(.*?)(?:_\d{{6}}.*)?\.jsonl(?:\.gz)?")
_GZIP_MAGIC = b"\x1f\x8b"
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")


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


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file that may be gzipped, whatever its name."""
    with path.open("rb") as file:
        zipped = file.read(2) == _GZIP_MAGIC
    return cast(IO[bytes], gzip.open(path, "rb")) if zipped else path.open("rb")


@dataclass(frozen=True)
class Problem:
    """A line, or the rest of a file, that could not be used."""

    file: str
    line: int | None
    reason: str


@dataclass
class Piece:
    shard: "Shard"
    first_line: int
    lines: int
    data: bytes


class Shard:
    """One file, and how far it has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = self.lines = 0
        self.size_seen = -1

    @property
    def writer(self) -> str:
        """For lines that do not name theirs."""
        match = _NAME.fullmatch(self.path.name)
        return match[1] if match else self.path.stem

    def read_new(self, problems: list[Problem], *, final: bool) -> Iterator[Piece]:
        """Pieces that were not read before. Unless `final`, a last line with no end waits for its writer."""
        try:
            size = self.path.stat().st_size
            if size != self.size_seen:
                if size < self.size_seen and size < self.offset:  # replaced by a shorter file
                    self.offset = self.lines = 0
                self.size_seen = size
                with open_bytes(self.path) as file:
                    yield from self._pieces(file, problems, final)
        except FileNotFoundError:
            pass  # removed since it was listed
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or f"damaged gzip data: {error}"
            problems.append(
                Problem(str(self.path), self.lines + 1, f"cannot be read from here on ({reason})")
            )

    def _pieces(self, file: IO[bytes], problems: list[Problem], final: bool) -> Iterator[Piece]:
        file.seek(self.offset)
        # `read1` gives what a damaged gzip file has before the damage, where `read` would only raise.
        read = file.read1 if isinstance(file, gzip.GzipFile) else file.read
        rest, too_long = b"", 0
        while block := read(MAX_LINE_BYTES - len(rest)):
            data = rest + block if rest else block
            if self.offset == 0 and not too_long and data.startswith(_UTF16_MARKS):
                problems.append(Problem(str(self.path), None, "it is UTF-16, and trace files are UTF-8"))
                return
            if too_long and (end := data.find(b"\n") + 1):
                self._skip_long_line(too_long + end, problems)
                data, too_long = data[end:], 0
            whole = data.rfind(b"\n") + 1
            if whole:
                yield self._piece(data[:whole], whole)
            rest = data[whole:]
            if too_long or len(rest) == MAX_LINE_BYTES:
                rest, too_long = b"", too_long + len(rest)
        if final and too_long:
            self._skip_long_line(too_long, problems)
        elif final and rest:
            yield self._piece(rest + b"\n", len(rest))

    def _piece(self, data: bytes, size: int) -> Piece:
        piece = Piece(self, self.lines + 1, data.count(b"\n"), data.removeprefix(b"\xef\xbb\xbf"))
        self.offset += size
        self.lines += piece.lines
        return piece

    def _skip_long_line(self, size: int, problems: list[Problem]) -> None:
        self.offset += size
        self.lines += 1
        problems.append(Problem(str(self.path), self.lines, f"longer than {MAX_LINE_BYTES >> 20} MiB"))
