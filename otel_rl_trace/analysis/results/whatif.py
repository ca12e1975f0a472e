"""What a step would take under one change. docs/budget.md says how it is worked out."""

from msgspec import Struct

SCOPE_WORDS = {
    "all": "",
    "worker": " on each worker",
    "process": " in each process",
    "engine": " on each engine",
}


class SeenLimit(Struct, omit_defaults=True):
    """A limit on how many calls of a stage ran at once."""

    stage: str
    slots: int
    scope: str  # "all", or for each "worker" or "process"
    certain: bool = True  # given only as false, for an estimate from the calls' times


class StepPrediction(Struct):
    launch: str | None
    step: int
    recorded_s: float
    predicted_s: float
    cut_off: int  # rollouts


class Prediction(Struct, kw_only=True):
    """Times are means for one step, with any time until the next. Without support, `reason` says why."""

    change: str
    supported: bool
    reason: str | None = None
    recorded_s: float | None = None
    predicted_s: float | None = None
    speedup: float | None = None
    cut_off_share: float | None = None  # of the rollouts
    gpu_hours_saved: float | None = None  # over the replayed steps
    limits: list[SeenLimit] = []
    steps: list[StepPrediction] = []
    notes: list[str] = []
