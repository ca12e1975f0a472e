"""Reads trace files. Every figure that the command line and the viewer show is computed here."""

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.run import Run, step_metrics
from otel_rl_trace.analysis.xtuner import (
    build_hotspot_payload_from_events,
    build_viewer_payload_from_events,
    load_trace_jsonl,
)

__all__ = [
    "InputError",
    "Run",
    "build_hotspot_payload_from_events",
    "build_viewer_payload_from_events",
    "load_trace_jsonl",
    "step_metrics",
]
