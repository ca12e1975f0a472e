"""What a step would take under one change."""

from statistics import fmean

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.graph.budget import gpu_count
from otel_rl_trace.analysis.graph.replay.changes import (
    Change,
    Concurrency,
    DropSlowest,
    Faster,
    Overlap,
    TimeLimit,
)
from otel_rl_trace.analysis.graph.replay.recording import Unsupported, recording
from otel_rl_trace.analysis.results.phrases import count_of
from otel_rl_trace.analysis.results.whatif import Prediction, SeenLimit, StepPrediction
from otel_rl_trace.analysis.tables.trace_model import TraceModel


def one_change(
    faster: tuple[str, float] | None = None,
    time_limit_s: float | None = None,
    drop_slowest: float | None = None,
    concurrency: int | tuple[str, int] | None = None,
    overlap: bool = False,
) -> Change:
    """The one of these that is given."""
    changes: list[Change] = []
    if faster is not None:
        changes.append(Faster(*faster))
    if time_limit_s is not None:
        changes.append(TimeLimit(time_limit_s))
    if drop_slowest is not None:
        changes.append(DropSlowest(drop_slowest))
    if isinstance(concurrency, tuple):
        changes.append(Concurrency(stage=concurrency[0], slots=concurrency[1]))
    elif concurrency is not None:
        changes.append(Concurrency(concurrency))
    if overlap:
        changes.append(Overlap())
    if len(changes) != 1:
        raise InputError(
            "give one change: --faster, --time-limit, --drop-slowest, --concurrency or --overlap"
        )
    return changes[0]


def whatif(model: TraceModel, change: Change, gpus: float | None = None) -> Prediction:
    gpus = gpu_count(model, gpus)
    if model.selection.task is not None:
        raise InputError("a replay needs all of a step's rollouts, so it takes no filter on tasks")
    try:
        found = recording(model)
        outcomes, notes = change.replay(model, found)
    except Unsupported as reason:
        return Prediction(change=str(change), supported=False, reason=str(reason))
    steps = [
        StepPrediction(step.window.launch, step.window.step or 0, step.took_s, *outcome)
        for step, outcome in zip(found.steps, outcomes, strict=True)
    ]
    recorded_s = fmean(step.recorded_s for step in steps)
    predicted_s = fmean(step.predicted_s for step in steps)
    if found.left_out:
        notes.append(
            f"It leaves out {count_of(found.left_out, 'step')}: the oldest, or with rollouts not waited for."
        )
    prediction = Prediction(
        change=str(change),
        supported=True,
        recorded_s=recorded_s,
        predicted_s=predicted_s,
        speedup=recorded_s / predicted_s if predicted_s else None,
        cut_off_share=sum(step.cut_off for step in steps)
        / max(sum(step.rollouts for step in found.steps), 1),
        limits=[
            SeenLimit(pool.stage, pool.slots, pool.scope, certain=pool.is_measured or not pool.inside)
            for pool in found.pools.values()
            if pool.pinned
        ],
        steps=steps,
        notes=notes,
    )
    if gpus is not None:
        prediction.gpu_hours_saved = gpus * len(steps) * (recorded_s - predicted_s) / 3600
    return prediction
