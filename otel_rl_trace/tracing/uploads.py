"""Keeps an uploader running beside this process's files.

The uploader is a process of its own, one for the folder. So the job loads no storage library, and a worker
that is killed still has its last lines uploaded. The two talk through files.
"""

import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.interruptions import ignoring
from otel_rl_trace.config import environment, notices
from otel_rl_trace.config.settings import TraceConfig

EXIT_WAIT_S = 10.0
_CHECK_S = 5.0
_UNSEEN_S = 10.0  # after which the uploader is taken to be dead
_STARTS_APART_S = 3
_MODULE = "otel_rl_trace.transfer.archive.uploader"

_guard = Guard("looking after the uploader")


class Mailbox:
    """A hidden folder beside the shards."""

    def __init__(self, traces: Path, url: str) -> None:
        self.folder = traces / f".upload-{zlib.crc32(os.fsencode(url)):08x}"
        self._alive = self.folder / "alive"
        self._trouble = self.folder / "trouble"

    def should_start_one(self) -> bool:
        """True for only one of the processes that find no uploader at about the same time."""
        with ignoring(FileNotFoundError):
            if time.time() - self._alive.stat().st_mtime < _UNSEEN_S:
                return False
        with ignoring(FileExistsError):
            os.mkdir(self.folder)
        with ignoring(FileExistsError):
            os.mkdir(self.folder / f"starting-{int(time.time()) // _STARTS_APART_S}")
            return True
        return False

    def ask(self) -> Path:
        """Ask for an upload now. The file goes once that is done."""
        request = self.folder / f"wanted-{os.urandom(6).hex()}"
        request.write_bytes(b"")
        return request

    def trouble(self) -> str | None:
        with ignoring(FileNotFoundError):
            return self._trouble.read_text(encoding="utf-8", errors="replace") or None
        return None

    # The uploader's side

    def show_life(self) -> None:
        self._alive.touch()

    def requests(self) -> list[Path]:
        return list(self.folder.glob("wanted-*"))

    def answer(self, requests: list[Path]) -> None:
        for file in (self._trouble, *requests):
            file.unlink(missing_ok=True)
        for claim in sorted(self.folder.glob("starting-*"))[:-1]:
            claim.rmdir()

    def complain(self, reason: str) -> None:
        self._trouble.write_text(reason, encoding="utf-8", errors="replace")

    def leave(self) -> None:
        self._alive.unlink(missing_ok=True)


class Uploads:
    """One process's part."""

    def __init__(self, folder: Path, config: TraceConfig) -> None:
        assert config.archive_url is not None
        self._folder = folder
        self._url = config.archive_url
        self._mailbox = Mailbox(folder, self._url)
        self._times = (config.archive_interval_s, 3 * config.heartbeat_interval_s + 1)
        self._next_check = 0.0

    def tend(self) -> None:
        """From the writer's thread."""
        if time.monotonic() < self._next_check or not os.path.isdir(self._folder):
            return
        self._next_check = time.monotonic() + _CHECK_S
        with _guard:
            self._start_if_none()
            if trouble := self._mailbox.trouble():
                message = (
                    f"cannot upload to {self._url} ({trouble}). It is tried again, and nothing is dropped."
                )
                notices.warn(message, key="upload")

    def finish(self) -> None:
        """Have the last lines uploaded. A process whose end may end its pod waits a while for that."""
        with _guard:
            self._start_if_none()
            request = self._mailbox.ask()
            if not (notices.is_root() or "LOCAL_RANK" in os.environ):
                return
            deadline = time.monotonic() + EXIT_WAIT_S
            while request.exists() and time.monotonic() < deadline and self._mailbox.trouble() is None:
                time.sleep(0.05)
                self._start_if_none()
            if request.exists():
                reason = self._mailbox.trouble() or f"no answer in {EXIT_WAIT_S:g} s"
                warn_once(
                    f"the last lines are not yet in {self._url} ({reason}). They are in {self._folder}."
                )

    def _start_if_none(self) -> None:
        if not self._mailbox.should_start_one():
            return
        command = [sys.executable, "-m", _MODULE, str(self._folder), self._url, *map(str, self._times)]
        # Not as our child: Ray ends a worker's children with it, and a job may wait for all of its own.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | environment.OFF,
            start_new_session=True,
        )
