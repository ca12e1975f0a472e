"""The parts of the time budget that could be won back."""

from collections import Counter
from collections.abc import Iterator

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.budget import Stretch, ended_stretches
from otel_rl_trace.analysis.results.finding import Culprit, Finding, Severity
from otel_rl_trace.analysis.results.phrases import count_of, percent, seconds
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.trace_model import TraceModel, subjects

COSTLY_WEIGHT_SYNC = declare(
    "costly_weight_sync",
    "refit",
    meaning="The run waits for weight syncs for 10% of its time or more. It is a warning from 25% and 2 s, "
    "not counting the first sync, unless a slow rank or version explains it.",
    example="Weight syncs held the run up for 60.0 s, 50% of its time. 100% of that was at step 4.",
    advice="`refit` shows the slow stage and rank. Sync less often, or without pausing generation.",
)
COSTLY_CHECKPOINTS = declare(
    "costly_checkpoints",
    "slow",
    meaning="The run waits for checkpoints for 10% of its time or more. It is a warning from 25% and 2 s. A "
    "single save as the job ends is only info.",
    example="Checkpoints held the run up for 30.0 s, 33% of its time.",
    advice="Save less often, or copy the state to memory and write it in the background.",
)
COSTLY_VALIDATION = declare(
    "costly_validation",
    "time",
    meaning="The run waits for validation for 10% of its time or more. It is always info.",
    example="Validation held the run up for 10.0 s, 50% of its time.",
    advice="Validate less often, on fewer prompts, or from checkpoints in a job of its own.",
)
LONG_TAIL = declare(
    "long_tail",
    "time",
    meaning="Steps spend 10% of their time or more waiting for their slowest 5% of rollouts. It is always "
    "info.",
    example="Steps spent 64% of their time waiting for their slowest 5% of rollouts.",
    advice="Limit a rollout's length, or start more than a step needs and go on without the last. `whatif "
    "--time-limit` and `whatif --drop-slowest` say what that would gain.",
)
UNTRACED_TIME = declare(
    "untraced_time",
    "time",
    meaning="No span covers 10% or more of the run. It is always info.",
    example="No span accounts for 10.0 s, 100% of the run, mostly inside steps.",
    advice="Put trace_step around the whole step, and a span around each thing that it does.",
)
IDLE_TRAINERS = declare(
    "idle_trainers",
    "time",
    meaning="Training and generation take turns, and the trainers are idle for half the time or more. It is "
    "always info.",
    example="Trainers were idle 80% of the time, and generators 40%: taking turns cost 5.00 s in 5 steps.",
    advice="If they have GPUs of their own, generate the next step's rollouts while this one trains, which "
    "makes them one step staler. `whatif --overlap` gives the step time.",
)


def long_tail(model: TraceModel) -> Iterator[Finding]:
    """Steps that wait long for their last few rollouts. Lengths vary in any run, so it is never a warning."""
    ended = [stretch.budget for stretch in ended_stretches(model)[0] if stretch.step is not None]
    all_s = sum(budget.wall_s for budget in ended)
    tail_s = sum(budget.parts["tail"] for budget in ended)
    if not all_s or tail_s < thresholds.NOTABLE_SHARE * all_s:
        return
    share = tail_s / all_s
    yield Finding(
        code=LONG_TAIL.name,
        severity="info",
        text=f"Steps spent {percent(share)} of their time waiting for their slowest 5% of rollouts.",
        advice=LONG_TAIL.advice,
        seconds=tail_s,
        evidence={"share": share, "steps": len(ended)},
    )


def costly_checkpoints(model: TraceModel) -> Iterator[Finding]:
    """Checkpoints that the run stands still for."""
    ended, _ = ended_stretches(model)
    saves = Counter(each.launch for each in ended for _ in range(each.saves))
    if max(saves.values(), default=0) > 1:
        advice = COSTLY_CHECKPOINTS.advice
        return _costly(model, "checkpoint", COSTLY_CHECKPOINTS.name, "Checkpoints", advice, "warning")
    # One that is saved as a job ends or is preempted is paid once, however long the run.
    last = {each.launch: each for each in ended if each.step is not None}
    went_on = any(each.saves and _step_of(each) != _step_of(last.get(each.launch, each)) for each in ended)
    what = "A single checkpoint" if saves.total() == 1 else "One checkpoint in each launch"
    advice = "To make a save quicker, check the storage, or write each rank's part side by side."
    return _costly(
        model, "checkpoint", COSTLY_CHECKPOINTS.name, what, advice, "warning" if went_on else "info"
    )


def costly_weight_sync(model: TraceModel) -> Iterator[Finding]:
    """Refits that the run stands still for."""
    is_traced = "refit" in subjects(model)
    advice = (
        "`refit` shows the slow stage and rank." if is_traced else "Send weights in fewer, larger buckets."
    )
    advice += " Sync less often, or without pausing generation."
    return _costly(model, "weight_sync", COSTLY_WEIGHT_SYNC.name, "Weight syncs", advice, "warning")


