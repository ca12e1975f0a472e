"""Stages that take longer than they did earlier in the run."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.graph.loops import blockers
from otel_rl_trace.analysis.graph.workers import uneven_stages
from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import labelled, seconds, stage_name, times
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import MIN_POINTS, Change, change_in, ends, smoothed
from otel_rl_trace.analysis.stats.peers import log_time
from otel_rl_trace.analysis.tables.calls import grouped, stage_loads
from otel_rl_trace.analysis.tables.moments import step_start_s
from otel_rl_trace.analysis.tables.trace_model import TraceModel

STAGE_GROWING = declare(
    "stage_growing",
    "slow",
    meaning="Over 6 steps or more, a stage has gradually become at least 1.4 times as slow, which costs 2% "
    "of the run. It is only info if more tokens explain it.",
    example="update grew from 10.4 s to 57.8 s over steps 0 to 19, and a step went from 32.1 s to 76.8 s. "
    "Tokens do not explain it: they are flat.",
    advice="Look for something that each step adds to and nothing clears, such as a list or a cache.",
)
STAGE_JUMPED = declare(
    "stage_jumped",
    "slow",
    meaning="At one step a stage became at least 1.4 times as slow and stayed so, which costs 2% of the run. "
    "It is only info if more tokens explain it.",
    example="judge jumped from 1.01 s to 9.05 s at step 13, and a step went from 30.5 s to 37.8 s. Tokens do "
    "not explain it: they are flat.",
    advice="Look for what changed at step 13: a restart, or other work.",
)

# A rollouts' stage by its mean call, as if the mix of tasks were steady. A phase by its slowest rank.
_POINTS = """
WITH counted AS MATERIALIZED (
    FROM cells WHERE subject IS NULL AND train_step IS NOT NULL AND NOT list_contains($slow::VARCHAR[][],
        [name, coalesce(writer, 'None'), coalesce(worker_rank::VARCHAR, 'None')])
), generated AS (
    SELECT job, train_step, sum(tokens) AS step_tokens, sum(tokens) / sum(calls) AS call_tokens
    FROM counted WHERE name = $generating GROUP BY ALL
), of_tasks AS (
    SELECT *, sum(work_s) OVER task / sum(calls) OVER task AS task_s,
        sum(work_s) OVER stage / sum(calls) OVER stage AS stage_s
    FROM counted WINDOW task AS (PARTITION BY job, name, task), stage AS (PARTITION BY job, name)
), of_ranks AS (
    SELECT job, name, train_step, writer, worker_rank, sum(own_s) AS own_s, count(first_start_s) AS with_kids
    FROM own_work WHERE went_well AND subject IN ('step', 'refit') GROUP BY ALL
), of_stages AS (
    SELECT job, name, train_step, true AS of_rollouts, 2 * sum(with_kids) > sum(calls) AS has_kids,
        coalesce(min(stage_s) * sum(work_s) / nullif(sum(calls * task_s), 0), 0) AS took_s,
        sum(tokens) / sum(calls) AS tokens, NULL AS rank
    FROM of_tasks GROUP BY job, name, train_step
    UNION ALL
    SELECT job, name, train_step, false, bool_or(with_kids > 0 OR name = 'train.step'), max(own_s), NULL,
        CASE WHEN max(own_s) > $peer_ratio * max(own_s, 2)[2]
            THEN arg_max_null(coalesce(worker_rank, process_rank), own_s) END
    FROM of_ranks LEFT JOIN writers USING (writer) GROUP BY job, name, train_step
)
SELECT job, name AS stage, has_kids OR is_a_wait(name) AS may_wait, train_step AS step, step_s, took_s, rank,
    coalesce(tokens, CASE WHEN of_rollouts THEN call_tokens ELSE step_tokens END) AS tokens
