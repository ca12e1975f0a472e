"""The whole run: its rollouts, stages, workers and jobs."""

from msgspec import Struct

from otel_rl_trace.analysis.results.budget import RunBudget
from otel_rl_trace.analysis.results.engines import EngineLoad, GpuLoad, PhaseMemory
from otel_rl_trace.analysis.results.finding import Diagnosed
from otel_rl_trace.analysis.results.health import Health, Liveness


class Stage(Struct):
    """The spans of one name. The percentiles are of those that went well, if any did."""

    stage: str  # the name of these spans
    subject: str  # what they belong to: `rollout`, `step`, `refit`, `trial`, `train` or `other`
    count: int  # how many have ended
    p50_s: float | None  # their median time
    p95_s: float | None  # the 95th percentile of their times
    max_s: float | None  # the time of the longest that has ended
    total_s: float | None  # their times added up, which can be more than the wall time
    self_s: float | None  # that total, without the time of the spans inside them
    work_s: float | None  # `self_s`, without the wait for the other rollouts in a call over a list
    errors: int  # how many ended with an error
    cancelled: int  # how many were cancelled
    open: int  # how many have not ended


class ErrorGroup(Struct):
    """Errors of one stage whose messages differ only in their numbers."""

    stage: str  # the name of the spans in which they were raised
    outcome: str  # `error` or `cancelled`
    count: int  # how many spans ended so
    message: str | None  # the message of the first
    example: str | None  # the id of the first rollout that had it
    first_step: int | None  # the lowest train step that had it
    last_step: int | None  # the highest train step that had it
    reports_death: bool  # whether it is only Ray saying that another process died


class SlowestWorker(Struct):
    """The worker with the highest median time in a stage. It is named only if it is clearly slower."""

    stage: str  # the name of the spans that are compared
    workers: int  # how many workers ran enough calls to be compared
    rank: int | None  # the `worker_rank` of its spans
    actor: str | None  # the class of its Ray actor
    host: str | None  # the name of its machine
    pid: int | None  # its process id
    process_rank: int | None  # its process's rank in the job
    count: int  # how many of its calls went well
    p25_s: float  # the 25th percentile of their times
    p50_s: float  # their median time
    others_p50_s: float  # the median of the other workers' medians
    others_p75_s: float  # the median of the other workers' 75th percentiles
    ratio: float | None  # `p50_s` divided by `others_p50_s`


class Staleness(Struct):
    """How many rollouts were made with weights of one age."""

    staleness: float  # the attribute `rl.staleness`, or else `train_step` minus `model_step`
    rollouts: int  # how many had this as their highest staleness


class Waste(Struct):
    """The rollouts of one task that were of no use to training, for one reason."""

    task: str | None  # the dataset or environment
    reason: str  # `equal_rewards`, `truncated`, `filtered`, `aborted` or `too_stale`
    rollouts: int  # how many were of no use; one that ran in two steps counts twice
    groups: int  # how many groups they were in
    tokens: int | None  # their output tokens; null if no span gives a count
    rollout_s: float  # their own times, added up
    seconds: float  # their share of the time that the steps spent on rollouts
    share_of_task: float  # their share of the task's tokens, or of its time if they have no token counts
    share_of_run: float  # the same share of the whole run


class RunLaunches(Struct):
    """One of the runs that the answer covers."""

    run: str  # its id, as `--run` takes it
    launches: int  # how often its job was started


class Job(Struct):
    """What a Tune trial and a Train attempt have in common."""

    name: str | None  # the name of the trial, or of the Train run
    status: str  # Ray's status for it, such as `ERROR`; `RUNNING` if it has none yet
    duration_s: float | None  # how long it took; null if it has not ended
    error: str | None  # the message of the error that ended it


class Trial(Job):
    """One trial of Ray Tune."""

    trial: str | None  # Tune's id for it
    results: int  # how many results it reported
    checkpoints: int  # how many checkpoints it saved
    pauses: int  # how often it was paused
    retries: int  # how often it was started again after a failure


class TrainAttempt(Job):
    """One attempt of a Ray Train run. A restart of its workers begins another."""

    attempt: int | None  # its number within the Train run
    workers: int | None  # how many workers it had


class Report(Diagnosed):
    """The whole run: what is worth fixing, and the figures behind that."""

    events: int  # how many events were read: starts and ends of spans, and point events
    rollout_events: int  # how many of those belong to rollouts
    start_s: float | None  # the time of the first event
    end_s: float | None  # the time of the last event
    first_step: int | None  # the lowest train step
    last_step: int | None  # the highest train step
    rollouts: int  # how many there are, each counted once however often it was tried
    skipped_lines: int  # how many lines could not be used; `health.problems` says where
    runs: list[RunLaunches]  # the runs that these figures cover, the earliest first
    run: Liveness  # whether the latest launch goes on
    # how many rollouts are `completed`, `failed`, `aborted`, `cancelled`, `running` and `lost`
    totals: dict[str, int]
    stages: list[Stage]  # the times of each span name: those of rollouts first, and then by `total_s`
    errors: list[ErrorGroup]  # the 20 commonest errors, each counted where it was raised
    # for each stage that several workers ran, the slowest; the highest `ratio` first
    workers: list[SlowestWorker]
    staleness: list[Staleness]  # how old the rollouts' weights were, the freshest first
    health: Health  # what the trace itself has lost
    trials: list[Trial]  # Ray Tune's trials in the order in which they began, up to 1,000
    train_attempts: list[TrainAttempt]  # Ray Train's attempts in the same order, up to 1,000
    budget: RunBudget  # where the wall time went
    waste: list[Waste]  # the rollouts that were of no use to training, the costliest first
    engines: list[EngineLoad]  # the load of each inference engine
    gpus: list[GpuLoad]  # the load of each GPU
    gpu_memory: list[PhaseMemory]  # torch's memory in up to 50 phases, the highest first
    checked: list[str]  # what the diagnoses could look for in this trace
    not_checked: list[str]  # what they could not look for, each with what the trace lacks