def costly_validation(model: TraceModel) -> Iterator[Finding]:
    """Validation that the run stands still for. That may well be meant, so it is never a warning."""
    advice = COSTLY_VALIDATION.advice
    return _costly(model, "validation", COSTLY_VALIDATION.name, "Validation", advice, "info")


def _costly(
    model: TraceModel, part: str, code: str, what: str, advice: str, most: Severity
) -> Iterator[Finding]:
    ended, wall_s = ended_stretches(model)
    cost_s = sum(stretch.budget.parts[part] for stretch in ended)
    if not cost_s or cost_s < thresholds.NOTABLE_SHARE * wall_s:
        return
    share = cost_s / wall_s
    text = f"{what} held the run up for {seconds(cost_s)}, {percent(share)} of its time."
    stages: Counter[str] = Counter()
    for stretch in ended:
        stages.update(stretch.budget.stages.get(part, {}))
    stage = max(stages, key=stages.__getitem__, default=None)
    worst = max(ended, key=lambda stretch: stretch.budget.parts[part])
    worst_s = worst.budget.parts[part]
    step = _step_of(worst)
    if worst_s <= thresholds.MOSTLY * cost_s:
        step = None
    if step is not None:
        text += f" {percent(worst_s / cost_s)} of that was at step {step}."
    recurring_s = sum(each.budget.parts[part] for each in ended if not _is_start_up(each, ended, part))
    # A trace that has nothing else, such as one of refits alone, does not show the whole run.
    shows_work = any(each.budget.peak_concurrency or each.budget.parts["training"] for each in ended)
    is_wasteful = shows_work and recurring_s >= max(thresholds.WASTEFUL_SHARE * wall_s, thresholds.WASTEFUL_S)
    yield Finding(
        code=code,
        severity=most if is_wasteful else "info",
        text=text,
        advice=advice,
        seconds=cost_s,
        evidence={"share": share, "longest_s": worst_s, "stages": dict(stages)},
        culprits=[] if stage is None else [Culprit(stage=stage, step=step)],
    )


def _step_of(stretch: Stretch) -> int | None:
    return stretch.after_step if stretch.step is None else stretch.step


def _is_start_up(stretch: Stretch, ended: list[Stretch], part: str) -> bool:
    """What comes before the first step is paid once, and so is the first weight sync, which connects."""
    first = next((each.step for each in ended if each.step is not None), None)
    if first is None:
        return part == "weight_sync"
    return _step_of(stretch) is None or (part == "weight_sync" and _step_of(stretch) == first)


def untraced_time(model: TraceModel) -> Iterator[Finding]:
    """Time that no span accounts for, inside the steps and between them."""
    ended, wall_s = ended_stretches(model)
    inside_s = sum(stretch.budget.parts["untraced"] for stretch in ended if stretch.step is not None)
    outside_s = sum(stretch.budget.parts["untraced"] for stretch in ended if stretch.step is None)
    cost_s = inside_s + outside_s
    if not cost_s or cost_s < thresholds.NOTABLE_SHARE * wall_s or all(each.step is None for each in ended):
        return
    share = cost_s / wall_s
    where = "inside steps" if inside_s > outside_s else "between steps"
    yield Finding(
        code=UNTRACED_TIME.name,
        severity="info",
        text=f"No span accounts for {seconds(cost_s)}, {percent(share)} of the run, mostly {where}.",
        advice=UNTRACED_TIME.advice,
        seconds=cost_s,
        evidence={"share": share, "inside_steps_s": inside_s, "between_steps_s": outside_s},
    )


def idle_trainers(model: TraceModel) -> Iterator[Finding]:
    """Trainers and generators that take turns. It costs what running them side by side would win."""
    ended, wall_s = ended_stretches(model)
    steps = [stretch.budget for stretch in ended if stretch.step is not None]
    cost_s = 0.0
    for step in steps:
        rollouts_s = sum(step.parts[part] for part in ("generating", "queued", "tools", "reward", "tail"))
        cost_s += min(step.training_alone_s, rollouts_s)
    if len(steps) < 2 or not cost_s or cost_s < thresholds.NOTABLE_SHARE * wall_s:
        return
    trainers = _idle_s(ended, "trainer_idle_share") / wall_s
    generators = _idle_s(ended, "generator_idle_share") / wall_s
    if 2 * trainers < 1 or not generators:
        return
    yield Finding(
        code=IDLE_TRAINERS.name,
        severity="info",
        text=f"Trainers were idle {percent(trainers)} of the time, and generators {percent(generators)}: "
        f"taking turns cost {seconds(cost_s)} in {count_of(len(steps), 'step')}.",
        advice=IDLE_TRAINERS.advice,
        seconds=cost_s,
        evidence={"trainer_idle_share": trainers, "generator_idle_share": generators},
    )


def _idle_s(stretches: list[Stretch], share: str) -> float:
    return sum((getattr(stretch.budget, share) or 0) * stretch.budget.wall_s for stretch in stretches)
