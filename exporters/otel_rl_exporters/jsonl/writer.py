"""One process's trace files, from their first line to their close."""

import time
from typing import Any

from otel_rl_exporters import process
from otel_rl_exporters.format.schema import Line
from otel_rl_exporters.jsonl.modes import STALLED_WRITE_S
from otel_rl_exporters.jsonl.monitor import Monitor
from otel_rl_exporters.jsonl.output import Output
from otel_rl_exporters.jsonl.shards import Shards
from otel_rl_exporters.owners import Owner
from otel_rl_exporters.sinks import EncodedLine, encode

_LAST_WRITE_S = 1.0


class JsonlWriter(Output):
    """It makes no file or thread before its first line."""

    def _become_new_writer(self) -> None:
        super()._become_new_writer()
        self._monitor = Monitor(self)
        process.adopt(self, closes_last=True)  # so that the closing record counts what OTLP lost

    def start(self) -> None:
        with self._lock:
            if not self.started:
                self._monitor.start()

    def write(self, line: Line, owner: Owner | None = None) -> None:
        """Take one event that goes nowhere else."""
        self.take(encode(line, owner, self))
        self.write_pending()

    def record(self, kind: str, data: dict[str, Any]) -> None:
        """Add a record that is not a span's, from any thread. Readers skip kinds that they do not know."""
        if not self.closed:
            self.start()
            self.queue_record(kind, data)
            self.write_pending()

    def record_last(self, kind: str, data: dict[str, Any]) -> None:
        """The same for a process that is ending: written at once in any mode, and after the close too."""
        if not self.closed:
            self.start()
        if self.started:
            self.queue_record(kind, data)
            if self.write_pending(_LAST_WRITE_S) and self.closed:
                self.for_each_series(Shards.release)

    def linger(self) -> None:
        """Once it is closed, go on saying what keeps the process from exiting."""
        if self.closed and self.started:
            self._monitor.linger(self.record_last)

    def stop_lingering(self) -> None:
        if self._monitor.stop_lingering():
            self.record_last("waits", {})

    def flush(self, timeout_s: float) -> bool:
        """Wait for the events taken so far. False if they are late, or the disk is refusing them."""
        deadline = time.monotonic() + timeout_s
        taken = self.events
        while self.events - self.pending < taken:
            if time.monotonic() >= deadline:
                return False
            self.bell.ring()
            time.sleep(0.001)
        return not self.refused

    def close(self) -> bool:
        """Write what is left and the closing record. False if the disk did not take it all in time."""
        dropped = sum(self.dropped.values())
        if not self.closed:
            self.closed = True
            self.retry_now()
            self._monitor.stop()
            for callback in self.on_close:
                callback()
        return self.pending == 0 and not self.refused and dropped == sum(self.dropped.values())

    def after_fork(self) -> None:
        was_paused = self._monitor.paused
        for shards in self.series:
            shards.disown()
        self._monitor.memory.close()
        self._become_new_writer()
        if was_paused and self.on_pause is not None:
            self.on_pause(False)  # or no line would ever start the thread that reads the control file

    def _take_late(self, encoded: EncodedLine, is_end: bool) -> None:
        """A span that was open at `close` still gets its end, or it would look stuck for ever."""
        if is_end and self.started and self.write_pending(STALLED_WRITE_S):
            self.take(encoded, is_late=True)
            self._monitor.finish()
        else:
            self._drop(encoded, "closed")
