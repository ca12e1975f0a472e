"""A folder or a bucket that files are put in and taken from."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.object_store import ObjectStore
from otel_rl_trace.analysis.ingest.storage import (
    ARCHIVES_FILE,
    LocalFiles,
    StoredShard,
    archives_of,
    storage_at,
)

Place = LocalFiles | ObjectStore

_PARTIAL = ".compacting-"
_ABANDONED_AFTER_S = 3600.0


def place_at(location: str) -> Place:
    storage = storage_at(location)
    if not isinstance(storage, Place):
        raise InputError(f"cannot write to {storage.location}; give a folder or a bucket")
    return storage


def shards_in(place: Place) -> list[StoredShard]:
    """Not those that it has moved elsewhere."""
    return list(place.own_shards() if isinstance(place, LocalFiles) else place.shards())


def prepare(place: Place) -> None:
    """Make a folder, and clear it of what a kill has left."""
    if not isinstance(place, LocalFiles):
        return
    folder = Path(place.location)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    for partial in folder.glob(f"{_PARTIAL}*"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_S:
                partial.unlink()


def put(place: Place, file: Path, name: str) -> StoredShard:
    """Store a copy that appears whole or not at all, and outlasts a power cut. Raises `OSError`."""
    size = file.stat().st_size
    if isinstance(place, ObjectStore):
        place.put(file, name)
        return StoredShard(f"{place.location}/{name}", size, time.time())
    target = Path(place.location, name)
    partial = target.with_name(_PARTIAL + os.urandom(8).hex())
    try:
        with file.open("rb") as source, partial.open("xb") as copy:
            shutil.copyfileobj(source, copy)
            copy.flush()
            os.fsync(copy.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)
    return StoredShard(str(target), size, time.time(), target)


def remove(source: Place, stored: StoredShard, moved_to: Place) -> None:
    """Delete a shard. Its folder first gets a note of where it went, which readers follow."""
    if isinstance(source, ObjectStore):
        source.remove(stored.name)
        return
    path = Path(stored.name)
    folder = path.parent
    if moved_to.location != str(folder) and moved_to.location not in archives_of(folder):
        place = moved_to.location
        if Path(place).is_relative_to(folder):
            place = os.path.relpath(place, folder)  # so that the two can move together
        with (folder / ARCHIVES_FILE).open("ab") as note:
            note.write(b"\n" + os.fsencode(place) + b"\n")
            note.flush()
            os.fsync(note.fileno())
    if path.stat().st_size != stored.size:
        raise InputError("it has grown since it was read")
    path.unlink()


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
