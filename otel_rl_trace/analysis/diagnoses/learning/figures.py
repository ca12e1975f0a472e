"""A figure that is no number, and a sampler whose weights are not the trainer's."""

import math
from collections.abc import Iterator
from itertools import takewhile
from statistics import median

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs.wording import capitalised
from otel_rl_trace.analysis.diagnoses.learning.context import finding, in_tasks
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import count_of, joined, listed
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import MIN_POINTS, change_in
from otel_rl_trace.analysis.tables import learning
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.learning import Figure
from otel_rl_trace.analysis.tables.moments import step_end_s
from otel_rl_trace.analysis.tables.trace_model import TraceModel

NOT_FINITE = declare(
    "not_finite",
    "learning",
    meaning="A loss, a reward or the gradient norm is NaN or infinite. A gradient that overflows for fewer "
    "than 3 steps in a row, as it does under loss scaling, does not count.",
    example="The loss is NaN in step 17, and in 2 later steps.",
    advice="Go back to a checkpoint from before that step. Look for an empty mask, a group whose rewards are "
    "all equal, or an overflow.",
)
SYNC_HAS_NO_EFFECT = declare(
    "sync_has_no_effect",
    "learning",
    meaning="The gap between the sampler's and the trainer's log-probabilities has gradually grown fourfold, "
    "and past 0.04. A gap that levels off under 0.15 does not count.",
    example="The sampler does not seem to get the new weights: the gap between the sampler's "
    "log-probabilities and the trainer's has grown from 0.01 to 0.49 over steps 0 to 19. The reward "
    "has not risen meanwhile.",
    advice="Check that a sync reaches every tensor and adapter, and that waking the engine does not load the "
    "old ones. If they do arrive, the two differ in precision or kernels.",
)
LOGPROB_GAP_JUMPED = declare(
    "logprob_gap_jumped",
    "learning",
    meaning="The gap between the sampler's and the trainer's log-probabilities grew fourfold, and past 0.04, "
    "at one step.",
    example="The gap between the sampler's log-probabilities and the trainer's jumped from 0.0099 to 0.4 at "
    "step 10.",
    advice="Compare the sampler's weights with the trainer's after a sync, and their precision.",
)
LOGPROB_GAP_LARGE = declare(
    "logprob_gap_large",
    "learning",
    meaning="The gap between the sampler's and the trainer's log-probabilities has been 0.3 or more from the "
    "start.",
    example="The sampler and the trainer do not run the same policy: the gap between the sampler's "
    "log-probabilities and the trainer's is 0.6 in every step.",
    advice="Compare their weights, temperature, precision and tokens on one prompt.",
)

_NAMES = {"loss": "the loss", "grad_norm": "the gradient norm", "rl.reward": "the reward"}
_GAP = "gap between the sampler's log-probabilities and the trainer's"
_ADVICE = "Go back to a checkpoint from before that step. "


def not_finite(model: TraceModel) -> Iterator[Finding]:
    """One finding for a run. The figure that went first leads, and a reward comes before its loss."""
    spoilt = [bad for its in learning.figures(model) if (bad := _spoilt(its))]
    for run, each in grouped(spoilt, lambda bad: bad[0].run).items():
        bad, *others = sorted(each, key=lambda its: (its[0].step, _order(its[0].figure)))
        first = bad[0]
        is_reward = "reward" in first.figure
        tasks = {task for figure in bad for task in figure.tasks or ()}
        ranks = listed(list(map(str, sorted(first.ranks or ()))))
        where = f" on rank {ranks}" * bool(ranks) + in_tasks(model, run, tasks)
        later = f", and in {count_of(len(bad) - 1, 'later step')}" * (len(bad) > 1)
        also = [f"{_name(its[0])} from step {its[0].step}" for its in others if "reward" not in its[0].figure]
        yield finding(
            model,
            NOT_FINITE.name,
            joined(
                " ",
                f"{capitalised(_name(first))} is "
                f"{'NaN' if math.isnan(first.value) else 'infinite'}{where} in step {first.step}{later}.",
                f"So is {listed(also)}." * bool(also),
            ),
            "Find the input that gives this value. One such reward spoils its whole group's advantages."
            if is_reward
            else _ADVICE * (first.step > learning.first_step(model, run))
            + "Look for an empty mask, a group whose rewards are all equal, or an overflow.",
            run=run,
            step=first.step,
            tasks=tasks,
            stage=first.stage,
            until_s=_finite_again_s(model, run, each),
            figure=first.figure,
            steps=len(bad),
        )


