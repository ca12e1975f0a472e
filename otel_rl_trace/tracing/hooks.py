"""The lists in which the packages above this one, and third parties, plug into the runtime."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from otel_rl_exporters.jsonl.monitor import HeartbeatEntry
from otel_rl_exporters.parcel import Sink

if TYPE_CHECKING:
    from otel_rl_trace.tracing.pipeline import Pipeline

# Called when this process's tracing starts and stops.
on_start: list[Callable[["Pipeline"], None]] = []
on_stop: list[Callable[["Pipeline"], None]] = []

# Each makes one more place for lines to go, beside the files and OTLP, when tracing starts.
sinks: list[Callable[["Pipeline"], Sink]] = []

# More for each heartbeat, and more resource attributes. Both are called from background threads.
heartbeat_entries: list[HeartbeatEntry] = []
resource_attributes: list[Callable[[], Mapping[str, Any]]] = []

# Given this process's run and launch ids and whether it may overrule others, returns its job's.
agree_on_ids: list[Callable[[str, str, bool], tuple[str, str]]] = []
