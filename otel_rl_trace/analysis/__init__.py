"""Reads trace files. Every figure that the command line shows is computed here."""

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.run import Run
from otel_rl_trace.analysis.xtuner import load_trace_jsonl

__all__ = ["InputError", "Run", "load_trace_jsonl"]
