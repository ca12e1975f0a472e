"""Where the integrations, which sit above this package, plug into it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from otel_rl_trace.tracing.pipeline import Pipeline

# Called when this process's tracing starts and stops.
on_start: list[Callable[["Pipeline"], None]] = []
on_stop: list[Callable[["Pipeline"], None]] = []

# Given this process's run and launch ids and whether it may overrule others, returns its job's.
agree_on_ids: list[Callable[[str, str, bool], tuple[str, str]]] = []

# More resource attributes. Called from background threads.
resource_attributes: list[Callable[[], Mapping[str, Any]]] = []
