"""Rollouts that are trained on, and are not the policy's own varied tries: failures, and copies."""

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.learning.context import finding, in_tasks
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import brief, count_of, percent, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.cascades import LOST_A_PEER
from otel_rl_trace.analysis.tables.trace_model import TraceModel

FAILURES_REWARDED = declare(
    "failures_rewarded",
    "learning",
    meaning="5% of the rewards or more are one score that was given after the engine or the judge failed, or "
    "a tool could not be reached. Rollouts with the status `filtered` or `failed` do not count.",
    example="Failures of sandbox are scored as if they were the model's answers: 129 rollouts scored 0 after "
    "ConnectionError: refused. That is 20% of the rewards since step 0. The others have a mean of "
    "0.446.",
    advice="Try the call again, or leave such rollouts out of the batch and give them the status `filtered`.",
)
ROLLOUTS_COPIED = declare(
    "rollouts_copied",
    "learning",
    meaning="All rollouts of a group have the same length and reward, while the groups differ in length. "
    "Answers under 12 tokens do not count, and nor does a policy that gradually becomes sure.",
    example="The rollouts of a group have been copies of each other since step 9: in 88 groups, all have the "
    "same length and reward. Sampling is at fault, and they give no gradient.",
    advice="Check that the temperature is above 0, and that a group's requests do not share a seed or a "
    "cache.",
)

# A tool's error may be the model's own doing, unless the tool could not be reached.
_FAILED = """WITH failed AS (
    SELECT hash(trace, train_step) AS unit, name, arg_max(span, end_s) AS span, min(role) AS role
    FROM rollout_work WHERE role IN ('tool', 'generation', 'reward')
        AND hash(trace, train_step) IN (SELECT unit FROM trained WHERE had_error)
    GROUP BY unit, name HAVING arg_max(is_error, end_s)
), outside AS (
    SELECT unit, arg_min(failed.name, end_s) AS stage, arg_min(error, end_s) AS error
    FROM failed JOIN selected_spans USING (span)
    WHERE (role <> 'tool' OR regexp_matches(error, $unreachable)) AND trace NOT IN (
        SELECT trace FROM selected_events WHERE status IN ('filtered', 'failed', 'expired')
            AND trace NOT NULL)
    GROUP BY unit
)
SELECT run, stage, mode(error) AS error, count(*) AS rollouts, min(step) AS step,
    list(DISTINCT task) AS tasks, mode(reward) AS reward, count(*) FILTER (reward = usual) AS alike
FROM (SELECT *, mode(reward) OVER (PARTITION BY run, stage) AS usual FROM outside JOIN trained USING (unit)
    WHERE reward NOT NULL)
GROUP BY run, stage ORDER BY rollouts DESC, stage"""

# One count that is given to a call over a group is every member's, and so says nothing.
_COPIES = f"""WITH calls AS (
    SELECT tokens_call FROM trained WHERE tokens_call NOT NULL GROUP BY ALL HAVING min(tokens) < max(tokens)
), groups AS (
    SELECT run, task, step, min(tokens) AS length,
        min(tokens) = max(tokens) AND min(reward) IS NOT DISTINCT FROM max(reward) AS is_copied
    FROM trained WHERE group_key NOT NULL AND tokens NOT NULL
        AND (tokens_call IS NULL OR tokens_call IN (FROM calls))
    GROUP BY run, task, step, group_key
    HAVING count(*) > 1 AND max(tokens) >= {thresholds.MIN_COPY_TOKENS} AND NOT bool_and(truncated)
)
SELECT run, task, step, count(*) AS groups, coalesce(list(length) FILTER (is_copied), []) AS lengths
FROM groups GROUP BY run, task, step ORDER BY step"""


class _Failed(NamedTuple):
    run: int
    stage: str
    error: str
    rollouts: int
    step: int
    tasks: list[str | None]
    reward: float
    alike: int


class _Groups(NamedTuple):
    run: int
    task: str | None
    step: int
    groups: int
    lengths: list[float]  # of those whose rollouts are all as long, and scored alike


def rewarded_failures(model: TraceModel) -> Iterator[Finding]:
    if not model.need("learning").value("SELECT 1 FROM trained WHERE had_error AND reward NOT NULL LIMIT 1"):
        return
    unreachable = f"(?i){LOST_A_PEER.pattern.replace('CalledProcessError|', '')}"
    for each in model.db.fetch(_Failed, _FAILED, unreachable=unreachable):
        ((total, others),) = model.db.tuples(
            """SELECT count(*) FILTER (step >= $step), avg(reward) FILTER (NOT had_error) FROM trained
            WHERE run = $run AND reward NOT NULL""",
            run=each.run,
            step=each.step,
        )
        least = max(thresholds.MIN_WASTED_ROLLOUTS, thresholds.NOTABLE_RUN_SHARE * total)
        if each.alike < max(least, thresholds.NEARLY_ALL * each.rollouts) or others == each.reward:
            continue
        rest = "" if others is None else f" The others have a mean of {others:.3g}."
        yield finding(
            model,
            FAILURES_REWARDED.name,
            f"Failures of {stage_name(each.stage)}{in_tasks(model, each.run, each.tasks)} are scored as if "
            f"they were the model's answers: {count_of(each.alike, 'rollout')} scored {each.reward:g} after "
            f"{brief(each.error).rstrip('.')}. That is {percent(each.alike / total)} of the rewards since "
            f"step {each.step}.{rest}",
            FAILURES_REWARDED.advice,
            run=each.run,
            step=each.step,
            tasks=each.tasks,
            stage=each.stage,
            is_onset=False,
            share=each.alike / total,
        )


def copied_rollouts(model: TraceModel) -> Iterator[Finding]:
    """No text is read. A group's rollouts are all as long, though the groups' lengths differ."""
    rows = model.need("learning").fetch(_Groups, _COPIES)
    for run, of_run in grouped(rows, lambda row: row.run).items():
        copied = []
        for its in grouped(of_run, lambda row: row.task).values():
            last = list(
                takewhile(lambda row: len(row.lengths) >= thresholds.NEARLY_ALL * row.groups, its[::-1])
            )
            lengths = [length for row in last for length in row.lengths]
            if len(set(lengths)) >= thresholds.MIN_COPIED_GROUPS and not _came_gradually(its[: -len(last)]):
                copied.append((last[-1], len(lengths), last[-1] is not its[0]))
        if copied:
            first, _, is_onset = min(copied, key=lambda each: each[0].step)
            tasks = {each.task for each, *_ in copied}
            groups = sum(count for _, count, _ in copied)
            yield finding(
                model,
                ROLLOUTS_COPIED.name,
                f"The rollouts of a group{in_tasks(model, run, tasks)} have been copies of each other since "
                f"step {first.step}: in {count_of(groups, 'group')}, all have the same length and reward. "
                "Sampling is at fault, and they give no gradient.",
                ROLLOUTS_COPIED.advice,
                run=run,
                step=first.step,
                tasks=tasks,
                is_onset=is_onset,
                groups=groups,
            )


def _came_gradually(before: list[_Groups]) -> bool:
    """As when a policy grows sure of its answers."""
    recent = before[-thresholds.MIN_RUN_LENGTH :]
    return sum(len(each.lengths) for each in recent) > thresholds.WASTEFUL_SHARE * sum(
        each.groups for each in recent
    )
