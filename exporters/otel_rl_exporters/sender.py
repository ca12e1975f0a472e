"""Sends ended spans over OTLP from a bounded queue, and never makes the caller wait for the network."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from opentelemetry import context
from opentelemetry.sdk.resources import Resource

from otel_rl_exporters import process
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.otlp import Destination, OtlpClient
from otel_rl_exporters.parcel import Parcel
from otel_rl_exporters.rebuild import rebuild_span
from otel_rl_exporters.schema import decode_line

QUEUE_BYTES = 64 * 2**20
# Protobuf takes up to 4.4 times the bytes of our JSON, and gRPC receivers refuse more than 4 MiB.
BATCH_BYTES = 768 * 2**10
BATCH_SPANS = 512
SEND_DELAY_S = 0.25
PATIENCE_S = 1.4  # at exit, for a collector that does not answer
LONGEST_WAIT_S = 30.0  # at exit, for one that does
_LAST_CHANCE_S = 0.25
_LINGER_S = 0.5  # so that a steady trickle of spans is one backlog, not four a second

_guard = Guard("sending OTLP")


class Backlog:
    """Hears from the sending thread whether spans are waiting. Ray's driver uses it to wait for workers."""

    def waiting(self) -> None:
        """Spans are waiting after an idle time, or a full batch was delivered."""

    def cleared(self) -> None:
        """Nothing is waiting."""


class OtlpSender:
    def __init__(
        self,
        destination: Destination,
        resource: Callable[[], Mapping[str, Any]],
        *,
        queue_bytes: int = QUEUE_BYTES,
    ) -> None:
        self.destination = destination
        self.backlog = Backlog()
        self._resource, self._queue_bytes = resource, queue_bytes
        # Built here: importing gRPC in a background thread could race with the job's own imports.
        self._client: OtlpClient | None = OtlpClient(destination)
        self._forked = self._closed = False
        self._reset()
        process.adopt(self)

    def _reset(self) -> None:
        self.spans = self.sent = self.dropped = 0
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._arrived, self._hurry = threading.Event(), threading.Event()
        self._starting = threading.Lock()
        self._unanswered_since: float | None = None
        self._cpu_clock: int | None = None
        self.gave_up = False

    @property
    def pending(self) -> int:
        return self.spans - self.sent - self.dropped

    def take(self, parcel: Parcel) -> None:
        otel = parcel.line.otel
        if otel is not None and otel.span is not None and otel.kind != "start" and not otel.unsampled:
            self.add(parcel.data)

    def add(self, line: bytes) -> None:
        """Queue the end line of a span."""
        self.spans += 1
        if not self._starting.locked() and self._starting.acquire(blocking=False):
            self._start()
        if self._closed or self._client is None:
            self.dropped += 1
        elif self._queued_bytes > self._queue_bytes:
            self._drop(1, "the queue is full")
        else:
            self._queued_bytes += len(line)
            self._queue.append(line)
            if not self._arrived.is_set():
                self._arrived.set()

    def flush(self, timeout_s: float) -> bool:
        """Wait for the spans queued so far, unless the collector has stopped answering."""
        began, taken, dropped = time.monotonic(), self.spans, self.dropped
        while self.sent + self.dropped < taken:
            self._hurry.set()
            if time.monotonic() - began >= timeout_s or self._unanswered_for() > PATIENCE_S:
                return False
            time.sleep(0.002)
        return self.dropped == dropped

    def close(self) -> bool:
        """Wait as long as the collector keeps taking batches, then count what is left as dropped."""
        if self._closed:
            return True
        dropped = self.dropped
        if not self.flush(LONGEST_WAIT_S) and self.pending:
            time.sleep(_LAST_CHANCE_S)
        self._closed = True
        self._arrived.set()
        if self.pending:
            self.gave_up = True
            self._drop(self.pending, "it did not answer before this process closed")
        if self._client is not None and not self._forked:
            # In a thread, since some versions wait for a request in flight.
            process.start_thread("otel-rl-trace-otlp-close", self._client.close)
        return self.dropped == dropped

    def after_fork(self) -> None:
        self._forked, self.backlog = True, Backlog()
        self._reset()

    def _start(self) -> None:
        if self._forked:
            # The parent's connection is not ours to use, or even to close.
            self._inherited, self._client = self._client, None
            if self.destination.protocol == "grpc":
                warn_once(
                    "gRPC is not safe after fork, so this child's spans go to the trace files only. "
                    "Use http/protobuf, or start children with spawn."
                )
                return
            self._client = OtlpClient(self.destination)
        if process.start_thread("otel-rl-trace-otlp", self._run) is None:
            self._client = None

    def _unanswered_for(self) -> float:
        since = self._unanswered_since
        return 0.0 if since is None else self._idle_clock() - since

    def _idle_clock(self) -> float:
        """Stands still while the sending thread computes: a large batch is not a silent collector."""
        with suppress(OSError):  # the thread has ended
            if self._cpu_clock is not None:
                return time.monotonic() - time.clock_gettime(self._cpu_clock)
        return time.monotonic()

    def _drop(self, count: int, reason: str) -> None:
        self.dropped += count
        warn_once(
            f"spans are not reaching {self.destination}: {reason}. They are counted as dropped from OTLP; "
            "the trace files are not affected.",
            key=f"otlp:{self.destination}",
        )

    def _run(self) -> None:
        # Or an instrumented HTTP or gRPC client would trace our own requests.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        while not self._closed:
            self._arrived.wait()
            self._arrived.clear()
            if not self._queue:
                continue
            with _guard:
                self.backlog.waiting()
            self._send_until_idle()
            while not self._closed and self._arrived.wait(_LINGER_S):
                self._arrived.clear()
                self._send_until_idle()
            with _guard:
                self.backlog.cleared()

    def _send_until_idle(self) -> None:
        full = False
        while self._queue and not self._closed:
            # The last of a backlog goes at once, like the rest of it.
            was_full, full = full, self._has_full_batch()
            if not (full or was_full):
                self._hurry.wait(SEND_DELAY_S)
                self._hurry.clear()
                full = self._has_full_batch()
            if self._send_batch() and full:
                with _guard:
                    self.backlog.waiting()
        self._unanswered_since = None

    def _has_full_batch(self) -> bool:
        return len(self._queue) >= BATCH_SPANS or self._queued_bytes >= BATCH_BYTES

    def _send_batch(self) -> bool:
        lines = [self._queue.popleft()]
        size = len(lines[0])
        while self._queue and len(lines) < BATCH_SPANS and size + len(self._queue[0]) <= BATCH_BYTES:
            lines.append(self._queue.popleft())
            size += len(lines[-1])
        self._queued_bytes -= size
        failure: str | None = "they could not be encoded"
        with _guard:
            assert self._client is not None
            resource = Resource(self._resource())
            spans = [rebuild_span(decode_line(line), resource) for line in lines]
            if self._unanswered_since is None:
                self._unanswered_since = self._idle_clock()
            failure = self._client.send(spans)
        if self._closed:
            return False  # `close` has counted these
        if failure is None:
            self._unanswered_since = None
            self.sent += len(lines)
        else:
            self._drop(len(lines), failure)
        return failure is None
