"""What got worse over the run: a stage's time, a process's memory, or how often a stage fails."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from otel_rl_trace.analysis.model.calls import (
    calls_of,
    grouped,
    idle_times,
    saved_in_steps,
    stage_loads,
    units,
    wall_s,
)
from otel_rl_trace.analysis.model.chance import RISK
from otel_rl_trace.analysis.model.series import FEWEST_STEPS, Rise, ends, rise_in, smoothed
from otel_rl_trace.analysis.model.trace_model import TraceModel, once
from otel_rl_trace.analysis.model.workers import uneven_stages

_LEAST_WALL_SHARE = 0.03
_EXPLAINED = 0.7
_STANDS_APART = 1.25
_LEAST_MEMORY_BYTES = 64e6
_LEAST_MEMORY_RATIO = 1.25
_FEWEST_BEATS = 6
_FEWEST_ERRORS = 5
_MORE_ERRORS = 5


class StageChange(NamedTuple):
    """A stage that takes longer than it did."""

    stage: str
    jumped: bool
    from_step: int  # where it jumped, or else the first step
    last_step: int
    before_s: float
    after_s: float
    step_before_s: float
    step_after_s: float
    token_ratio: float | None
    rank: int | None  # if only one rank's grew
    chance: float
    seconds: float

    @property
    def tokens_explain(self) -> bool:
        ratio = self.after_s / self.before_s
        return self.token_ratio is not None and self.token_ratio >= ratio**_EXPLAINED


class _Point(NamedTuple):
    """One stage in one step."""

    job: int
    stage: str
    of_rollouts: bool
    may_wait: bool  # for another stage
    step_key: int
    step: int
    step_s: float
    took_s: float
    tokens: float | None
    rank: int | None  # the one that took far longer than the rest


@once
def stage_changes(model: TraceModel) -> list[StageChange]:
    """The costliest first. Stages that only wait for another are left out if some other has changed."""
    series = grouped(_points(model), lambda point: (point.job, point.stage))
    series = {key: points for key, points in series.items() if len(points) >= FEWEST_STEPS}
    found = []
    for points in series.values():
        rise = rise_in([point.took_s for point in points])
        if rise is not None and rise.chance * len(series) < RISK:
            change = _change(model, points, rise)
            if change.seconds >= _LEAST_WALL_SHARE * sum(point.step_s for point in points):
                found.append((points[0].may_wait, change))
    causes = [change for may_wait, change in found if not may_wait]
    return sorted(causes or [change for _, change in found], key=lambda change: -change.seconds)


def _points(model: TraceModel) -> list[_Point]:
    """A rollouts' stage by its mean call, as if the mix of tasks were steady; a phase by its slowest rank."""
    slow = [
        [stage.stage, *map(str, each.worker.key)] for stage in uneven_stages(model) for each in stage.slow
    ]
    generating = max(stage_loads(model), key=lambda load: load.tokens or 0, default=None)
    rows = model.need("cells").tuples(
        f"""WITH counted AS MATERIALIZED (
            FROM cells WHERE train_step IS NOT NULL AND NOT list_contains($slow::VARCHAR[][],
                [name, coalesce(writer, 'None'), coalesce(worker_rank::VARCHAR, 'None')])
        ), steps AS (
            SELECT step_key, min(train_step) AS step, min(job) AS job,
                max(end_s) - min(start_s) AS step_s, sum(tokens) FILTER (name = $generating) AS step_tokens,
                step_tokens / sum(calls) FILTER (name = $generating) AS call_tokens,
                min(start_s) FILTER (subject IS NULL) AS rollouts_from_s,
                max(end_s) FILTER (subject IS NULL) AS rollouts_to_s,
                min(start_s) FILTER (subject = 'refit') AS refit_from_s,
                max(end_s) FILTER (subject = 'refit') AS refit_to_s
            FROM counted GROUP BY step_key
        ), of_tasks AS (
            SELECT *, sum(work_s) OVER task / sum(calls) OVER task AS task_s,
                sum(work_s) OVER stage / sum(calls) OVER stage AS stage_s
            FROM counted WHERE subject IS NULL
            WINDOW task AS (PARTITION BY job, name, task), stage AS (PARTITION BY job, name)
        ), of_stages AS (
            SELECT name, step_key, true AS of_rollouts, 2 * sum(with_kids) > sum(calls) AS has_kids,
                coalesce(min(stage_s) * sum(work_s) / nullif(sum(calls * task_s), 0), 0) AS took_s,
                sum(tokens) / sum(calls) AS tokens, NULL AS rank
            FROM of_tasks GROUP BY name, step_key
            UNION ALL
            SELECT name, step_key, false, bool_or(with_kids > 0 OR name = 'train.step'), max(own_s), NULL,
                CASE WHEN max(own_s) > {_STANDS_APART} * max(own_s, 2)[2]
                    THEN arg_max_null(coalesce(worker_rank, process_rank), own_s) END
            FROM (
                -- Rollouts and refits are traces of their own, so a phase around them has them as self time.
                SELECT *, greatest(work_s - CASE WHEN subject = 'step' THEN
                    inside(start_s, end_s, rollouts_from_s, rollouts_to_s)
                    + inside(start_s, end_s, refit_from_s, refit_to_s) ELSE 0 END, 0) AS own_s
                FROM counted JOIN steps USING (step_key) WHERE subject IN ('step', 'refit')
            ) LEFT JOIN writers USING (writer) GROUP BY name, step_key
        )
        SELECT job, name, of_rollouts, has_kids OR is_a_wait(name), step_key, step, step_s, took_s,
            coalesce(tokens, CASE WHEN of_rollouts THEN call_tokens ELSE step_tokens END), rank
        FROM of_stages JOIN steps USING (step_key) ORDER BY step, name""",
        slow=slow,
        generating=generating and generating.stage,
    )
    return [_Point(*row) for row in rows]


