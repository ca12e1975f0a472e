"""What a run learns from, step by step. Each run of a folder, and each Tune trial, has series of its own."""

import math
from typing import NamedTuple

from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

_MAX_STEPS = 1000  # the latest


class Scored(NamedTuple):
    """What one function gave one task in one step."""

    run: int
    function: str | None  # None for the whole reward
    task: str | None
    step: int
    rollouts: int
    draws: int
    mean: float
    least: float
    most: float
    last: float  # a score from the series' latest step
    unlike_the_last: float  # the share of the draws with another score
    failed: float  # the share of the rollouts in which a call failed


class Sampled(NamedTuple):
    """One task's rollouts in one step."""

    run: int
    task: str | None
    step: int
    rollouts: int
    draws: int
    tokens: float | None  # the mean
    truncated: float  # the share


class Figure(NamedTuple):
    run: int
    figure: str
    step: int
    value: float  # the mean, which is not finite if any was not
    bad: int  # values that were not finite
    stage: str
    ranks: list[int] | None  # that had those, if not all did
    tasks: list[str] | None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value)


@once
def scores(model: TraceModel) -> list[list[Scored]]:
    rows = model.need("learning").fetch(
        Scored,
        """WITH ended AS (
            SELECT *, arg_max(score, (step, score)) OVER (PARTITION BY run, function, task) AS last
            FROM scores)
        SELECT run, function, task, step, count(*) AS rollouts, count(DISTINCT draw) AS draws,
            avg(score) AS mean, min(score) AS least, max(score) AS most, min(last) AS last,
            count(DISTINCT draw) FILTER (score <> last) / draws AS unlike_the_last,
            avg(had_error::INT) AS failed
        FROM ended GROUP BY run, function, task, step ORDER BY step""",
    )
    return [its[-_MAX_STEPS:] for its in grouped(rows, lambda row: row[:3]).values()]


def mostly_failed(steps: list[Scored]) -> bool:
    """Then the errors are the finding, and the rewards only follow from them."""
    return sum(each.failed for each in steps) >= thresholds.MOSTLY * len(steps)


@once
def samples(model: TraceModel) -> list[list[Sampled]]:
    rows = model.need("learning").fetch(
        Sampled,
        """SELECT run, task, step, count(*) AS rollouts, count(DISTINCT draw) AS draws, avg(tokens) AS tokens,
            avg(truncated::INT) AS truncated
        FROM trained GROUP BY run, task, step ORDER BY step""",
    )
    return [its[-_MAX_STEPS:] for its in grouped(rows, lambda row: row[:2]).values()]


@once
def figures(model: TraceModel) -> list[list[Figure]]:
    rows = model.need("learning").fetch(
        Figure,
        """SELECT run, figure, step, avg(value) AS value,
            count(*) FILTER (NOT isfinite(figures.value)) AS bad,
            arg_max(stage, NOT isfinite(figures.value)) AS stage,
            CASE WHEN bad < count(*) THEN
                list(DISTINCT rank) FILTER (NOT isfinite(figures.value) AND rank NOT NULL) END AS ranks,
            list(DISTINCT task) FILTER (NOT isfinite(figures.value) AND task NOT NULL) AS tasks
        FROM figures GROUP BY run, figure, step ORDER BY step""",
    )
    return list(grouped(rows, lambda row: row[:2]).values())


@once
def tasks_of(model: TraceModel, run: int) -> set[str | None]:
    return {its[0].task for its in samples(model) if its[0].run == run}


def first_step(model: TraceModel, run: int) -> int:
    return int(model.db.value("SELECT min(train_step) FROM work WHERE run_key = $run", run=run) or 0)


def reward_at_both_ends(model: TraceModel) -> tuple[float, float] | None:
    """Its mean over the first and the last quarter of the steps, if there is one run."""
    rows = [row for its in scores(model) for row in its if row.function is None]
    steps = list(grouped(sorted(rows, key=lambda row: row.step), lambda row: row.step).values())
    if len({row.run for row in rows}) != 1 or not (quarter := len(steps) // 4):
        return None
    first, last = ([row for step in part for row in step] for part in (steps[:quarter], steps[-quarter:]))
    return _mean(first), _mean(last)


def _mean(rows: list[Scored]) -> float:
    return sum(row.mean * row.rollouts for row in rows) / sum(row.rollouts for row in rows)
