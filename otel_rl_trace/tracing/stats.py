"""What this process has recorded, written, sent and dropped."""

from typing import Any

from otel_rl_exporters.guard import fault_count
from otel_rl_trace.tracing.runtime import in_this_context


def trace_stats() -> dict[str, Any]:
    """Counters since tracing started in this process. docs/api.md lists the keys."""
    pipeline = in_this_context()
    writer = pipeline.writer if pipeline else None
    sender = pipeline.sender if pipeline else None
    return {
        "enabled": pipeline is not None,
        "paused": pipeline is not None and pipeline.paused,
        "run_id": pipeline and pipeline.run_id,
        "launch_id": pipeline and pipeline.launch_id,
        "output_dir": writer and str(writer.folder),
        "write_mode": writer and writer.mode.name,
        "open_spans": len(writer.open_spans) if writer else 0,
        "events": writer.events if writer else 0,
        "events_written": writer.written if writer else 0,
        "events_pending": writer.pending if writer else 0,
        "events_dropped": sum(writer.dropped.values()) if writer else 0,
        "otlp_destination": sender and str(sender.destination),
        "otlp_sent": sender.sent if sender else 0,
        "otlp_pending": sender.pending if sender else 0,
        "otlp_dropped": sender.dropped if sender else 0,
        "faults": fault_count(),
    }
