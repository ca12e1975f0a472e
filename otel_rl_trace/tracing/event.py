"""XTuner's event: the fourteen keys of a rollout line."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from otel_rl_exporters.format import values
from otel_rl_exporters.format.schema import FORMAT_VERSION, Otel, RolloutLine


@dataclass(frozen=True)
class TraceEvent:
    """One thing that happened to one rollout."""

    trace_id: str
    stage: str
    timestamp_s: float
    status: str | None = None
    task_name: str | None = None
    uid: int | str | None = None
    session_uid: int | str | None = None
    train_step: int | None = None
    model_step: int | None = None
    producer_future_step: int | None = None
    produce_batch_id: str | None = None
    worker_rank: int | None = None
    elapsed_s: float | None = None
    error_msg: str | None = None

    if TYPE_CHECKING:

        @property
        def otel(self) -> dict[str, Any] | None:
            """The line's fifteenth key, if it had one."""
    else:
        # Not a field: equality and `dataclasses.asdict` see the fourteen keys alone, as in XTuner.
        otel = None

    def to_dict(self) -> dict[str, Any]:
        """Its fourteen fields as a dict, with the keys of XTuner's trace files."""
        return {key: getattr(self, key) for key in KEYS}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "TraceEvent":
        """The event for a parsed line of a trace file. It needs `trace_id`, `stage` and `timestamp_s`."""
        rest = (data.get(key) for key in KEYS[3:])
        event = cls(str(data["trace_id"]), str(data["stage"]), float(data["timestamp_s"]), *rest)
        if isinstance(otel := data.get("otel"), dict):
            object.__setattr__(event, "otel", otel)
        return event


KEYS = tuple(field.name for field in fields(TraceEvent))


def line_of(event: TraceEvent) -> RolloutLine:
    """The line for an event that the user built, whose values may be anything."""

    def text(value: object) -> str | None:
        return None if value is None else values.clean_text(value)

    return RolloutLine(
        values.clean_text(event.trace_id),
        values.clean_text(event.stage),
        values.clean_seconds(event.timestamp_s) or 0.0,
        text(event.status),
        text(event.task_name),
        values.clean_id(event.uid),
        values.clean_id(event.session_uid),
        values.clean_integer(event.train_step),
        values.clean_integer(event.model_step),
        values.clean_integer(event.producer_future_step),
        text(event.produce_batch_id),
        values.clean_integer(event.worker_rank),
        values.clean_seconds(event.elapsed_s),
        text(event.error_msg),
        Otel(FORMAT_VERSION, "point"),
    )
