"""One writer's numbered files of one kind: rotation, the free-space floor, and failed writes."""

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

SHARD_BYTES = 256 * 2**20
_DEFAULT_FLOOR_BYTES = 2 * 2**30
_DEFAULT_FLOOR_SHARE = 0.05  # so that the default still leaves a small volume usable
_BYTES_BETWEEN_CHECKS = 4 * 2**20
_NETWORK_TYPES = re.compile(
    r"nfs\d?|cifs|smb.*|lustre|gpfs|ceph|beegfs|glusterfs|wekafs|panfs|pvfs2|afs|fuse|fuse\.(?!fuse-overlayfs).*"
)


def on_network_disk(folder: Path, mounts: Path = Path("/proc/self/mounts")) -> bool:
    """Whether `folder` is on a network or FUSE file system. False where the system does not say."""
    try:
        table = [line.split() for line in mounts.read_text(errors="replace").splitlines()]
        folder = Path(os.path.realpath(folder))
    except OSError:
        return False
    kind, depth = "", -1
    for _, escaped, candidate, *_ in table:
        point = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped))
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            kind, depth = candidate, len(point.parts)
    return _NETWORK_TYPES.fullmatch(kind) is not None


def default_floor_bytes(disk_bytes: int) -> int:
    return min(_DEFAULT_FLOOR_BYTES, int(disk_bytes * _DEFAULT_FLOOR_SHARE))


class Shards:
    """Appends whole lines. An append that raises `OSError` leaves nothing, and the next opens a new file."""

    def __init__(
        self,
        folder: Path,
        stem: str,
        *,
        shard_bytes: int,
        min_free_bytes: int | None,
        header: Callable[[], bytes] = bytes,
    ) -> None:
        self._folder, self._stem, self._header = folder, stem, header
        self.shard_bytes, self._min_free_bytes = shard_bytes, min_free_bytes
        self._number = 0
        self._fd: int | None = None
        self._size = 0
        self._checked_at_size = 0
        self._events = 0

    def append(self, data: bytes, events: int) -> None:
        try:
            if self._size >= self.shard_bytes:
                self.close()
            fd = self._fd
            if fd is None:
                fd = self._open()
                data = data if self._size else self._header() + data
            elif self._size - self._checked_at_size > _BYTES_BETWEEN_CHECKS:
                self._check_space()
            done = os.write(fd, data)
            while done < len(data):
                done += os.write(fd, data[done:])
        except OSError:
            self._undo()
            raise
        self._size += len(data)
        self._events += events

    def inspect(self) -> int:
        """Let go of a file that was deleted, and return how many events went with it.

        Writes to a deleted file succeed, so nothing else would notice.
        """
        if self._fd is None:
            return 0
        try:
            os.stat(self._path())
        except FileNotFoundError:
            lost = self._events if _is_unlinked(self._fd) else 0
            self.close()
            return lost
        except OSError:
            self.close()
            return 0
        try:
            self._check_space()
        except OSError:
            self.close()  # the next append checks again, and reports it
        return 0

    def close(self) -> None:
        """Be done with this file: the next append starts another."""
        if self._fd is not None or self._size:
            self._number += 1
        self.release()
        self._size = self._events = 0

    def release(self) -> None:
        """Give back the descriptor. The next append goes on in the same file."""
        if self._fd is not None:
            with suppress(OSError):
                os.close(self._fd)
        self._fd = None

    def _path(self) -> Path:
        return self._folder / f"{self._stem}_{self._number:06d}.jsonl"

    def _open(self) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._check_space()
        self._fd = os.open(self._path(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._size = os.fstat(self._fd).st_size
        return self._fd

    def _check_space(self) -> None:
        self._checked_at_size = self._size
        disk = os.statvfs(self._folder)
        free, total = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
        floor = default_floor_bytes(total) if self._min_free_bytes is None else self._min_free_bytes
        # Some object-store mounts report a size of zero.
        if total and free < floor:
            raise OSError(errno.ENOSPC, f"{free >> 20} MiB free, under min_free_mb={floor >> 20}")

    def _undo(self) -> None:
        """Cut off a half-written line, on which XTuner's readers would fail."""
        if self._fd is None:
            return
        with suppress(OSError):
            os.ftruncate(self._fd, self._size)
        path, empty = self._path(), self._size == 0
        self.close()
        if empty:
            with suppress(OSError):
                path.unlink()
                self._number -= 1


def _is_unlinked(fd: int) -> bool:
    try:
        return os.fstat(fd).st_nlink == 0
    except OSError:
        return True
