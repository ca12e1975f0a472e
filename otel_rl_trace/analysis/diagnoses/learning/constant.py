"""A reward function that gives every rollout the same score."""

import math
import re
from collections.abc import Iterator
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.learning.collapses import responses_changed
from otel_rl_trace.analysis.diagnoses.learning.context import finding, in_tasks
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import brief, count_of, joined, listed, process_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import MIN_POINTS, change_in
from otel_rl_trace.analysis.tables import learning
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.learning import Scored
from otel_rl_trace.analysis.tables.trace_model import TraceModel

REWARD_CONSTANT = declare(
    "reward_constant",
    "learning",
    meaning="A reward function, or one worker's, has given the same score for 3 steps or more, and chance "
    "does not explain it; or it always has, for 32 prompts and 6 steps. A task that is gradually "
    "mastered does not count.",
    example="The reward has been 0 for all 256 rollouts since step 12, after a mean of 0.448. It teaches "
    "nothing, and is likely broken. At that step, reward became 100x as fast, from 100 ms.",
    advice="Call it on an answer that you know to be right, in the same thread and process as the job does.",
)

_PENALTY = re.compile("(?i)penal|overlong|repeti")  # at 0, it has had nothing to object to

_SWALLOWED = """SELECT name, mode(attr(attrs, 'rl.swallowed')), mode(attr(attrs, 'rl.swallowed_at')),
    list(DISTINCT task)
FROM selected_spans WHERE contains(attrs, '"rl.swallowed"') AND hash(run) = $run AND train_step >= $step
GROUP BY name, split_part(attr(attrs, 'rl.swallowed'), ':', 1)
HAVING count(DISTINCT coalesce(call, span)) > 1 ORDER BY count(*) DESC, 1"""

# Each worker's latest stretch of equal rewards for a task, and how often the others differed meanwhile.
_OF_WORKERS = """WITH ended AS (
    SELECT *, arg_max(score, (step, score)) OVER (PARTITION BY run, task, worker) AS last
    FROM scores WHERE function IS NULL AND worker NOT NULL AND (SELECT count(DISTINCT worker) FROM scores) > 1
), marked AS (
    SELECT *, max(step) FILTER (score <> last) OVER (PARTITION BY run, task, worker) AS differed FROM ended
), stretches AS (
    SELECT run, task, worker, min(last) AS value, min(step) AS first_step, count(*) AS rollouts,
        count(DISTINCT draw) AS draws, min(span) AS span, min(differed) NOT NULL AS is_onset
    FROM marked WHERE differed IS NULL OR step > differed GROUP BY run, task, worker
    HAVING count(DISTINCT step) >= $least AND draws >= $draws ORDER BY draws DESC LIMIT 64
)
SELECT own.run, own.task, value, first_step, own.rollouts, own.draws, own.span, is_onset,
    avg((score <> value)::INT) AS others_differ
FROM stretches own JOIN scores peer ON peer.run = own.run AND peer.task IS NOT DISTINCT FROM own.task
    AND peer.function IS NULL AND peer.worker <> own.worker AND peer.step >= first_step
GROUP BY ALL ORDER BY first_step, own.span"""


class _Stretch(NamedTuple):
    """The latest steps of a series, in which every score is the same."""

    steps: list[Scored]
    before: list[Scored]

    @property
    def first(self) -> Scored:
        return self.steps[0]


class _Swallowed(NamedTuple):
    stage: str
    error: str
    at: str
    tasks: list[str | None]


def constant_rewards(model: TraceModel) -> Iterator[Finding]:
    series = learning.scores(model)
    stretches = [
        stretch
        for its in series
        if (stretch := _stretch_of(its)) and not learning.mostly_failed(stretch.steps)
    ]
    told = set()
    for run, of_run in grouped(stretches, lambda each: each.first.run).items():
        by_function = grouped(of_run, lambda each: each.first.function)
        broken = {name: found for name, its in by_function.items() if (found := _broken(model, its))}
        if len(broken) > 1:  # the whole reward follows from its parts
            broken.pop(None, None)
        for its in broken.values():
            told.add(run)
            yield _finding(model, its)
    if series:
        yield from _on_one_worker(model, told, len(series))


def _stretch_of(its: list[Scored]) -> _Stretch | None:
    steps = list(takewhile(lambda each: not each.unlike_the_last, reversed(its)))[::-1]
    return _Stretch(steps, its[: len(its) - len(steps)]) if len(steps) >= thresholds.MIN_RUN_LENGTH else None


def _broken(model: TraceModel, its: list[_Stretch]) -> list[_Stretch]:
    """Of one function's tasks. One that always scored nothing beside others that learn is only hard."""
    first = its[0].first
    everywhere = [each for each in learning.scores(model) if each[0][:2] == first[:2]]
    if len(its) == len(everywhere) and not any(each.before for each in its):
        steps = [step for each in its for step in each.steps]
        is_long = len({each.step for each in steps}) >= MIN_POINTS
        is_long &= sum(each.draws for each in steps) >= thresholds.MIN_CONSTANT_DRAWS
        is_one = len({each.last for each in steps}) == 1
        if (
            is_long
            and is_one
            and (first.function is None or (first.last <= 0 and not _PENALTY.search(first.function)))
        ):
            return its
    broke = [each for each in its if _broke(each, len(learning.scores(model)))]
    return [each for each in its if _swallowed_in(model, each)] + [
        each for each in broke if not responses_changed(model, first.run, each.first.task, each.first.step)
    ]


