"""The SDK processor and exporter that write JSONL."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.lines import record_of
from otel_rl_exporters.format.schema import Line
from otel_rl_exporters.format.values import clean_attributes
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.jsonl.folders import require_local
from otel_rl_exporters.jsonl.modes import WriteMode
from otel_rl_exporters.jsonl.output import HEARTBEAT_INTERVAL_S
from otel_rl_exporters.jsonl.writer import JsonlWriter
from otel_rl_exporters.owners import current_owner
from otel_rl_exporters.sinks import encode

_guard = Guard("recording a span")
_DEFAULT_FOLDER = "traces"


class JsonlSpanProcessor(SpanProcessor):
    """Writes a span's `.start` line when it starts, so that a span that hangs is on disk.

    `output_dir` defaults to `OTEL_RL_TRACE_OUTPUT_DIR`, then `XTUNER_TRACE_OUTPUT_DIR`, then `./traces`.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        *,
        write_mode: WriteMode = "auto",
        heartbeat_interval_s: float = HEARTBEAT_INTERVAL_S,
        min_free_mb: int | None = None,
    ) -> None:
        self.writer = _writer(output_dir, write_mode, heartbeat_interval_s, min_free_mb)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Write the span's `.start` line. OpenTelemetry's SDK calls this."""
        with _guard:
            _adopt_resource(self.writer, span)
            record = record_of(span)
            if record.kind == "span":
                owner = current_owner()
                self.writer.write(record.start_line(owner), owner)

    def on_end(self, span: ReadableSpan) -> None:
        """Write the span's last line, with its outcome and its time. OpenTelemetry's SDK calls this."""
        with _guard:
            self.writer.write(record_of(span).end_line())

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Wait until all lines so far are written. False if they are late, or the disk refuses them."""
        return self.writer.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        """Write what is left and the closing record, and close the files."""
        self.writer.close()


class JsonlSpanExporter(SpanExporter):
    """Writes both lines of a span once it has ended. It takes the arguments of `JsonlSpanProcessor`."""

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        *,
        write_mode: WriteMode = "auto",
        heartbeat_interval_s: float = HEARTBEAT_INTERVAL_S,
        min_free_mb: int | None = None,
    ) -> None:
        self.writer = _writer(output_dir, write_mode, heartbeat_interval_s, min_free_mb)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Write both lines of each span. It returns FAILURE if any span or line was dropped."""
        lines: list[Line] = []
        converted = 0
        for span in spans:
            with _guard:
                _adopt_resource(self.writer, span)
                record = record_of(span)
                if record.kind == "span":
                    lines.append(record.start_line())
                lines.append(record.end_line())
                converted += 1
        dropped = sum(self.writer.dropped.values())
        for line in lines:
            with _guard:
                self.writer.take(encode(line, None, self.writer))
        with _guard:
            self.writer.write_pending()
        whole = converted == len(spans) and dropped == sum(self.writer.dropped.values())
        return SpanExportResult.SUCCESS if whole else SpanExportResult.FAILURE

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """Wait until all lines so far are written. False if they are late, or the disk refuses them."""
        return self.writer.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        """Write what is left and the closing record, and close the files."""
        self.writer.close()


def _writer(
    output_dir: str | os.PathLike[str] | None,
    mode: WriteMode,
    heartbeat_interval_s: float,
    min_free_mb: int | None,
) -> JsonlWriter:
    if mode not in get_args(WriteMode):
        raise ValueError(f"write_mode must be one of {get_args(WriteMode)}, not {mode!r}")
    if not heartbeat_interval_s > 0:
        raise ValueError(f"heartbeat_interval_s must be positive, not {heartbeat_interval_s!r}")
    folder = output_dir or _folder_from_environment()
    require_local(folder)
    return JsonlWriter(
        Path(os.path.abspath(os.path.expanduser(folder))),
        mode=mode,
        heartbeat_interval_s=heartbeat_interval_s,
        min_free_bytes=None if min_free_mb is None else min_free_mb << 20,
    )


def _folder_from_environment() -> str:
    """A bad variable is a warning: the code that makes the exporter may not be the user's."""
    folder = os.getenv("OTEL_RL_TRACE_OUTPUT_DIR") or os.getenv("XTUNER_TRACE_OUTPUT_DIR")
    if not folder:
        warn_once(f"OTEL_RL_TRACE_OUTPUT_DIR is not set, so traces go to {os.path.abspath(_DEFAULT_FOLDER)}.")
        return _DEFAULT_FOLDER
    try:
        require_local(folder)
    except ValueError as error:
        warn_once(f"{error}. Traces go to {os.path.abspath(_DEFAULT_FOLDER)}.")
        return _DEFAULT_FOLDER
    return folder


def process_attributes() -> dict[str, Any]:
    """Where this process runs. Ask again after a fork."""
    return {names.HOST_NAME: socket.gethostname(), names.PROCESS_PID: os.getpid()}


def _adopt_resource(writer: JsonlWriter, span: ReadableSpan) -> None:
    """A processor is not told its provider's resource, so take it from the first span."""
    if writer.resource is dict:
        with _guard:
            given = clean_attributes(span.resource.attributes)
            writer.resource = lambda: clean_attributes(process_attributes()) | given
