"""What this process has recorded, written, sent and dropped."""

from typing import Any

from otel_rl_exporters.guard import fault_count
from otel_rl_trace.tracing.runtime import in_this_context

_WHILE_OFF: dict[str, Any] = {
    "enabled": False,
    "paused": False,
    "run_id": None,
    "launch_id": None,
    "output_dir": None,
    "write_mode": None,
    "open_spans": 0,
    "events": 0,
    "events_written": 0,
    "events_pending": 0,
    "events_dropped": 0,
    "otlp_destination": None,
    "otlp_sent": 0,
    "otlp_pending": 0,
    "otlp_dropped": 0,
}


def trace_stats() -> dict[str, Any]:
    """Counters since tracing started in this process. docs/api.md lists the keys."""
    stats = _WHILE_OFF | {"faults": fault_count()}
    pipeline = in_this_context()
    if pipeline is None:
        return stats
    stats["enabled"] = True
    stats["paused"] = pipeline.paused
    stats["run_id"] = pipeline.run_id
    stats["launch_id"] = pipeline.launch_id
    writer = pipeline.writer
    if writer is not None:
        stats["output_dir"] = str(writer.folder)
        stats["write_mode"] = writer.mode.name
        stats["open_spans"] = len(writer.open_spans)
        stats["events"] = writer.events
        stats["events_written"] = writer.written
        stats["events_pending"] = writer.pending
        stats["events_dropped"] = sum(writer.dropped.values())
    sender = pipeline.sender
    if sender is not None:
        stats["otlp_destination"] = str(sender.destination)
        stats["otlp_sent"] = sender.sent
        stats["otlp_pending"] = sender.pending
        stats["otlp_dropped"] = sender.dropped
    return stats
