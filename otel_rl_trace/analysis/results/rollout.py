"""One rollout in detail."""

from msgspec import Struct

from otel_rl_exporters.format.transcripts import Transcript


class Match(Struct):
    """A rollout that a search found."""

    rollout: str
    run: str | None
    key: int
    train_step: int | None
    exact: bool
    trace_id: str | None  # tells it from one of the same name in another trial


class RolloutSpan(Struct):
    """A span or a point event. One that is open or lost lasts for as long as it is known to have."""

    name: str
    role: str | None
    status: str | None
    error: str | None
    train_step: int | None
    model_step: int | None
    worker_rank: int | None
    launch: str | None
    actor: str | None
    host: str | None
    pid: int | None
    process_rank: int | None
    attrs: dict[str, object]
    trace_id: str | None
    span: str | None
    parent: str | None
    start_s: float
    end_s: float | None
    duration_s: float
    outcome: str
    ending: str  # the outcome, or "aborted" or "failed" if it ended well with such a status
    attempt: int = 1
    depth: int = 0


class Attempt(Struct):
    launch: str | None
    train_step: int | None
    trace_id: str | None
    start_s: float
    attempt: int
    end_s: float = 0.0
    outcome: str = "ok"


class Rollout(Struct):
    rollout: str
    task: str | None
    uid: str | None
    group: str | None
    run: str | None
    state: str  # as `report` counts it
    trace_id: str | None
    start_s: float
    duration_s: float
    trial: str | None
    train_attempt: str | None
    profiles: list[str]
    attempts: list[Attempt]
    spans: list[RolloutSpan]  # each after its parent
    cut: bool
    left_out: int  # spans from the middle, of a rollout that has too many
    transcript: Transcript | None = None  # if one was kept, and is this user's
