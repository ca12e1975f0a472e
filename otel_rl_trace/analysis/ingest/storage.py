"""Where shards are kept. The rest of the reader knows a place only as a `Storage`."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from otel_rl_exporters.format.shard_names import parse_shard_name
from otel_rl_exporters.jsonl.disks import disk_of
from otel_rl_trace.analysis.errors import InputError

_SEARCH_DEPTH = 4
_SLOWEST_CLOCK_READING_S = 1.0


class StoredShard(NamedTuple):
    """A shard as its storage lists it."""

    name: str  # what `Storage.open` takes, and messages show
    size: int
    changed_s: float
    local_path: Path | None = None  # if it is a file here, which DuckDB can read without a copy


class Storage(Protocol):
    """A place that holds shards, which may be growing."""

    location: str  # names the place in messages, and its summary in the cache

    def shards(self) -> Iterable[StoredShard]:
        """The shards that are there now. Raises `InputError` if the place cannot be read."""

    def open(self, name: str) -> IO[bytes]:
        """A shard's bytes, as a file that can seek. Raises `OSError` if it cannot be read."""


class LocalFiles:
    """One file; or the shards in a folder; or, if it has none, those in the folders below it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.location = os.path.abspath(os.path.expanduser(path))
        self.is_on_network_disk = disk_of(Path(self.location)).is_network

    def shards(self) -> Iterator[StoredShard]:
        for path in _find_files(Path(self.location)):
            try:
                status = self._status(path)
            except FileNotFoundError:
                continue  # removed since it was listed
            except OSError:
                yield StoredShard(str(path), 0, 0.0, path)  # opening it will say what is wrong
            else:
                yield StoredShard(str(path), status.st_size, status.st_mtime, path)

    def open(self, name: str) -> IO[bytes]:
        return open(name, "rb")

    def ahead_of_disk_s(self) -> float | None:
        """How far our clock is ahead of the disk's, by a file with no name. None if we may not write here."""
        with suppress(OSError):
            before = time.time()
            with tempfile.TemporaryFile(dir=self.location, prefix=".clock-") as file:
                after = time.time()
                if after - before < _SLOWEST_CLOCK_READING_S:
                    return (before + after) / 2 - os.fstat(file.fileno()).st_mtime
        return None

    def _status(self, path: Path) -> os.stat_result:
        if not self.is_on_network_disk:
            return path.stat()
        # NFS answers `stat` from a cache that may be a minute old, and asks its server on `open`.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.fstat(descriptor)
        finally:
            os.close(descriptor)


# By the scheme of a location such as `scheme://rest`. Each is called with the whole location.
STORAGES: dict[str, Callable[[str], Storage]] = {}


def storage_at(location: str | os.PathLike[str]) -> Storage:
    """The storage that a path or a URL names."""
    text = os.fspath(location)
    scheme, separator, _ = text.partition("://")
    if separator and scheme in STORAGES:
        return STORAGES[scheme](text)
    if separator and scheme.isalnum() and not os.path.exists(text):
        raise InputError(f"cannot read from {scheme}:// locations; give a file or a folder")
    return LocalFiles(text)


def _find_files(path: Path) -> list[Path]:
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
        found += [here / name for name in sorted(names) if parse_shard_name(name)]
        if found and here == path:
            break
        below[:] = sorted(name for name in below if not name.startswith("."))
        if len(here.relative_to(path).parts) >= _SEARCH_DEPTH:
            below.clear()
    return found