def _change(model: TraceModel, points: list[_Point], rise: Rise) -> StageChange:
    since = rise.jump or 0
    step_times = [point.step_s for point in points]
    step_before_s, step_after_s = ends(step_times, rise.jump)
    levels = smoothed([point.took_s for point in points])
    if points[0].of_rollouts:
        needless = {
            point.step_key: 1 - rise.before / max(level, rise.before / 2)
            for point, level in zip(points[since:], levels[since:], strict=True)
        }
        steps_grew_s = sum(took_s - step_before_s for took_s in smoothed(step_times)[since:])
        seconds = _cost_in_rollouts_s(model, points[0].stage, needless, steps_grew_s)
    else:
        seconds = sum(level - rise.before for level in levels[since:])
    token_ratio = None
    if all(point.tokens for point in points):
        tokens_before, tokens_after = ends([point.tokens or 0 for point in points], rise.jump)
        token_ratio = tokens_after / tokens_before
    ranks = {point.rank for point in points[-3:]}
    return StageChange(
        stage=points[0].stage,
        jumped=rise.jump is not None,
        from_step=points[since].step,
        last_step=points[-1].step,
        before_s=rise.before,
        after_s=rise.after,
        step_before_s=step_before_s,
        step_after_s=step_after_s,
        token_ratio=token_ratio,
        rank=ranks.pop() if len(ranks) == 1 else None,
        chance=rise.chance,
        seconds=seconds,
    )


def _cost_in_rollouts_s(
    model: TraceModel, stage: str, needless: dict[int, float], steps_grew_s: float
) -> float:
    """`needless` is the share of the stage's time, in each step, that it did not take at first."""
    calls = calls_of(model, stage)
    own_s: dict[int, float] = defaultdict(float)
    for call in calls:
        for unit in call.units:
            own_s[unit] += needless.get(call.step_key, 0) * call.work_s
    direct_s = sum(saved_in_steps(model, own_s, calls).values())
    # Episodes can get longer while a step samples for as long as before.
    if steps_grew_s < direct_s / 3:
        return max(steps_grew_s, 0)
    # A rollout that waited for its turn waited for the stage's other calls.
    known = units(model)
    with_queue_s = {
        key: saved_s * (1 + idle_times(model)[key] / known[key].busy_s)
        for key, saved_s in own_s.items()
        if key in known and known[key].busy_s > 0
    }
    return max(direct_s, min(sum(saved_in_steps(model, with_queue_s, calls).values()), steps_grew_s))


class MemoryGrowth(NamedTuple):
    actor: str | None
    host: str | None
    pid: int | None
    rank: int | None
    from_bytes: float
    to_bytes: float
    over_s: float


@once
def memory_growths(model: TraceModel) -> list[MemoryGrowth]:
    """Processes whose memory rose in each part of their life after the first step, the largest rise first."""
    rows = model.need("cells").tuples(
        f"""WITH extent AS (
            SELECT coalesce(min(end_s) FILTER (train_step IS NOT NULL), min(start_s) + $wall_s / 5) AS warm_s,
                max(end_s) AS last_s
            FROM (SELECT train_step, min(start_s) AS start_s, max(end_s) AS end_s FROM cells GROUP BY ALL)
        ), beats AS (
            SELECT writer, at_s, number(data, 'memory/bytes') AS bytes FROM records, extent
            WHERE kind = 'heartbeat' AND at_s BETWEEN warm_s AND last_s AND contains(data, '"memory"')
                AND writer IN (SELECT writer FROM selected_writers)
        ), fifths AS (
            SELECT writer, fifth, min(bytes) AS floor, count(*) AS beats, arg_max(bytes, at_s) AS last_bytes,
                min(at_s) AS from_s, max(at_s) AS to_s
            FROM (
                SELECT *, ntile(5) OVER (PARTITION BY writer ORDER BY at_s) AS fifth FROM beats WHERE bytes > 0
            ) GROUP BY ALL
        )
        SELECT actor, host, pid, process_rank, list(floor ORDER BY fifth), arg_max(last_bytes, fifth),
            max(to_s) - min(from_s)
        FROM fifths JOIN writers USING (writer) GROUP BY writer, actor, host, pid, process_rank
        HAVING sum(beats) >= {_FEWEST_BEATS} AND max(floor) - min(floor) >= {_LEAST_MEMORY_BYTES}""",
        wall_s=wall_s(model),
    )
    found = []
    for actor, host, pid, rank, floors, last_bytes, over_s in rows:
        rises = [later - earlier for earlier, later in pairwise(floors)]
        steady = [rise > 0.08 * (floors[-1] - floors[0]) for rise in rises]
        if floors[-1] >= _LEAST_MEMORY_RATIO * floors[0] and steady[-1] and sum(steady) >= 3:
            found.append(MemoryGrowth(actor, host, pid, rank, floors[0], last_bytes, over_s))
    return sorted(found, key=lambda growth: growth.from_bytes - growth.to_bytes)


