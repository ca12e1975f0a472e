"""The whole run: its rollouts, stages, workers and jobs."""

from msgspec import Struct

from otel_rl_trace.analysis.results.budget import RunBudget
from otel_rl_trace.analysis.results.engines import EngineLoad, GpuLoad, PhaseMemory
from otel_rl_trace.analysis.results.finding import Diagnosed
from otel_rl_trace.analysis.results.health import Health, Liveness


class Stage(Struct):
    """The spans of one name. The quantiles are of those that went well, if any did."""

    stage: str
    subject: str
    count: int
    p50_s: float | None
    p95_s: float | None
    max_s: float | None
    total_s: float | None
    self_s: float | None  # less what the spans inside cover
    work_s: float | None  # less, too, the wait for siblings in a span over a list
    errors: int
    cancelled: int
    open: int


class ErrorGroup(Struct):
    """Errors of one stage whose messages differ only in their numbers."""

    stage: str
    outcome: str
    count: int
    message: str | None
    example: str | None  # the first rollout
    first_step: int | None
    last_step: int | None
    reports_death: bool  # it is Ray's word that another process died


class SlowestWorker(Struct):
    """Of the workers that ran a stage, the one whose median is highest. Within noise, it is not named."""

    stage: str
    workers: int
    rank: int | None
    actor: str | None
    host: str | None
    pid: int | None
    process_rank: int | None
    count: int
    p25_s: float
    p50_s: float
    others_p50_s: float
    others_p75_s: float
    ratio: float | None


class Staleness(Struct):
    staleness: float
    rollouts: int


class Waste(Struct):
    """The rollouts of one task that were of no use to training, for one reason."""

    task: str | None
    reason: str  # equal_rewards, truncated, filtered, aborted or too_stale
    rollouts: int
    groups: int
    tokens: int | None
    rollout_s: float  # their own times, added up
    seconds: float  # their share of the time that the steps spent on rollouts
    share_of_task: float  # of its tokens, or of its time if it has none
    share_of_run: float


class RunLaunches(Struct):
    run: str
    launches: int


class Job(Struct):
    """What a Tune trial and a Train attempt have in common."""

    name: str | None
    status: str
    duration_s: float | None
    error: str | None


class Trial(Job):
    trial: str | None
    results: int
    checkpoints: int
    pauses: int
    retries: int


class TrainAttempt(Job):
    attempt: int | None
    workers: int | None


class Report(Diagnosed):
    events: int
    rollout_events: int
    start_s: float | None
    end_s: float | None
    first_step: int | None
    last_step: int | None
    rollouts: int
    skipped_lines: int
    runs: list[RunLaunches]
    run: Liveness
    totals: dict[str, int]
    stages: list[Stage]
    errors: list[ErrorGroup]
    workers: list[SlowestWorker]
    staleness: list[Staleness]
    health: Health
    trials: list[Trial]
    train_attempts: list[TrainAttempt]
    budget: RunBudget
    waste: list[Waste]
    engines: list[EngineLoad]
    gpus: list[GpuLoad]  # as NVML measured them
    gpu_memory: list[PhaseMemory]
    checked: list[str]  # what the diagnoses could look for in this trace
    not_checked: list[str]  # what they could not, each with what the trace lacks
