"""Where one config's spans go: our SDK provider, the files and OTLP."""

import os
import threading
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SynchronousMultiSpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import SpanContext, TraceFlags

from otel_rl_exporters import attributes as names
from otel_rl_exporters.budget import Budget
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.jsonl import LineProcessor, process_attributes
from otel_rl_exporters.lines import Details
from otel_rl_exporters.otlp import find_destination
from otel_rl_exporters.otlp.sender import OtlpSender
from otel_rl_exporters.schema import Rollout
from otel_rl_exporters.values import Attributes, clean_attributes
from otel_rl_exporters.writer import JsonlWriter
from otel_rl_trace.tracing import hooks, ids
from otel_rl_trace.tracing.config import TraceConfig
from otel_rl_trace.tracing.span import LIMITS, RlSpan

DEFAULT_SERVICE_NAME = "otel-rl-trace"
FLAGS = {True: TraceFlags(TraceFlags.SAMPLED), False: TraceFlags(TraceFlags.DEFAULT)}

_describing = Guard("describing this process")


class _Provider(TracerProvider):
    def _handle_fork(self) -> None:
        # The SDK's starts a thread pool inside the fork, which deadlocks if `concurrent.futures.thread`
        # was imported after the provider was made. We read the pid afresh anyway.
        self._tracers_lock = threading.Lock()


class Pipeline:
    def __init__(self, config: TraceConfig) -> None:
        self.config, self.paused = config, False
        self.run_id = config.run_id or ids.new_run_id()
        self.launch_id = config.launch_id or ids.new_launch_id()
        self.trace_ids = ids.TraceIds(self.run_id, self.launch_id)
        ratio = config.otlp_sample_ratio
        self.sample_ratio = _standard_sample_ratio() if ratio is None else ratio
        self._described = self._describe()
        self.writer = self._make_writer() if config.enabled else None
        self.sender = self._make_sender() if config.enabled and config.otlp_enabled else None
        self.lines = LineProcessor(self.writer)
        if self.sender is not None:
            self.lines.on_sampled_span = self.sender.add
        self._resource = Resource(self.resource())
        self._processors = SynchronousMultiSpanProcessor()  # type: ignore[no-untyped-call]
        self._processors.add_span_processor(self.lines)
        self.provider = _Provider(
            sampler=ALWAYS_ON,
            resource=self._resource,
            shutdown_on_exit=False,
            active_span_processor=self._processors,
            id_generator=ids.PrivateIdGenerator(),
            span_limits=LIMITS,
        )

    def new_span(
        self,
        details: Details,
        trace_id: int,
        sampled: bool,
        parent: SpanContext | None = None,
        span_id: int | None = None,
    ) -> RlSpan:
        """A span on our provider, not yet started. A tracer would choose the trace id itself."""
        context = SpanContext(trace_id, span_id or ids.new_span_id(), False, FLAGS[sampled])
        return RlSpan.new(details, context, parent, self._resource, self._processors)

    def samples(self, rollout: Rollout) -> bool:
        """Whether OTLP gets this rollout. Its whole group gets the same answer, in every process."""
        if self.sample_ratio >= 1:
            return True
        if rollout.group_id is None:
            return self.trace_ids.share("rollout", rollout.id) < self.sample_ratio
        return self.trace_ids.share("group", f"{rollout.task_name}:{rollout.group_id}") < self.sample_ratio

    def resource(self) -> Attributes:
        found: dict[str, Any] = self._described | process_attributes()
        for more in hooks.resource_attributes:
            with _describing:
                found.update(more())
        return clean_attributes(found)

    def flush(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        written = self.writer is None or self.writer.flush(timeout_s)
        return (self.sender is None or self.sender.flush(deadline - time.monotonic())) and written

    def close(self) -> bool:
        # OTLP first, so that the closing record counts what it lost.
        sent = self.sender is None or self.sender.close()
        return (self.writer is None or self.writer.close()) and sent

    def _describe(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            names.SERVICE_NAME: DEFAULT_SERVICE_NAME,
            "telemetry.sdk.name": "opentelemetry",
            "telemetry.sdk.language": "python",
            "telemetry.distro.name": DEFAULT_SERVICE_NAME,
            "telemetry.distro.version": version(),
        }
        with _describing:
            found.update(OTELResourceDetector().detect().attributes)
        if self.config.service_name:
            found[names.SERVICE_NAME] = self.config.service_name
        return found | {names.RUN_ID: self.run_id, names.LAUNCH_ID: self.launch_id}

    def _make_writer(self) -> JsonlWriter | None:
        config = self.config
        if config.output_dir is None:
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
        writer.on_pause = lambda paused: setattr(self, "paused", paused)
        writer.other_drops = lambda: {"otlp": self.sender.dropped} if self.sender else {}
        return writer

    def _make_sender(self) -> OtlpSender | None:
        config = self.config
        with Guard("setting up OTLP"):
            destination = find_destination(config.otlp_endpoint, config.otlp_protocol, config.plain_headers())
            if destination is not None:
                folder = self.writer.folder if self.writer else None
                return OtlpSender(
                    destination, self.resource, exit_wait_s=config.otlp_exit_wait_s, folder=folder
                )
        return None


@lru_cache(maxsize=1)
def version() -> str:
    from importlib import metadata  # slow to import

    try:
        return metadata.version("otel-rl-trace")
    except metadata.PackageNotFoundError:  # shipped to a worker as plain modules
        return "unknown"


def _standard_sample_ratio() -> float:
    sampler = os.getenv("OTEL_TRACES_SAMPLER", "").strip().lower()
    kind = sampler.removeprefix("parentbased_")
    if kind == "always_off":
        return 0.0
    if kind == "traceidratio":
        text = os.getenv("OTEL_TRACES_SAMPLER_ARG", "").strip() or "1"
        try:
            if 0 <= float(text) <= 1:
                return float(text)
        except ValueError:
            pass
        warn_once(f"OTEL_TRACES_SAMPLER_ARG={text[:80]!r} is ignored: it must be a number from 0 to 1.")
    elif kind not in ("", "always_on"):
        warn_once(f"OTEL_TRACES_SAMPLER={sampler[:80]!r} is not supported, so OTLP gets every span.")
    return 1.0
