"""Where the time of weight refits went."""

from msgspec import Struct

from otel_rl_trace.analysis.results.finding import Diagnosed


class RefitVersion(Struct):
    """One refit: all ranks' cycles of one version and backend. A cycle is one rank's try."""

    version: str | None  # the version of the weights
    backend: str | None  # what moved the weights, as its recorder names it
    ranks: int  # how many ranks took part
    cycles: int  # how many tries they made in all
    failed: int  # how many of those ended with an error or were cancelled
    dropped: int  # how many were given up without being finished
    open: int  # how many have not ended
    hidden_repeats: int  # about how many records of an imported log Ray's deduplication hid
    time_estimated: bool  # whether an imported record had no timestamp; durations are still exact
    cold_warm: str  # `cold` if the cycles had to set up connections, `warm` if not; or `mixed` or `unknown`
    start_s: float  # when the first cycle began
    end_s: float | None  # when the last finished cycle ended
    train_step: int | None  # the step in which it ran
    bytes: int | None  # how much all cycles transferred together
    # the median time of the cycles other than the slowest, without their waits for other ranks
    others_p50_s: float | None
    wire_gb_per_s: float | None  # the median rate of a cycle's transfer, in GB a second
    attributed_share: float | None  # the share of the cycles' time that is in a named stage
    slowest_rank: int | None  # the rank that took longest; null if it is not clearly slower than the others
    slowest_host: str | None  # that rank's machine; null in the same case
    slowest_pid: int | None  # that rank's process id; null in the same case
    slowest_s: float | None  # the time of the slowest cycle, so far if it is open
    # the stage in which that cycle is open, or is furthest behind the others, or else its longest
    slowest_stage: str | None
    slowest_stage_s: float | None  # that cycle's time in this stage
    phases: dict[str, float]  # the longest time of each phase around the refit, such as `drain`
    trace_id: str  # its OpenTelemetry trace id


class RefitCycle(Struct):
    """One rank's try at one version."""

    rank: int | None
    host: str | None
    pid: int | None
    attempt: int
    outcome: str
    duration_s: float | None
    unattributed_s: float | None
    wire_gb_per_s: float | None
    stages: dict[str, float] | None
    waited_s: float  # of its duration, in a barrier, an all-reduce or an all-gather


class RefitStage(Struct):
    """One stage of refits, over the cycles that measured it."""

    backend: str | None  # what moved the weights, as its recorder names it
    cold_warm: str  # whether these cycles had to set up connections: `cold`, `warm` or `unknown`
    stage: str  # its name, such as `wire_transfer`
    cycles: int  # how many cycles measured it
    failed: int  # in how many of those it failed or was cancelled
    p50_s: float  # its median time in a cycle
    p95_s: float  # the 95th percentile of that time
    max_s: float  # its longest time in a cycle
    wire_gb_per_s: float | None  # the median rate in GB a second; only for `wire_transfer`


class RefitReport(Diagnosed):
    """Which rank and which stage cost each refit its time."""

    versions: list[RefitVersion]  # each refit, in the order in which they began
    stages: list[RefitStage]  # each stage, with backends, and cold and warm cycles, kept apart
    notes: list[str]  # sentences on what the trace lacks
