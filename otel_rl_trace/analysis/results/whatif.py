"""What a step would take under one change."""

from msgspec import Struct

SCOPE_WORDS = {
    "all": "",
    "worker": " on each worker",
    "process": " in each process",
    "engine": " on each engine",
}


class SeenLimit(Struct, omit_defaults=True):
    """A limit on how many calls of a stage ran at once."""

    stage: str  # the name of the spans that are limited
    slots: int  # how many ran at once
    scope: str  # `all` if the limit is for all calls together; else for each `worker`, `process` or `engine`
    certain: bool = True  # false if it is estimated from the calls' times; left out if it is true


class StepPrediction(Struct):
    """One step of the replay."""

    launch: str | None  # the id of the start of the job in which it ran
    step: int  # the step's number
    recorded_s: float  # what it took, with any time until the next
    predicted_s: float  # what it would take with the change
    cut_off: int  # how many of its rollouts would not finish


class Prediction(Struct, kw_only=True):
    """What a step would take under one change, by a replay of the latest recorded steps."""

    change: str  # the change that was asked for, in words
    supported: bool  # whether this trace allows a prediction
    reason: str | None = None  # why it does not; the figures are then null
    recorded_s: float | None = None  # the mean time that a step took, with any time until the next
    predicted_s: float | None = None  # the mean time that it would take with the change
    speedup: float | None = None  # `recorded_s` divided by `predicted_s`
    cut_off_share: float | None = None  # the share of the rollouts that would not finish
    # over the replayed steps; negative for a loss, null if the number of GPUs is not known
    gpu_hours_saved: float | None = None
    limits: list[SeenLimit] = []  # the limits on calls at once that the replay found in the trace
    steps: list[StepPrediction] = []  # the steps that were replayed, in order
    notes: list[str] = []  # what the prediction assumes or leaves out, in sentences