FROM of_stages JOIN step_extents USING (job, train_step) LEFT JOIN generated USING (job, train_step)
ORDER BY step, stage"""


class _Point(NamedTuple):
    """One stage in one step."""

    job: int
    stage: str
    may_wait: bool  # for another stage
    step: int
    step_s: float
    took_s: float
    rank: int | None  # the one that took far longer than the rest
    tokens: float | None


def slower_stage(model: TraceModel) -> Iterator[Finding]:
    """Stages that have grown or jumped. One that may only wait for another is left out if another has."""
    victims = {victim for blocker in blockers(model) for victim in blocker.victims}
    by_stage = grouped(_points(model), lambda point: (point.job, point.stage))
    series = [points for points in by_stage.values() if len(points) >= MIN_POINTS]
    causes: list[Finding] = []
    waits: list[Finding] = []
    for points in series:
        change = change_in([point.took_s for point in points], thresholds.RISK / len(series), scale=log_time)
        if not change or change.after < thresholds.GROWTH_RATIO * change.before or points[0].stage in victims:
            continue
        cost_s = _cost_s(model, points, change)
        if cost_s >= thresholds.NEGLIGIBLE_SHARE * sum(point.step_s for point in points):
            found = waits if points[0].may_wait else causes
            found.append(_finding(model, points, change, cost_s))
    return iter(causes or waits)


def _points(model: TraceModel) -> list[_Point]:
    """Without the calls of slow workers, which have a finding of their own."""
    slow = [[stage.stage, *map(str, key)] for stage in uneven_stages(model) for key in stage.slow]
    generating = max(stage_loads(model), key=lambda load: load.tokens or 0, default=None)
    return model.need("own_work").fetch(
        _Point,
        _POINTS,
        slow=slow,
        generating=generating and generating.stage,
        peer_ratio=thresholds.PEER_RATIO,
    )


def _cost_s(model: TraceModel, points: list[_Point], change: Change) -> float:
    """What the run would gain if the stage had stayed as it was."""
    since = change.jump or 0
    levels = smoothed([point.took_s for point in points])
    needless = {
        point.step: 1 - change.before / level
        for point, level in zip(points[since:], levels[since:], strict=True)
        if level > change.before
    }
    spans = model.db.tuples(
        "SELECT span, train_step, own_s FROM own_work WHERE name = $stage AND job = $job AND went_well",
        stage=points[0].stage,
        job=points[0].job,
    )
    cost_s = saved_s(model, {span: own_s * needless[step] for span, step, own_s in spans if step in needless})
    # Episodes can get longer while a step samples for as long as before.
    step_times = [point.step_s for point in points]
    step_before_s, _ = ends(step_times, change.jump)
    steps_grew_s = sum(took_s - step_before_s for took_s in smoothed(step_times)[since:])
    return cost_s if thresholds.SPIKE_RATIO * steps_grew_s >= cost_s else 0


def _finding(model: TraceModel, points: list[_Point], change: Change, cost_s: float) -> Finding:
    jumped = change.jump is not None
    first = points[change.jump or 0]
    ranks = {point.rank for point in points[-thresholds.MIN_RUN_LENGTH :]}
    rank = ranks.pop() if len(ranks) == 1 else None
    step_before_s, step_after_s = ends([point.step_s for point in points], change.jump)
    text = stage_name(first.stage, opens=True) + labelled(" on rank", rank)
    levels = f"from {seconds(change.before)} to {seconds(change.after)}"
    if jumped:
        text += f" jumped {levels} at step {first.step}"
        advice = f"Look for what changed at step {first.step}: a restart, or other work."
    else:
        text += f" grew {levels} over steps {first.step} to {points[-1].step}"
        advice = STAGE_GROWING.advice
    text += f", and a step went from {seconds(step_before_s)} to {seconds(step_after_s)}."
    token_ratio = None
    tokens_explain = False
    if all((point.tokens or 0) > 0 for point in points):
        tokens_before, tokens_after = ends([point.tokens or 0 for point in points], change.jump)
        token_ratio = tokens_after / tokens_before
        tokens_explain = change.after <= change.before * token_ratio ** (1 / thresholds.TOKENS_POWER)
        if tokens_explain:
            text += f" Tokens explain it: there are {times(token_ratio)} as many."
            advice = "Responses have got longer. If that is not wanted, penalise their length or limit it."
        elif max(token_ratio, 1 / token_ratio) < thresholds.PEER_RATIO:
            text += " Tokens do not explain it: they are flat."
        else:
            text += f" Tokens do not explain it: they are {times(token_ratio)} as many."
    return Finding(
        code=STAGE_JUMPED.name if jumped else STAGE_GROWING.name,
        severity="info" if tokens_explain else "warning",
        text=text,
        advice=advice,
        seconds=cost_s,
        evidence={
            "from_step": first.step,
            "last_step": points[-1].step,
            "before_s": change.before,
            "after_s": change.after,
            "step_before_s": step_before_s,
            "step_after_s": step_after_s,
            "token_ratio": token_ratio,
            "tokens_explain": tokens_explain,
            "chance": change.p_value,
        },
        culprits=[Culprit(stage=first.stage, rank=rank, step=first.step if jumped else None)],
        since_s=step_start_s(model, first.step, job=first.job),
    )
