"""Reads users' samples, whatever their type. It never changes one."""

from otel_rl_trace.samples.finding import Found, Guess, collect, each, explain_no_rollout, holds_samples
from otel_rl_trace.samples.reading import Alias, alias, complete, field_of, is_related, read, uid_of
from otel_rl_trace.samples.shapes import register_sample_type

__all__ = [
    "Alias",
    "Found",
    "Guess",
    "alias",
    "collect",
    "complete",
    "each",
    "explain_no_rollout",
    "field_of",
    "holds_samples",
    "is_related",
    "read",
    "register_sample_type",
    "uid_of",
]