def _broke(stretch: _Stretch, comparisons: int) -> bool:
    """It is no run of bad luck, and no task that has been mastered."""
    recent = stretch.before[-MIN_POINTS:]
    if len(recent) < 2:
        return False
    value = stretch.first.last
    shares = [each.unlike_the_last for each in recent]
    draws = sum(each.draws for each in recent)
    differing = sum(each.unlike_the_last * each.draws for each in recent)
    same = sum(each.draws for each in stretch.steps)
    # The chance that all the draws which differ come first, of any of the places where it could have begun.
    log_chance = _log_choose(draws, differing) - _log_choose(draws + same, differing)
    if log_chance + math.log(comparisons * len(stretch.before)) > math.log(thresholds.RISK):
        return False
    level = fmean(each.mean for each in recent[-thresholds.MIN_RUN_LENGTH :])
    if value < level:
        return True
    least = min(each.least for each in recent)
    was_rising = change_in([each.mean for each in stretch.before], thresholds.NOTABLE_SHARE) is not None
    is_far = 2 * (value - max(level, recent[-1].mean)) >= value - least and min(shares) >= thresholds.MOSTLY
    return is_far and not was_rising and len(recent) == MIN_POINTS and draws >= thresholds.MIN_CONSTANT_DRAWS


def _log_choose(count: float, chosen: float) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)


def _swallowed_in(model: TraceModel, stretch: _Stretch) -> _Swallowed | None:
    """A verifier that is sound may catch what a wrong answer raises, so one that has worked needs more."""
    is_long = sum(each.draws for each in stretch.steps) >= thresholds.MIN_CONSTANT_DRAWS
    is_suspect = is_long and not stretch.before and stretch.first.last <= 0
    return _swallowed(model, stretch.first) if is_suspect else None


def _swallowed(model: TraceModel, first: Scored) -> _Swallowed | None:
    for row in model.db.tuples(_SWALLOWED, run=first.run, step=first.step):
        found = _Swallowed(*row)
        if first.task in found.tasks and first.function in (None, found.stage.removeprefix("reward.")):
            return found
    return None


def _finding(model: TraceModel, its: list[_Stretch]) -> Finding:
    its.sort(key=lambda each: each.first.step)
    earliest = its[0]
    first = earliest.first
    its = [each for each in its if each.first.last == first.last]
    tasks = {each.first.task for each in its}
    rollouts = count_of(sum(step.rollouts for each in its for step in each.steps), "rollout")
    name = "The reward" if first.function is None else f"The reward function {first.function}"
    name += in_tasks(model, first.run, tasks)
    if earliest.before:
        mean = fmean(each.mean for each in earliest.before[-MIN_POINTS:])
        text = f"{name} has been {first.last:g} for all {rollouts} since step {first.step}"
        text += f", after a mean of {mean:.3g}."
    else:
        text = f"{name} has been {first.last:g} for every one of {rollouts}, from step {first.step} on."
    caught = next(filter(None, (_swallowed(model, each.first) for each in its)), None)
    if caught:
        text = f"{text[:-1]}: {caught.stage} swallows {brief(caught.error).rstrip('.')}, in {caught.at}."
    return finding(
        model,
        REWARD_CONSTANT.name,
        joined(" ", text, "It teaches nothing, and is likely broken." * (not caught)),
        "Fix this error, and catch only the errors that a wrong answer can cause."
        if caught
        else REWARD_CONSTANT.advice,
        run=first.run,
        step=first.step,
        tasks=tasks,
        stage=caught.stage if caught else _stage_of(model, first.function),
        is_onset=bool(earliest.before),
        function=first.function,
        value=first.last,
    )


def _stage_of(model: TraceModel, function: str | None) -> str | None:
    stages = model.db.column("SELECT DISTINCT name FROM rollout_work WHERE role = 'reward'")
    stages = [each for each in stages if function in (None, each.removeprefix("reward."))]
    return stages[0] if len(stages) == 1 else None


def _on_one_worker(model: TraceModel, told: set[int], comparisons: int) -> Iterator[Finding]:
    workers = model.db.value("SELECT count(DISTINCT worker) FROM scores")
    rows = model.db.tuples(_OF_WORKERS, least=thresholds.MIN_RUN_LENGTH, draws=thresholds.MIN_SAMPLES)
    # Any step could have begun it, so the risk is squared.
    limit = thresholds.RISK**2 / max(workers * comparisons, 1)
    rows = [row for row in rows if row[0] not in told and (1 - row[-1]) ** row[5] < limit]
    for run, its in grouped(rows, lambda row: row[0]).items():
        places = model.db.tuples(
            """SELECT DISTINCT name, actor, host, pid, coalesce(worker_rank, process_rank) FROM selected_spans
            WHERE span IN (SELECT unnest($spans::UBIGINT[])) ORDER BY ALL""",
            spans=[row[6] for row in its],
        )
        _, _, value, step, _, _, _, is_onset, _ = its[0]
        found = finding(
            model,
            REWARD_CONSTANT.name,
            f"Every reward from {listed([process_name(*place[1:]) for place in places])} has been {value:g} "
            "since "
            f"step {step}, for {count_of(sum(row[4] for row in its), 'rollout')}, while those from other "
            "workers vary.",
            "Look at what that worker lacks or has lost, such as a sandbox, a package or a model.",
            run=run,
            step=step,
            is_onset=is_onset,
            value=value,
        )
        found.culprits = [
            Culprit(stage=stage, host=host, pid=pid, rank=rank, step=step)
            for stage, _, host, pid, rank in places[:MOST_NAMED]
        ]
        yield found
