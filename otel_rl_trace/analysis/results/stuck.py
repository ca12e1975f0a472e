"""What is open."""

from msgspec import Struct

from otel_rl_trace.analysis.results.finding import Diagnosed, Severity
from otel_rl_trace.analysis.results.health import Liveness


class OpenItem(Struct):
    """An open rollout, refit cycle, step or phase, by its innermost span. `model/sql/stuck.sql` makes it."""

    kind: str
    rollout: str | None
    version: str | None
    trial: str | None
    rank: int | None
    train_step: int | None
    stage: str
    age_s: float
    idle_s: float  # since anything last happened inside it
    usual_s: float | None
    longest_s: float | None  # of the spans of this stage that ended well
    times_usual: float | None
    actor: str | None
    host: str | None
    pid: int | None
    process_rank: int | None
    overdue: bool
    blamed: bool  # it can be what holds the run up
    lost: bool
    retried: bool
    left_behind: bool
    waits_for: str | None  # a sibling
    queued_for: str | None  # the stage that usually comes next, in another process
    after_stage: str | None
    blocked_s: float | None
    blocked_at: list[str] | None
    trace_id: str | None
    life: str  # how its process stands
    unheard_s: float | None


class JudgedItem(OpenItem):
    """An open item with what we make of it."""

    what: str
    verdict: str
    severity: Severity | None  # None unless it is blamed and overdue
    certain: bool
    evidence: str


class OpenCounts(Struct):
    open: int
    lost: int
    overdue: int
    waiting: int


class OpenStage(Struct):
    """How many sit in one stage."""

    stage: str
    count: int
    oldest_s: float
    usual_s: float | None


class Stuck(Diagnosed):
    run: Liveness
    counts: OpenCounts
    failures: list[str]  # what a watchdog should raise
    stuck: list[JudgedItem]
