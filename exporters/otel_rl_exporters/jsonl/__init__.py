"""The way out to JSONL files, which are the record of truth."""

from otel_rl_exporters.jsonl.processor import JsonlSpanExporter, JsonlSpanProcessor

__all__ = ["JsonlSpanExporter", "JsonlSpanProcessor"]
