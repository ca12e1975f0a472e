"""Rollouts that were generated for little or nothing."""

from collections.abc import Iterator

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, listed, percent
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.analysis.tables.waste import waste

WASTED_EQUAL_REWARDS = declare(
    "wasted_equal_rewards",
    "waste",
    meaning="Rollouts are in groups whose rewards are all equal. It is info from 5% of the run's tokens, and "
    "a warning if tasks that waste 60% of their own make up 15%.",
    example="32 rollouts were in groups whose rewards are all equal, which give no gradient: 3,200 tokens, "
    '53% of all tokens. That is 100% of the task "hard".',
    advice="Use fewer prompts that are always solved or never solved, and check that the reward works.",
)
WASTED_TRUNCATED = declare(
    "wasted_truncated",
    "waste",
    meaning="Rollouts were cut off at a limit: they say so, or most have exactly the greatest of many "
    "lengths. It is info from 5% of the run's tokens, and a warning if tasks that waste 35% of their own "
    "make up 15%.",
    example="481 rollouts were truncated: 96,200 tokens, 80% of all tokens.",
    advice="Raise the limit on length, or penalise length so that they end.",
)
WASTED_FILTERED = declare(
    "wasted_filtered",
    "waste",
    meaning="Rollouts were generated and then filtered out. It is info from 5% of the run's tokens, and a "
    "warning if tasks that waste 35% of their own make up 15%.",
    example="72 rollouts were filtered out: 90% of the rollouts' time.",
    advice="Filter the prompts before generating, and not the responses.",
)
WASTED_ABORTED = declare(
    "wasted_aborted",
    "waste",
    meaning="Rollouts were aborted and never resumed. It is info from 5% of the run's tokens, and a warning "
    "if tasks that waste 35% of their own make up 15%.",
    example="23 rollouts were aborted and not resumed: 5% of the rollouts' time.",
    advice="Resume them in the next step, or start fewer.",
)
WASTED_TOO_STALE = declare(
    "wasted_too_stale",
    "waste",
    meaning="Rollouts were dropped because their weights were too old. It is info from 5% of the run's "
    "tokens, and a warning if tasks that waste 25% of their own make up 15%.",
    example="32 rollouts were dropped as too stale: 40% of the rollouts' time. That is 80% of the task "
    '"math".',
    advice="Keep fewer rollouts in flight or in the buffer, or allow more staleness.",
)

# For each reason: what the rollouts were, and the code.
_REASONS = {
    "equal_rewards": (
        "were in groups whose rewards are all equal, which give no gradient",
        WASTED_EQUAL_REWARDS,
    ),
    "truncated": ("were truncated", WASTED_TRUNCATED),
    "filtered": ("were filtered out", WASTED_FILTERED),
    "aborted": ("were aborted and not resumed", WASTED_ABORTED),
    "too_stale": ("were dropped as too stale", WASTED_TOO_STALE),
}


def wasted_rollouts(model: TraceModel) -> Iterator[Finding]:
    """For each reason, the tokens and time that went to rollouts which taught nothing, and in which tasks."""
    for reason, rows in grouped(waste(model), lambda row: row.reason).items():
        what, code = _REASONS[reason]
        # A few such rollouts are part of any run. What can be won back is in the tasks that have many.
        wasteful = [row for row in rows if row.share_of_task >= thresholds.WASTE_SHARES[reason]]
        is_wasteful = sum(row.share_of_run for row in wasteful) >= thresholds.WASTEFUL_RUN_SHARE
        if is_wasteful:
            rows = wasteful
        share = sum(row.share_of_run for row in rows)
        rollouts = sum(row.rollouts for row in rows)
        if share < thresholds.NOTABLE_RUN_SHARE or rollouts < thresholds.MIN_WASTED_ROLLOUTS / 2:
            continue
        is_sure = sum(row.groups for row in rows) > thresholds.MIN_SAMPLES or (
            reason != "equal_rewards" and rollouts >= thresholds.MIN_WASTED_ROLLOUTS
        )
        tokens = sum(row.tokens or 0 for row in rows)
        if tokens:
            cost = f"{count_of(tokens, 'token')}, {percent(share)} of all tokens"
        else:
            cost = f"{percent(share)} of the rollouts' time"
        tasks = [f'{percent(row.share_of_task)} of the task "{row.task}"' for row in rows if row.task]
        text = f"{count_of(rollouts, 'rollout')} {what}: {cost}."
        yield Finding(
            code=code.name,
            severity="warning" if is_wasteful and is_sure else "info",
            text=f"{text} That is {listed(tasks)}." if tasks and _has_several_tasks(model) else text,
            advice=code.advice,
            seconds=sum(row.seconds for row in rows),
            evidence={
                "share": share,
                "rollouts": rollouts,
                "tokens": tokens or None,
                "tasks": rows[:MOST_NAMED],
            },
            culprits=[Culprit(task=row.task) for row in (wasteful or rows[:1])[:MOST_NAMED] if row.task],
        )


def _has_several_tasks(model: TraceModel) -> bool:
    return bool(model.need("work").value("SELECT count(DISTINCT coalesce(task, '')) > 1 FROM rollout_work"))
