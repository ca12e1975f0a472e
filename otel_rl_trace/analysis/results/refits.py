"""Where the time of weight refits went."""

from msgspec import Struct

from otel_rl_trace.analysis.results.finding import Diagnosed


class RefitVersion(Struct):
    """All ranks' cycles of one version and backend."""

    version: str | None
    backend: str | None
    ranks: int
    cycles: int
    failed: int
    dropped: int
    open: int
    hidden_repeats: int
    time_estimated: bool
    cold_warm: str
    start_s: float
    end_s: float | None
    train_step: int | None
    bytes: int | None
    others_p50_s: float | None
    wire_gb_per_s: float | None
    attributed_share: float | None
    slowest_rank: int | None  # null, as are its host and pid, where the ranks are within noise
    slowest_host: str | None
    slowest_pid: int | None
    slowest_s: float | None
    slowest_stage: str | None
    slowest_stage_s: float | None
    phases: dict[str, float]
    trace_id: str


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
    """One stage, over the cycles that measured it."""

    backend: str | None
    cold_warm: str
    stage: str
    cycles: int
    failed: int
    p50_s: float
    p95_s: float
    max_s: float
    wire_gb_per_s: float | None


class RefitReport(Diagnosed):
    versions: list[RefitVersion]
    stages: list[RefitStage]
    notes: list[str]
