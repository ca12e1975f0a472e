"""Keeps an uploader running beside this process's files.

The uploader is a process of its own, one for the folder. So the job loads no storage library, and a worker
that is killed still has its last lines uploaded. The two talk through files.
"""

import os
import time
from pathlib import Path

from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.jsonl.mailbox import Mailbox
from otel_rl_trace.config import notices
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.tracing import detached

EXIT_WAIT_S = 10.0
_CHECK_S = 5.0
_MODULE = "otel_rl_trace.transfer.archive.uploader"

_guard = Guard("looking after the uploader")


class Uploads:
    """One process's part."""

    def __init__(self, folder: Path, config: TraceConfig) -> None:
        assert config.archive_url is not None
        self._folder = folder
        self._url = config.archive_url
        self._mailbox = Mailbox.of(folder, self._url)
        self._times = (config.archive_interval_s, 3 * config.heartbeat_interval_s + 1)
        self._has_budget = config.max_disk_mb is not None
        self._next_check = 0.0

    def tend(self) -> None:
        """From the writer's thread."""
        if time.monotonic() < self._next_check or not os.path.isdir(self._folder):
            return
        self._next_check = time.monotonic() + _CHECK_S
        with _guard:
            self._start_if_none()
            if trouble := self._mailbox.trouble():
                fate = "max_disk_mb may remove lines meanwhile" if self._has_budget else "nothing is dropped"
                message = f"cannot upload to {self._url} ({trouble}). It is tried again, and {fate}."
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
        if self._mailbox.should_start_one():
            detached.start(_MODULE, self._folder, self._url, *self._times)
