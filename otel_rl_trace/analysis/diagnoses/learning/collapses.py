"""A reward, entropy or length that has collapsed, and truncation that has jumped."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import Code, declare
from otel_rl_trace.analysis.diagnoses.learning.context import finding, in_tasks
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import joined, listed, percent
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import MIN_POINTS, Change, best_split, change_in, smoothed
from otel_rl_trace.analysis.tables import learning
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

REWARD_COLLAPSED = declare(
    "reward_collapsed",
    "learning",
    meaning="A task's reward fell four fifths of the way to its worst score, and is not recovering.",
    example="The reward collapsed from 0.75 to 0.0938 at step 12.",
    advice="Go back to a checkpoint from before that step. Read its worst rollouts, and see whether the "
    "weights or the data changed.",
)
LENGTH_COLLAPSED = declare(
    "length_collapsed",
    "learning",
    meaning="Responses have shrunk to a fifth of their length or less, and the reward did not rise.",
    example="The length of a response collapsed from 375 to 8 tokens at step 10.",
    advice="Read a short rollout. See whether stopping early gets a higher reward.",
)
ENTROPY_COLLAPSED = declare(
    "entropy_collapsed",
    "learning",
    meaning="Entropy has fallen to a tenth or less, and the reward did not rise.",
    example="Entropy collapsed from 0.984 to 0.021 at step 10.",
    advice="Go back to a checkpoint from before that step. Lower the learning rate, or raise the upper clip "
    "or the entropy bonus.",
)
TRUNCATION_JUMPED = declare(
    "truncation_jumped",
    "learning",
    meaning="The share of rollouts that are truncated rose by 30 points or more, and the reward did not "
    "rise.",
    example="Truncation rose from 0% to 64% of the rollouts at step 10.",
    advice="Read a truncated rollout. See whether the limit, the stop tokens or the template changed.",
)

_LEAD = 20  # steps before a change, since what is learnt earlier is no noise
# In the order in which one causes another.
_CODES = (LENGTH_COLLAPSED, ENTROPY_COLLAPSED, TRUNCATION_JUMPED, REWARD_COLLAPSED)


class _Collapse(NamedTuple):
    code: Code
    run: int
    task: str | None
    step: int
    subject: str
    levels: str


def collapsed_responses(model: TraceModel) -> Iterator[Finding]:
    """One finding for a run. What went first leads, and a reward that fell with them follows."""
    runs = {each.run for each in _of_responses(model)}
    return _findings(
        model, [*_of_responses(model), *(each for each in _of_rewards(model) if each.run in runs)]
    )


def collapsed_reward(model: TraceModel) -> Iterator[Finding]:
    runs = {each.run for each in _of_responses(model)}
    return _findings(model, [each for each in _of_rewards(model) if each.run not in runs])


def responses_changed(model: TraceModel, run: int, task: str | None, step: int) -> bool:
    """By that step. Then a sound reward function may well give them all one score."""
    return any(
        each.run == run and each.task in (None, task) and each.step <= step + 1
        for each in _of_responses(model)
    )


@once
def _of_responses(model: TraceModel) -> list[_Collapse]:
    return [*_of_samples(model), *_of_entropy(model)]


def _findings(model: TraceModel, found: list[_Collapse]) -> Iterator[Finding]:
    for run, its in grouped(found, lambda each: each.run).items():
        began = min(each.step for each in its)
        its.sort(key=lambda each: (max(each.step, began + 1), _CODES.index(each.code)))
        (first, *alike), *others = grouped(its, lambda each: each.code).values()
        tasks = {each.task for each in (first, *alike)}
        also = [f"{each.subject.lower()} {each.levels} at step {each.step}" for each, *_ in others]
        text = f"{first.subject}{in_tasks(model, run, tasks)} {first.levels} at step {first.step}."
        yield finding(
            model,
            first.code.name,
            joined(" ", text, f"Also, {listed(also)}." * bool(also)),
            first.code.advice,
            run=run,
            step=first.step,
            tasks=tasks,
        )


def _lasting_fall(values: Sequence[float], min_noise: float = 0) -> tuple[int, Change] | None:
    """From the level that had been reached, and with no recovery under way. The index is of its beginning."""
    if len(values) < MIN_POINTS:
        return None
    smooth = smoothed(values)
    top = max(range(len(values)), key=smooth.__getitem__)
    for start in dict.fromkeys([0, max(top - thresholds.MIN_RUN_LENGTH, 0), max(len(values) - _LEAD, 0)]):
        if (change := change_in(values[start:], falling=True, min_noise=min_noise)) is not None:
            at = start + (change.jump or best_split([-each for each in smooth[start:]], 1))
            if change_in(values[at:], thresholds.LOOSE_RISK) is None:
                return at, change._replace(
                    after=median(values[max(at, len(values) - thresholds.MIN_SAMPLES) :])
                )
    return None


@once
def _of_rewards(model: TraceModel) -> list[_Collapse]:
    return list(_fallen_rewards(model))


def _fallen_rewards(model: TraceModel) -> Iterator[_Collapse]:
    for its in learning.scores(model):
        if its[0].function is not None:
            continue
        means = [each.mean for each in its]
        spread = median(each.most - each.least for each in its)
        fall = _lasting_fall(means, spread / 4 / math.sqrt(median(each.draws for each in its)))
        if fall is not None:
            at, change = fall
            # Harder prompts take a part of the reward. A collapse leaves little above the worst score.
            floor = min(median(each.least for each in its[at:]), 0)
            lost = change.before - change.after
            is_deep = change.after - floor <= thresholds.COLLAPSE_SHARE * (change.before - floor)
            if is_deep and 2 * lost >= abs(change.before) and not learning.mostly_failed(its[at:]):
                levels = f"collapsed from {change.before:.3g} to {change.after:.3g}"
                yield _Collapse(REWARD_COLLAPSED, its[0].run, its[0].task, its[at].step, "The reward", levels)


def _of_samples(model: TraceModel) -> Iterator[_Collapse]:
    for its in learning.samples(model):
        run, task = its[0].run, its[0].task
        counted = [each for each in its if each.tokens is not None]
        fall = _lasting_fall(
            [math.log1p(max(each.tokens or 0, 0)) for each in counted], thresholds.TIMING_NOISE
        )
        if fall is not None:
            step, before, after = counted[fall[0]].step, math.expm1(fall[1].before), math.expm1(fall[1].after)
            if after <= thresholds.COLLAPSE_SHARE * before and not _has_paid(model, run, task, step):
                levels = f"collapsed from {before:,.0f} to {after:,.0f} tokens"
                yield _Collapse(LENGTH_COLLAPSED, run, task, step, "The length of a response", levels)
        noise = 0.5 / math.sqrt(median(each.draws for each in its))
        shares = [each.truncated for each in counted]
        rise = change_in(shares, scale=lambda share: math.asin(math.sqrt(share)), min_noise=noise)
        if rise is not None and rise.after - rise.before >= thresholds.TRUNCATION_JUMP:
            step = counted[rise.jump or best_split(shares, 1)].step
            if not _has_paid(model, run, task, step):
                levels = f"rose from {percent(rise.before)} to {percent(rise.after)} of the rollouts"
                yield _Collapse(TRUNCATION_JUMPED, run, task, step, "Truncation", levels)


def _of_entropy(model: TraceModel) -> Iterator[_Collapse]:
    for its in learning.figures(model):
        its = [each for each in its if each.figure == "entropy" and each.is_finite and each.value >= 0]
        fall = _lasting_fall([math.sqrt(each.value) for each in its])
        if fall is not None:
            first, before, after = its[fall[0]], fall[1].before ** 2, fall[1].after ** 2
            if after <= thresholds.ENTROPY_SHARE * before and not _has_paid(
                model, first.run, None, first.step
            ):
                levels = f"collapsed from {before:.3g} to {after:.2g}"
                yield _Collapse(ENTROPY_COLLAPSED, first.run, None, first.step, "Entropy", levels)


def _has_paid(model: TraceModel, run: int, task: str | None, step: int) -> bool:
    """Whether the reward rose with a change. A policy that learns grows surer, and longer or shorter."""
    for its in learning.scores(model):
        if (its[0].run, its[0].function) == (run, None) and task in (None, its[0].task):
            before = [each for each in its if each.step < step]
            after = [each for each in its if each.step >= step]
            if before and after:
                gain = fmean(each.mean for each in after) - fmean(each.mean for each in before)
                spread = fmean(each.most - each.least for each in before)
                draws = min(sum(each.draws for each in part) for part in (before, after))
                if gain > spread / 2 / math.sqrt(draws):
                    return True
    return False
