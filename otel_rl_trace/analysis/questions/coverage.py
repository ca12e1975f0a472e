"""What `report` could look for in a trace, and what the trace does not show."""

from typing import NamedTuple

from otel_rl_trace.analysis.results.phrases import count_of
from otel_rl_trace.analysis.stats.changes import MIN_POINTS
from otel_rl_trace.analysis.tables.learning import reward_at_both_ends
from otel_rl_trace.analysis.tables.trace_model import TraceModel

_FACTS = """
WITH of_spans AS (
    SELECT count(*) AS spans, count(*) FILTER (of_rollout) AS rollout_spans, count(tokens) AS tokens,
        count(DISTINCT train_step) AS steps, count(reward) FILTER (grouped) AS rewards,
        count(DISTINCT trace) FILTER (name = 'refit.cycle') AS refits
    FROM work
), of_workers AS (
    SELECT coalesce(max(workers) FILTER (subject IS NULL), 0) AS workers
    FROM (SELECT subject, count(DISTINCT (writer, worker_rank)) AS workers FROM cells GROUP BY subject, name)
), of_events AS (
    SELECT count(*) AS reward_events FROM selected_events WHERE edge = '' AND contains(attrs, '"rl.reward"')
), of_beats AS (
    SELECT coalesce(max(beats), 0) AS memory_beats FROM (
        SELECT count(*) AS beats FROM records SEMI JOIN selected_writers USING (writer)
        WHERE kind = 'heartbeat' AND contains(data, '"memory"') GROUP BY writer)
)
FROM of_spans, of_workers, of_events, of_beats"""


class _Facts(NamedTuple):
    spans: int
    rollout_spans: int
    tokens: int
    steps: int
    rewards: int
    refits: int
    workers: int  # of the stage that has most
    reward_events: int
    memory_beats: int  # of the process that has most


def coverage(model: TraceModel, *, has_heartbeats: bool, has_staleness: bool) -> tuple[list[str], list[str]]:
    """What was checked, and what could not be, each with the reason."""
    facts = model.need("cells").fetch_one(_Facts, _FACTS)
    steps = count_of(facts.steps, "step")
    # Whether the trace allows a check, the check, and what is missing if not.
    checks = [
        (facts.spans, f"errors and hangs in {count_of(facts.spans, 'span')}", "errors and hangs (no spans)"),
        (has_heartbeats, "dead processes", "dead processes (no heartbeats)"),
        (
            facts.steps >= MIN_POINTS,
            f"trends over {steps}",
            f"trends ({steps}, and they need {MIN_POINTS})",
        ),
        (facts.memory_beats >= MIN_POINTS, "memory growth", "memory growth (too few heartbeats)"),
        (facts.refits, count_of(facts.refits, "refit"), "slow refits (no rank has a refit.cycle span)"),
    ]
    if facts.rollout_spans:
        checks += [
            (facts.workers > 1, f"{facts.workers:,} workers against each other", "slow workers (only one)"),
            (facts.tokens, "time per token", "time per token (no token counts)"),
            (has_staleness, "stale weights", "stale weights (no model_step)"),
            (facts.rewards or facts.reward_events, "equal rewards", "equal rewards (no rewards in groups)"),
        ]
        if ends := reward_at_both_ends(model):
            checks.append((True, f"the reward ({ends[0]:.3g} at first and {ends[1]:.3g} lately)", ""))
    else:
        checks.append((False, "", "workers, waste and stale weights (no rollouts)"))
    return [check for can, check, _ in checks if can], [lack for can, _, lack in checks if not can]
