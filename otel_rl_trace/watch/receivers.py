"""Gets notices to webhooks and commands. Each has a thread and a queue, so none waits for another."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

import msgspec
import requests
from msgspec import Struct

from otel_rl_exporters.otlp.connections import unlogged
from otel_rl_trace.analysis.results import Data
from otel_rl_trace.analysis.results.phrases import count_of
from otel_rl_trace.config import environment

TRIED_FOR_S = 900.0
MOST_QUEUED = 1000
REQUEST_TIMEOUT_S = 10.0
COMMAND_TIMEOUT_S = 60.0
_LONGEST_BACKOFF_S = 30.0
_WORTH_ANOTHER_TRY = (408, 425, 429)


class Failure(NamedTuple):
    reason: str
    may_pass: bool


class Receiver(Protocol):
    kind: str
    name: str  # fit for a log
    key: str  # tells it from the others in the state file, without giving a secret away

    def send(self, body: bytes) -> Failure | None: ...

    def abort(self) -> None:
        """End what a `send` has started."""


class Webhook:
    kind = "webhook"

    def __init__(self, url: str) -> None:
        self._url = url
        self.name = f"the webhook at {urlsplit(url).netloc.rpartition('@')[2]}"
        self.key = digest(f"{self.kind} {url}")

    def send(self, body: bytes) -> Failure | None:
        headers = {"content-type": "application/json"}
        try:
            # A redirect would turn it into a GET, and a login page into a success.
            with (
                unlogged(),
                requests.post(
                    self._url,
                    body,
                    headers=headers,
                    timeout=REQUEST_TIMEOUT_S,
                    allow_redirects=False,
                    stream=True,
                ) as response,
            ):
                status = response.status_code
        except (requests.RequestException, ValueError) as error:
            return Failure(type(error).__name__, may_pass=True)  # its message would have the URL
        if 200 <= status < 300:
            return None
        return Failure(f"HTTP {status}", may_pass=status >= 500 or status in _WORTH_ANOTHER_TRY)

    def abort(self) -> None:
        pass


class Command:
    """It is run once for each notice, since we cannot know that running it twice is harmless."""

    kind = "command"

    def __init__(self, command: str) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self.name = "the --on-alert command"
        self.key = digest(f"{self.kind} {command}")

    def send(self, body: bytes) -> Failure | None:
        try:
            process = self._process = subprocess.Popen(
                self._command,
                shell=True,
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,
                env=os.environ | environment.OFF,
                start_new_session=True,
            )
            process.communicate(body + b"\n", COMMAND_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.abort()
            return Failure(f"it did not end within {COMMAND_TIMEOUT_S:g} s", may_pass=False)
        except OSError as error:
            return Failure(str(error.strerror), may_pass=True)
        if process.returncode:
            return Failure(f"exit code {process.returncode}", may_pass=False)
        return None

    def abort(self) -> None:
        process = self._process
        if process is not None and process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Backlog(Struct):
    """What one receiver has not got. It is kept across a restart."""

    queued: list[Data] = []
    lost: int = 0


class Outbox:
    """Sends one receiver its notices, in order. `changed` is called when one has left the queue."""

    def __init__(
        self, receiver: Receiver, backlog: Backlog, tell: Callable[[str], None], changed: Callable[[], None]
    ) -> None:
        self.receiver = receiver
        self.backlog = backlog
        self._tell = tell
        self._changed = changed
        self._wake = threading.Condition()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def put(self, notice: Data) -> None:
        with self._wake:
            if len(self.backlog.queued) < MOST_QUEUED:
                self.backlog.queued.append(notice)
                self._wake.notify_all()
            else:
                self._lose(f"{MOST_QUEUED:,} are waiting already")

    def close(self, deadline: float) -> None:
        """Go on sending until the monotonic clock reaches `deadline`."""
        with self._wake:
            self._wake.wait_for(lambda: not self.backlog.queued, deadline - time.monotonic())
            self._closed.set()
            self._wake.notify_all()
        self.receiver.abort()
        if self.backlog.queued:
            waiting = count_of(len(self.backlog.queued), "alert")
            self._tell(f"{waiting} did not reach {self.receiver.name}. The next `watch` tries again.")

    def _run(self) -> None:
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self.backlog.queued or self._closed.is_set())
                if self._closed.is_set():
                    return
                notice = self.backlog.queued[0]
            failure = self._deliver(notice)
            with self._wake:
                if failure is not None and self._closed.is_set():
                    return
                if failure is not None:
                    self._lose(failure.reason)
                del self.backlog.queued[0]
                self._changed()
                self._wake.notify_all()

    def _deliver(self, notice: Data) -> Failure | None:
        body = msgspec.json.encode(notice)
        failure = self.receiver.send(body)
        backoff_s = 0.5
        while failure is not None and failure.may_pass and time.time() < notice["timestamp_s"] + TRIED_FOR_S:
            if backoff_s == 0.5:
                self._tell(f"Cannot reach {self.receiver.name} ({failure.reason}); trying again.")
            if self._closed.wait(backoff_s):
                break
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)
            failure = self.receiver.send(body)
        return failure

    def _lose(self, reason: str) -> None:
        self.backlog.lost += 1
        self._tell(
            f"An alert did not reach {self.receiver.name} ({reason}): {self.backlog.lost:,} lost so far."
        )


def digest(text: str) -> str:
    return blake2b(os.fsencode(text), digest_size=4).hexdigest()
