"""What the steps that have ended spent their time on."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from otel_rl_trace.analysis.model.steps import refit_overlaps, steps
from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, percent, seconds
from otel_rl_trace.analysis.results.steps import Step

_LONG_TAIL_SHARE = 0.1


def exposed_stage(model: TraceModel) -> Iterator[Finding]:
    """The stage without which the steps would have ended soonest."""
    ended, all_s = _ended(model)
    costs: dict[str, float] = defaultdict(float)
    for step in ended:
        for stage, cost_s in step.exposed.items():
            costs[stage] += cost_s
    if not (costs and all_s):
        return
    stage, cost_s = max(costs.items(), key=lambda cost: cost[1])
    share = cost_s / all_s
    yield Finding(
        code="exposed_stage",
        severity="info",
        text=f"{stage} held the steps up most: {seconds(cost_s)} exposed, {percent(share)} of step time.",
        advice="Making this stage faster, or running it beside the others, shortens the steps most.",
        seconds=cost_s,
        evidence={"share": share, "steps": len(ended)},
        culprits=[Culprit(stage=stage)],
    )


def long_tail(model: TraceModel) -> Iterator[Finding]:
    """Steps that wait long for their last few rollouts."""
    ended, all_s = _ended(model)
    tail_s = sum(step.tail_s or 0 for step in ended)
    if not all_s or tail_s < _LONG_TAIL_SHARE * all_s:
        return
    share = tail_s / all_s
    yield Finding(
        code="long_tail",
        severity="info",
        text=f"Steps spent {percent(share)} of their time waiting for their slowest 5% of rollouts.",
        advice="Limit a rollout's length, or start more than a step needs and go on without the last.",
        seconds=tail_s,
        evidence={"share": share, "steps": len(ended)},
    )


def slowest_step(model: TraceModel) -> Iterator[Finding]:
    """The step that added most time to the run, and the rollout that it waited for."""
    ended, all_s = _ended(model)
    if not all_s:
        return
    slowest = max(ended, key=lambda step: step.own_s)
    last = slowest.straggler
    if last is None or last.stage_s is None:
        return
    usual_s = median(step.own_s for step in ended)
    yield Finding(
        code="slowest_step",
        severity="info",
        text=f"The slowest step, {slowest.step}, took {seconds(slowest.duration_s)}. "
        f"Its last rollout was {last.rollout}, with {seconds(last.stage_s)} in {last.stage}.",
        advice="`steps --step` gives that step's critical path, and `show` that rollout's spans.",
        seconds=slowest.own_s - usual_s,
        evidence={"own_s": slowest.own_s, "usual_s": usual_s, "straggler": last},
        culprits=[Culprit(rollout=last.rollout, stage=last.stage, step=slowest.step)],
    )


def aborted_by_refits(model: TraceModel) -> Iterator[Finding]:
    """Rollouts that were cut short so that weights could be loaded."""
    refits = [refit for refit in refit_overlaps(model) if refit.aborted]
    if not refits:
        return
    aborted = sum(refit.aborted for refit in refits)
    resumed = sum(refit.resumed for refit in refits)
    worst = max(refits, key=lambda refit: refit.aborted)
    yield Finding(
        code="aborted_by_refits",
        severity="info",
        text=f"Refits aborted {count_of(aborted, 'rollout')}, of which {resumed:,} resumed.",
        advice="The tokens of those that do not resume are wasted. Resume them, or drain before a refit.",
        evidence={"aborted": aborted, "resumed": resumed, "worst": worst},
        culprits=[Culprit(version=worst.version, step=worst.step)],
    )


def _ended(model: TraceModel) -> tuple[list[Step], float]:
    """The steps that have ended, and the time that they took together."""
    ended = [step for step in steps(model) if not step.open]
    return ended, max(sum(step.own_s for step in ended), 0)