def _finite_again_s(model: TraceModel, run: int, spoilt: list[list[Figure]]) -> float | None:
    """The end of the last bad step, if each of these figures has been a number for a few steps since."""
    last = max(bad[-1].step for bad in spoilt)
    names = {bad[0].figure for bad in spoilt}
    series = [its for its in learning.figures(model) if its[0].run == run and its[0].figure in names]
    is_over = all(
        sum(each.is_finite and each.step > last for each in its) >= thresholds.MIN_RUN_LENGTH
        for its in series
    )
    return step_end_s(model, last, run=run) if is_over else None


def _name(figure: Figure) -> str:
    function = figure.figure.partition("reward.")[2]
    return f"the reward function {function}" if function else _NAMES[figure.figure]


def _order(figure: str) -> int:
    return 0 if "reward." in figure else 1 + ["rl.reward", "loss", "grad_norm"].index(figure)


def _spoilt(its: list[Figure]) -> list[Figure]:
    if its[0].figure not in _NAMES and "reward" not in its[0].figure:
        return []
    if its[0].figure != "grad_norm":
        return [each for each in its if not each.is_finite]
    # Under loss scaling, the gradient overflows at first and now and then, and that step is skipped.
    last = list(takewhile(lambda each: not each.is_finite, reversed(its)))[::-1]
    return last if len(last) >= (MIN_POINTS if len(last) == len(its) else thresholds.MIN_RUN_LENGTH) else []


def logprob_gap(model: TraceModel) -> Iterator[Finding]:
    """It grows with each step if the sampler keeps its old weights, and jumps if it gets wrong ones."""
    for its in learning.figures(model):
        its = [each for each in its if each.figure == "logprob_gap" and each.is_finite]
        values = [abs(each.value) for each in its]
        change = change_in(values, scale=math.sqrt)
        if (
            change is None
            and values
            and 2 * min(values[-thresholds.MIN_RUN_LENGTH :]) >= (top := max(values))
        ):
            change = change_in(values[: values.index(top) + 1])  # a policy far from its sampler wanders
        if change is None and len(values) >= MIN_POINTS and min(values) >= 2 * thresholds.LARGE_GAP:
            yield finding(
                model,
                LOGPROB_GAP_LARGE.name,
                f"The sampler and the trainer do not run the same policy: the {_GAP} is {median(values):.2g} "
                "in every step.",
                LOGPROB_GAP_LARGE.advice,
                run=its[0].run,
                step=its[0].step,
            )
        if change is None or change.after < max(thresholds.MIN_GAP, thresholds.GAP_RATIO * change.before):
            continue
        # One that has levelled off came with a warm-up, or with a queue of older rollouts filling.
        third = len(values) // 3
        has_levelled = sum(values[-third:]) < thresholds.PEER_RATIO * sum(values[-2 * third : -third])
        if (
            has_levelled
            and (change.jump is None or change.jump < MIN_POINTS)
            and change.after < thresholds.LARGE_GAP
        ):
            continue
        levels = f"from {change.before:.2g} to {change.after:.2g}"
        if change.jump is not None:
            first = its[change.jump]
            code, text = LOGPROB_GAP_JUMPED.name, f"The {_GAP} jumped {levels} at step {first.step}."
            advice = LOGPROB_GAP_JUMPED.advice
        else:
            usual = 2 * max(change.before, min(values))
            first = its[max(index for index, value in enumerate(values) if value <= usual)]
            code = SYNC_HAS_NO_EFFECT.name
            text = (
                f"The sampler does not seem to get the new weights: the {_GAP} has grown {levels} over steps "
                f"{first.step} to {its[-1].step}.{_of_the_reward(model, first)}"
            )
            advice = SYNC_HAS_NO_EFFECT.advice
        yield finding(
            model,
            code,
            text,
            advice,
            run=first.run,
            step=first.step,
            before=change.before,
            after=change.after,
        )


def _of_the_reward(model: TraceModel, first: Figure) -> str:
    whole = [its for its in learning.scores(model) if its[0].run == first.run and its[0].function is None]
    means = [[each.mean for each in its if each.step >= first.step] for its in whole]
    is_flat = whole and not any(change_in(each, thresholds.LOOSE_RISK) for each in means)
    return " The reward has not risen meanwhile." * bool(is_flat)
