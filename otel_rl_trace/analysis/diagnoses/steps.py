"""What the steps spent their time on."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median

from otel_rl_trace.analysis.diagnoses.aborts import restarts
from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.budget import step_budgets
from otel_rl_trace.analysis.graph.critical_path import UNTRACED
from otel_rl_trace.analysis.graph.steps import slowest, steps
from otel_rl_trace.analysis.graph.victims import victims
from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import percent, rollout_name, seconds, stage_name
from otel_rl_trace.analysis.results.steps import Step
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.trace_model import TraceModel

EXPOSED_STAGE = declare(
    "exposed_stage",
    "time",
    meaning="The stage without which the steps would have ended soonest. Only `steps` gives it, and it is "
    "always info.",
    example="verifier held the steps up most: they waited 60.0 s for it, 64% of step time.",
    advice="Making this stage faster, or running it beside the others, shortens the steps most.",
)
SLOWEST_STEP = declare(
    "slowest_step",
    "time",
    meaning="The step that is furthest above the usual time, and the stage in which it differs most. Only "
    "`steps` gives it, and it is always info.",
    example="The slowest step, 2, took 70.0 s, against a usual 14.0 s. Its last rollout was math:17, with "
    "60.0 s in verifier.",
    advice="`steps --step` gives that step's critical path, and `show` a rollout's spans.",
)


def exposed_stage(model: TraceModel) -> Iterator[Finding]:
    """The stage without which the steps would have ended soonest."""
    ended, all_s = _ended(model)
    costs: dict[str, float] = defaultdict(float)
    causes = _causes(model)
    for step in ended:
        for stage, cost_s in step.exposed.items():
            costs[causes.get(stage, stage)] += cost_s
    if not (costs and all_s):
        return
    # Work that a refit made a stage do twice is the refit's to answer for.
    again = restarts(model)
    if again.is_likely:
        costs[again.retries[0].stage] = max(costs[again.retries[0].stage] - again.seconds, 0)
    stage, cost_s = max(costs.items(), key=lambda cost: cost[1])
    share = cost_s / all_s
    yield Finding(
        code=EXPOSED_STAGE.name,
        severity="info",
        impact="none",
        text=f"{stage_name(stage, opens=True)} held the steps up most: they waited {seconds(cost_s)} for it, "
        f"{percent(share)} of step time.",
        advice=EXPOSED_STAGE.advice,
        seconds=cost_s,
        evidence={"share": share, "steps": len(ended)},
        culprits=[Culprit(stage=stage)],
    )


def slowest_step(model: TraceModel) -> Iterator[Finding]:
    """The step that held the run up longest, open or not, and the stage in which it differs most."""
    if not any(step.duration_s for step in steps(model)):
        return
    worst, extra_s = slowest(steps(model))
    ended, _ = _ended(model)
    usual_s = median(step.duration_s for step in ended or [worst])
    others = [step for step in ended if step is not worst]
    if len(others) > 1 and extra_s < thresholds.SLACK_SHARE * usual_s:
        return
    stage, stage_s, usual_stage_s = _furthest_above_usual(model, worst, others, extra_s)
    took = "has been open for" if worst.open else "took"
    text = f"The slowest step, {worst.step}, {took} {seconds(worst.duration_s)}"
    if others:
        text += f", against a usual {seconds(usual_s)}"
    reason, culprit = _reason(model, worst, stage, stage_s, usual_stage_s)
    yield Finding(
        code=SLOWEST_STEP.name,
        severity="info",
        impact="none",
        text=f"{text}. {reason}.",
        advice=SLOWEST_STEP.advice,
        seconds=extra_s,
        evidence={
            "own_s": worst.own_s,
            "duration_s": worst.duration_s,
            "usual_s": usual_s,
            "open": worst.open,
            "stage_s": stage_s,
            "usual_stage_s": usual_stage_s,
            "straggler": worst.straggler,
        },
        culprits=[culprit],
        since_s=worst.start_s,
        until_s=None if worst.open else worst.end_s,
    )


def _reason(model: TraceModel, step: Step, stage: str, stage_s: float, usual_s: float) -> tuple[str, Culprit]:
    """Why the step spent `stage_s` in this stage, and whose doing that was."""
    spent = f"It spent {seconds(stage_s)} in {stage_name(stage)}"
    if cause := _causes(model).get(stage):
        return f"{spent}, which was waiting for {cause}", Culprit(stage=cause, step=step.step)
    culprit = Culprit(stage=stage, step=step.step)
    last = step.straggler
    if last is None or stage not in last.stages or last.stages[stage] < (stage_s - usual_s) / 2:
        return f"{spent}, which usually takes {seconds(usual_s)}" if usual_s else spent, culprit
    again = restarts(model)
    for retry in again.retries if again.is_likely else []:
        if retry.stage == stage and retry.step == step.step and last.rollout in (retry.rollout, None):
            reason = f"Refit {retry.version} aborted its last rollout, which started again"
            return reason, Culprit(version=retry.version, step=step.step)
    if last.rollout is None:
        return f"{spent}, in one call for {last.tied:,} rollouts", culprit
    culprit.rollout = last.rollout
    spent = f"{seconds(last.stages[stage])} in {stage_name(stage)}"
    return f"Its last rollout was {rollout_name(last.rollout)}, with {spent}", culprit


def _furthest_above_usual(
    model: TraceModel, worst: Step, others: list[Step], extra_s: float
) -> tuple[str, float, float]:
    """The stage that is furthest above its usual time: its name, its time, and the usual one."""

    def furthest(times_of: Callable[[Step], dict[str, float]]) -> tuple[str, float, float]:
        usual = [times_of(step) for step in others] or [{}]
        found = [
            (stage, stage_s, median(times.get(stage, 0) for times in usual))
            for stage, stage_s in times_of(worst).items()
        ]
        return max(found, key=lambda each: each[1] - each[2], default=(UNTRACED, 0, 0))

    # Rollouts that stand still for a refit are on the path, but only suffer from it.
    syncs = {key: budget.stages.get("weight_sync", {}) for key, budget in step_budgets(model).items()}
    pause = furthest(lambda step: syncs.get((step.launch, step.step), {}))
    if pause[1] - pause[2] > extra_s / 2 > 0:
        return pause
    return furthest(lambda step: step.duration_by_stage)


def _causes(model: TraceModel) -> dict[str, str]:
    """For each stage that only waits for a slot or for its event loop, the stage that has it."""
    return {stage: victim.cause for stage, victim in victims(model).items() if victim.cause != stage}


def _ended(model: TraceModel) -> tuple[list[Step], float]:
    """The steps that have ended, and the time that they took together."""
    ended = [step for step in steps(model) if not step.open]
    return ended, max(sum(step.own_s for step in ended), 0)
