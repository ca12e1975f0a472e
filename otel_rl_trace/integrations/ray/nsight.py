"""Ties spans to Nsight Systems: NVTX ranges, and where a profiled worker's report will be."""

import os
import re
from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from otel_rl_exporters.format.lines import details_of
from otel_rl_exporters.guard import Guard
from otel_rl_trace.config import notices
from otel_rl_trace.integrations.ray import private
from otel_rl_trace.tracing.pipeline import Pipeline

_DOMAIN = "otel-rl-trace"
_DEFAULT_REPORT = "worker_process_%p"
_guard = Guard("marking an NVTX range")


def checked(nsight: object) -> str | dict[str, str]:
    """Ray would only refuse a bad value later, on the worker's node."""
    if nsight == "default":
        return "default"
    if not isinstance(nsight, Mapping) or not nsight:
        raise ValueError(f'nsight must be "default" or a dict of nsys options, not {nsight!r}')
    for option, value in nsight.items():
        if not isinstance(option, str) or not re.fullmatch(r"[A-Za-z][\w-]*", option):
            raise ValueError(f"the nsight option {option!r} must be a name with no leading dash")
        if not isinstance(value, str):
            raise ValueError(f"the nsight option {option!r} must have a string as its value, not {value!r}")
    return dict(nsight)


def report_path(worker: Any) -> str | None:
    """None unless Ray started this worker under `nsys`."""
    options = private.nsight_options(worker)
    if options is None:
        return None
    name = _DEFAULT_REPORT
    if options != "default":
        name = options.get("o", name)
    name = name.strip("'\"").replace("%p", str(os.getpid())).replace("%h", os.uname().nodename)
    return os.path.join(private.logs_folder(worker), "nsight", name.removesuffix(".nsys-rep") + ".nsys-rep")


def add_ranges(pipeline: Pipeline, worker: Any) -> None:
    """Make spans NVTX ranges too, if the config asks or this worker is being profiled."""
    wanted = pipeline.config.nvtx
    if wanted or (wanted is None and report_path(worker) is not None):
        try:
            import nvtx
        except ImportError:
            notices.warn("spans are not NVTX ranges, since nvtx is missing. Install otel-rl-trace[nvtx].")
        else:
            pipeline.provider.add_span_processor(_Ranges(nvtx))


class _Ranges(SpanProcessor):
    """Start/end ranges, not push/pop: async spans overlap on one thread."""

    def __init__(self, nvtx: Any) -> None:
        self._nvtx = nvtx
        self._open: dict[int, Any] = {}

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        with _guard:
            details = details_of(span)
            message = details.name
            if details.rollout is not None:
                message += f" {details.rollout.id}"
            if details.kind == "span":
                self._open[span.context.span_id] = self._nvtx.start_range(message, domain=_DOMAIN)
            elif details.kind == "point":
                self._nvtx.mark(message, domain=_DOMAIN)

    def on_end(self, span: ReadableSpan) -> None:
        with _guard:
            if (started := self._open.pop(span.context.span_id, None)) is not None:
                self._nvtx.end_range(started)
