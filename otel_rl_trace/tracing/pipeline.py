"""Where one config's spans go."""

import os
import time
from pathlib import Path

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from otel_rl_exporters.format.lines import record_of
from otel_rl_exporters.format.schema import Line
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.jsonl.budget import Budget
from otel_rl_exporters.jsonl.output import HeartbeatEntry
from otel_rl_exporters.jsonl.writer import JsonlWriter
from otel_rl_exporters.otlp.destination import find_destination
from otel_rl_exporters.otlp.sender import OtlpSender
from otel_rl_exporters.owners import Owner, current_owner
from otel_rl_exporters.sinks import Sink, deliver, encode
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.tracing import ids, sampling, sdk
from otel_rl_trace.tracing.listeners import Listeners
from otel_rl_trace.tracing.resource import ProcessDescription

heartbeat_entries: list[HeartbeatEntry] = []

_guard = Guard("recording a span")
_finishing = Guard("flushing or closing a sink")


class Pipeline:
    """One config's ids, sinks and SDK provider."""

    def __init__(self, config: TraceConfig) -> None:
        self.config = config
        self.error_messages = config.error_messages
        self.paused = False
        self.facade: object = None  # what users are given in its place: a recorder
        self.run_id = config.run_id or ids.new_run_id()
        self.launch_id = config.launch_id or ids.new_launch_id()
        self.trace_ids = ids.TraceIds(self.run_id, self.launch_id)
        ratio = config.otlp_sample_ratio
        self.sample_ratio = sampling.standard_ratio() if ratio is None else ratio
        self.resource = ProcessDescription(config.service_name, self.run_id, self.launch_id)
        self.writer = self._make_writer()
        self.sender = self._make_sender()
        self.sinks: list[Sink] = [sink for sink in (self.writer, self.sender) if sink is not None]
        self.listeners = Listeners()
        self.provider = sdk.Provider(
            sampler=ALWAYS_ON,
            resource=Resource(self.resource()),
            shutdown_on_exit=False,
            active_span_processor=_ProviderSide(self),  # type: ignore[arg-type]
            id_generator=ids.PrivateIdGenerator(),
            span_limits=sdk.LIMITS,
        )

    def emit(self, line: Line, owner: Owner | None = None) -> None:
        """Record a line that is not made from one of our spans."""
        _guard.retry(deliver, encode(line, owner, self.writer), self.sinks)
        if self.writer is not None:
            self.writer.write_pending()

    def flush(self, timeout_s: float) -> bool:
        """Wait for every sink and processor. False if one is late or has refused something."""
        deadline = time.monotonic() + timeout_s
        flushed = []
        outlets: list[Sink | Listeners] = [*self.sinks, self.listeners]
        for sink in outlets:
            with _finishing:
                flushed.append(sink.flush(deadline - time.monotonic()))
        return flushed.count(True) == len(outlets)

    def close(self) -> bool:
        """False if something was lost. The files are last, so that their closing record counts it."""
        closed = []
        outlets: list[Sink | Listeners] = [*self.sinks, self.listeners]
        for sink in reversed(outlets):
            with _finishing:
                closed.append(sink.close())
        return closed.count(True) == len(outlets)

    def _make_writer(self) -> JsonlWriter | None:
        config = self.config
        if not config.enabled or config.output_dir is None:
            return None
        folder = Path(os.path.abspath(os.path.expanduser(config.output_dir)))
        budget = None if config.max_disk_mb is None else Budget(folder, self.run_id, config.max_disk_mb << 20)
        writer = JsonlWriter(
            folder,
            budget=budget,
            mode=config.write_mode,
            heartbeat_interval_s=config.heartbeat_interval_s,
            min_free_bytes=None if config.min_free_mb is None else config.min_free_mb << 20,
        )
        writer.resource = self.resource
        writer.heartbeat_entries = heartbeat_entries
        writer.on_pause = lambda paused: setattr(self, "paused", paused)
        writer.other_drops = lambda: {"otlp": self.sender.dropped} if self.sender else {}
        if config.archive_url is not None:
            from otel_rl_trace.tracing.uploads import Uploads

            uploads = Uploads(folder, config)
            writer.upload_interval_s = config.archive_interval_s
            writer.on_check.append(uploads.tend)
            writer.on_close.append(lambda: uploads.finish() if writer.started else None)
        return writer

    def _make_sender(self) -> OtlpSender | None:
        config = self.config
        if not config.enabled or not config.otlp_enabled:
            return None
        with Guard("setting up OTLP"):
            destination = find_destination(config.otlp_endpoint, config.otlp_protocol, config.plain_headers())
            if destination is not None:
                folder = self.writer.folder if self.writer else None
                return OtlpSender(
                    destination, self.resource, exit_wait_s=config.otlp_exit_wait_s, folder=folder
                )
        return None


class _ProviderSide(sdk.Processor):
    """The pipeline as its provider sees it. Spans from the provider's own tracers come this way."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def add_span_processor(self, processor: SpanProcessor) -> None:
        self._pipeline.listeners.add(processor)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with _guard:
            owner = current_owner()
            self._pipeline.emit(record_of(span, self._pipeline.error_messages).start_line(owner), owner)
        self._pipeline.listeners.on_start(span, parent_context)

    def on_ending(self, span: Span) -> None:
        self._pipeline.listeners.on_ending(span)

    def on_end(self, span: ReadableSpan) -> None:
        with _guard:
            self._pipeline.emit(record_of(span, self._pipeline.error_messages).end_line())
        self._pipeline.listeners.on_end(span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return self._pipeline.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        self._pipeline.listeners.shutdown()
        self._pipeline.close()
