"""Writes transcripts where only their owner can read them, within one budget for the folder."""

import os
import shutil
from pathlib import Path

import msgspec

from otel_rl_exporters.format.transcripts import SUFFIX, Transcript
from otel_rl_exporters.interruptions import ignoring

_FILES_A_BUDGET = 16
_KEPT_OUT_OF = (".gitignore", ".rayignore")


class Files:
    def __init__(self, folder: Path, max_bytes: int, min_free_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._min_free_bytes = min_free_bytes
        self._name = ""
        self._size = max_bytes

    def write(self, transcripts: list[Transcript]) -> None:
        """Those that come first have the first claim to the room. Older files give way."""
        data = b""
        for each in transcripts:
            line = msgspec.json.encode(each) + b"\n"
            if 2 * (len(data) + len(line)) <= self._max_bytes:
                data += line
        if not data or shutil.disk_usage(self._folder.parent).free < self._min_free_bytes + len(data):
            return
        with ignoring(FileExistsError):
            self._folder.mkdir(0o700)
            for name in _KEPT_OUT_OF:
                (self._folder / name).write_bytes(b"*\n")
        if self._size + len(data) > self._max_bytes // _FILES_A_BUDGET:
            self._name, self._size = os.urandom(8).hex() + SUFFIX, 0
        self._make_room(len(data))
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(self._folder / self._name, flags, 0o600), "ab") as file:
            file.write(data)
        self._size += len(data)

    def _make_room(self, needed: int) -> None:
        found = []
        for file in self._folder.glob(f"*{SUFFIX}"):
            with ignoring(FileNotFoundError):
                status = file.stat()
                found.append((status.st_mtime, status.st_size, file))
        over = needed + sum(size for _, size, _ in found) - self._max_bytes
        for _, size, file in sorted(found):
            if over > 0:
                file.unlink(missing_ok=True)
                over -= size