class ErrorOnset(NamedTuple):
    """A stage that fails far more often from some step on."""

    stage: str
    step: int
    errors_before: int
    calls_before: int
    errors: int
    calls: int
    message: str | None
    reports_death: bool
    workers: list[tuple[int | None, str | None, int | None]]  # rank, host and pid, if only a few fail
    seconds: float


@once
def error_onsets(model: TraceModel) -> list[ErrorOnset]:
    """Those with most errors first. An error counts where it arose."""
    db = model.need("cells")
    if db.value("SELECT count(*) FROM work WHERE is_error") < _FEWEST_ERRORS:
        return []
    rows = db.tuples(
        """SELECT name, train_step, count(*), count(*) FILTER (arose),
            count(DISTINCT coalesce(hash(task, grp), hash(trace))) FILTER (arose AND grp IS NOT NULL)
                + count(DISTINCT trace) FILTER (arose AND grp IS NULL)
        FROM with_origin WHERE train_step IS NOT NULL AND end_s IS NOT NULL
            AND name IN (SELECT name FROM work WHERE is_error)
        GROUP BY ALL ORDER BY ALL"""
    )
    stages = grouped(rows, lambda row: row[0])
    found = [onset for steps in stages.values() for onset in _onset(model, steps, RISK / len(stages))]
    return sorted(found, key=lambda onset: -onset.errors)


def _onset(
    model: TraceModel, steps: list[tuple[str, int, int, int, int]], risk: float
) -> Iterator[ErrorOnset]:
    """Each of `steps` has the stage, the step, its calls, its errors, and the groups that those were in."""
    calls, errors, groups = (list(accumulate(step[column] for step in steps)) for column in (2, 3, 4))
    surprises = {
        split: _surprise(groups[split - 1], groups[-1], calls[split - 1] / calls[-1])
        for split in range(1, len(steps))
    }
    split = max(surprises, key=surprises.__getitem__, default=None)
    if split is None or math.exp(-surprises[split]) * len(steps) >= risk:
        return
    later = steps[split:]
    rate_before = errors[split - 1] / calls[split - 1]
    rates = [step[3] / step[2] for step in later]
    if (
        median(rates) <= _MORE_ERRORS * rate_before
        and sum(rate > _MORE_ERRORS * rate_before for rate in rates) < 3
    ):
        return
    stage, step = later[0][:2]
    parameters = {"stage": stage, "step": step}
    since = "FROM with_origin WHERE name = $stage AND train_step >= $step"
    ((message, reports_death),) = model.db.tuples(
        f"""SELECT arg_min(error, end_s), bool_or(reports_death(error)) {since} AND arose
        GROUP BY error_kind(error) ORDER BY count(*) DESC LIMIT 1""",
        **parameters,
    )
    workers = model.db.tuples(
        f"""SELECT coalesce(worker_rank, process_rank), host, pid, count(*) FILTER (arose) AS errors
        {since} GROUP BY ALL ORDER BY errors DESC""",
        **parameters,
    )
    failing = [worker[:3] for worker in workers if worker[3] > 0.05 * (errors[-1] - errors[split - 1])]
    is_local = sum(worker[3] for worker in workers[: len(failing)]) >= 0.9 * (errors[-1] - errors[split - 1])
    # The steps' time is shared among their rollouts, and that of the rollouts which had the error is lost.
    seconds = model.db.value(
        f"""SELECT sum(took_s * share) FROM (
            SELECT max(end_s) - min(start_s) AS took_s,
                sum(work_s) FILTER (trace IN (SELECT trace {since} AND arose)) / nullif(sum(work_s), 0) AS share
            FROM timed WHERE train_step >= $step AND rollout IS NOT NULL GROUP BY launch, train_step)""",
        **parameters,
    )
    yield ErrorOnset(
        stage=stage,
        step=step,
        errors_before=errors[split - 1],
        calls_before=calls[split - 1],
        errors=errors[-1] - errors[split - 1],
        calls=calls[-1] - calls[split - 1],
        message=message,
        reports_death=reports_death,
        workers=failing if is_local and 2 * len(failing) <= len(workers) else [],
        seconds=seconds or 0,
    )


def _surprise(before: int, total: int, share: float) -> float:
    """Minus the logarithm of a bound on the chance that at most `before` of `total` fall in `share` of the calls."""
    if before >= total * share:
        return 0
    surprise = (total - before) * math.log((total - before) / (total * (1 - share)))
    if before:
        surprise += before * math.log(before / (total * share))
    return surprise
