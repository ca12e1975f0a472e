"""Exporters for RL traces. They need only a plain OpenTelemetry SDK provider."""

from otel_rl_exporters import moved as _moved
from otel_rl_exporters.jsonl import JsonlSpanExporter, JsonlSpanProcessor

__all__ = ["JsonlSpanExporter", "JsonlSpanProcessor"]

_moved.redirect(
    __path__[0],
    {
        "otel_rl_exporters.attributes": ["otel_rl_exporters.format.attributes"],
        "otel_rl_exporters.budget": ["otel_rl_exporters.jsonl.budget"],
        "otel_rl_exporters.lines": ["otel_rl_exporters.format.lines"],
        "otel_rl_exporters.loops": ["otel_rl_exporters.jsonl.loops"],
        "otel_rl_exporters.modes": ["otel_rl_exporters.jsonl.modes"],
        "otel_rl_exporters.otlp_json": ["otel_rl_exporters.otlp.json_lines"],
        "otel_rl_exporters.perfetto": ["otel_rl_exporters.format.perfetto"],
        "otel_rl_exporters.rebuild": ["otel_rl_exporters.otlp.rebuild"],
        "otel_rl_exporters.schema": [
            "otel_rl_exporters.format.schema",
            "otel_rl_exporters.format.shard_names",
        ],
        "otel_rl_exporters.sender": ["otel_rl_exporters.otlp.sender"],
        "otel_rl_exporters.shards": ["otel_rl_exporters.jsonl.shards"],
        "otel_rl_exporters.values": ["otel_rl_exporters.format.values"],
        "otel_rl_exporters.writer": ["otel_rl_exporters.jsonl.writer", "otel_rl_exporters.jsonl.monitor"],
    },
)
