"""The names that `functions` and `registry` were released under."""

from otel_rl_trace.integrations.functions import ATTACHED, NOT_FOUND, WAITING, status, warn_of_missing
from otel_rl_trace.integrations.registry import imported

__all__ = ["ATTACHED", "NOT_FOUND", "WAITING", "imported", "status", "warn_of_missing"]
