"""Work that was given up: by a caller that left it running, or for a refit."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.graph.hidden_queues import hidden_pools, slot_waits
from otel_rl_trace.analysis.graph.replay.tasks import Task, queues
from otel_rl_trace.analysis.graph.steps import refit_overlaps
from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, percent, seconds, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import wall_s
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once, subjects

ORPHANED_CALLS = declare(
    "orphaned_calls",
    "slow",
    meaning="Calls go on running after their caller failed or was cancelled, for 10% of a stage's time or an "
    "engine's load. It is a warning at an engine, if other calls queue behind them, or from 25%.",
    example="decode keeps running after its caller has given up: 47 calls ran on for up to 42.0 s after ask "
    "failed or was cancelled. That is 57% of its time. They seem to hold its slots, so that other "
    "calls queue.",
    advice="Abort a request when its caller gives up, and check that the abort reaches the worker through "
    "any router or proxy.",
)
ABORTED_BY_REFITS = declare(
    "aborted_by_refits",
    "refit",
    meaning="Refits cut rollouts short. It is a warning if those start again from the beginning, and that "
    "costs 10% of the run.",
    example="Refits aborted 20 rollouts, and 20 started again from the beginning. That cost the steps 40.0 "
    "s.",
    advice="Keep the tokens of an aborted rollout and go on from there, or let rollouts finish before a "
    "refit.",
)


class Orphans(NamedTuple):
    """The calls of one stage that ran on after their callers had given up."""

    stage: str
    caller: str
    calls: int
    overrun_s: float
    longest_s: float
    share: float  # of the stage's time


class _Retry(NamedTuple):
    """A call that a refit aborted, and the same rollout's next call of that stage."""

    span: int  # of the next
    rollout: str
    stage: str
    step: int | None
    version: str | None
    aborted_s: float
    next_s: float
    kept_tokens: bool | None  # the next had a longer prompt


class Restarts(NamedTuple):
    """The aborted calls whose work was done again."""

    retries: list[_Retry]
    seconds: float
    is_likely: bool  # they did start again, and did not go on
    is_certain: bool


@once
def orphans(model: TraceModel) -> list[Orphans]:
    """Those that are a notable part of their stage, by the innermost stage that ran on."""
    if not model.need("waits").value("SELECT 1 FROM orphans LIMIT 1"):
        return []
    return model.db.fetch(
        Orphans,
        f"""SELECT name AS stage, mode(caller) AS caller, count(caller) AS calls,
            sum(over_s) AS overrun_s, max(over_s) AS longest_s,
            overrun_s / nullif(sum(end_s - start_s), 0) AS share
        FROM (
            SELECT *, CASE WHEN caller NOT NULL THEN end_s - greatest(given_up_s, start_s) END AS over_s
            FROM rollout_work LEFT JOIN orphans USING (span)
            WHERE first_start_s IS NULL AND role IS DISTINCT FROM 'queue'
        ) GROUP BY name
        HAVING calls >= {thresholds.MIN_ORPHANS} AND share >= {thresholds.NOTABLE_SHARE}
            AND overrun_s >= {thresholds.WASTEFUL_S}
        ORDER BY overrun_s DESC""",
    )


def orphaned_calls(model: TraceModel) -> Iterator[Finding]:
    """Calls that run on after their caller has failed or was cancelled, and take the room of others."""
    for found in orphans(model):
        cost_s = _queued_behind_s(model, found.stage)
        text = (
            f"{stage_name(found.stage, opens=True)} keeps running after its caller has given up: "
            f"{count_of(found.calls, 'call')} ran on for up to {seconds(found.longest_s)} after "
            f"{stage_name(found.caller)} failed or was cancelled. "
            f"That is {percent(found.share)} of its time."
        )
        if cost_s:
            text += " They seem to hold its slots, so that other calls queue."
        yield Finding(
            code=ORPHANED_CALLS.name,
            severity="warning" if cost_s or found.share >= thresholds.WASTEFUL_SHARE else "info",
            text=text,
            advice=ORPHANED_CALLS.advice,
            seconds=cost_s or None,
            evidence=found._asdict(),
            culprits=[Culprit(stage=found.stage)],
        )


def _queued_behind_s(model: TraceModel, stage: str) -> float:
    """The wall time lost to waits in the stage's pool that there would not be if orphans ended at once."""
    pool = hidden_pools(model).get(stage)
    if pool is None:
        return 0
    rows = model.db.tuples(
        """SELECT span, parent, given_up_s, start_s, end_s, writer, worker_rank, job
        FROM rollout_work LEFT JOIN orphans USING (span) WHERE name = $stage""",
        stage=stage,
    )
    calls = {Task(stage, *fields): (span, parent, given_up_s) for span, parent, given_up_s, *fields in rows}
    shorter_s = {}
    for queue in queues(calls, pool.scope):
        for call, wait_s in zip(queue, slot_waits(queue, pool.slots), strict=True):
            span, parent, given_up_s = calls[call]
            if given_up_s is None:
                shorter_s[span] = wait_s
            elif call.end_s - wait_s <= given_up_s:
                shorter_s[parent] = given_up_s - call.start_s  # but for the wait, it needed no retry
    return saved_s(model, shorter_s)


@once
def restarts(model: TraceModel) -> Restarts:
    """Costs them as what resuming would gain: each next call is shorter by what was aborted."""
    has_aborts = "SELECT 1 FROM rollout_work WHERE aborted LIMIT 1"
    if "refit" not in subjects(model) or not model.need("work").value(has_aborts):
        return Restarts([], 0, is_likely=False, is_certain=False)
    retries = model.need("retries").fetch(_Retry, "FROM retries WHERE kept_tokens IS NOT true")
    cost_s = saved_s(model, {each.span: min(each.aborted_s, each.next_s) for each in retries})
    is_certain = all(each.kept_tokens is False for each in retries)
    return Restarts(
        retries, cost_s, bool(retries) and (is_certain or _take_whole_times(model, retries)), is_certain
    )


def _take_whole_times(model: TraceModel, retries: list[_Retry]) -> bool:
    """A call that goes on takes only the rest of the usual time, and one that starts again all of it."""
    usual_s = model.db.value(
        """SELECT median(duration_s) FROM rollout_work ANTI JOIN retries USING (span)
        WHERE went_well AND name = $stage""",
        stage=retries[0].stage,
    )
    halfway_s = (usual_s or 0) - median(each.aborted_s for each in retries) / 2
    outlasted = fmean(each.next_s > each.aborted_s for each in retries)
    return median(each.next_s for each in retries) > halfway_s and outlasted > thresholds.MOSTLY


def aborted_by_refits(model: TraceModel) -> Iterator[Finding]:
    """Rollouts that were cut short so that weights could be loaded, where that costs little."""
    if not _is_costly(model):
        yield from _aborted(model)


def restarted_by_refits(model: TraceModel) -> Iterator[Finding]:
    """The same where they start again, and the steps wait for that."""
    if _is_costly(model):
        yield from _aborted(model)


def _is_costly(model: TraceModel) -> bool:
    found = restarts(model)
    return found.is_likely and found.seconds >= thresholds.NOTABLE_SHARE * wall_s(model)


def _aborted(model: TraceModel) -> Iterator[Finding]:
    refits = [refit for refit in refit_overlaps(model) if refit.aborted]
    if not refits:
        return
    aborted = sum(refit.aborted for refit in refits)
    resumed = sum(refit.resumed for refit in refits)
    found = restarts(model)
    versions = Counter(each.version for each in found.retries)
    worst = max(refits, key=lambda refit: (versions[refit.version], refit.aborted))
    text = f"Refits aborted {count_of(aborted, 'rollout')}, of which {resumed:,} resumed."
    if found.is_likely:
        started = "started" if found.is_certain else "seem to have started"
        text = (
            f"Refits aborted {count_of(aborted, 'rollout')}, and {len(found.retries):,} {started} again "
            f"from the beginning. That cost the steps {seconds(found.seconds)}."
        )
    elif found.seconds:
        text += f" If those started again from the beginning, it cost the steps {seconds(found.seconds)}."
    yield Finding(
        code=ABORTED_BY_REFITS.name,
        severity="warning" if _is_costly(model) else "info",
        text=text,
        advice=ABORTED_BY_REFITS.advice,
        seconds=found.seconds if found.retries else None,
        evidence={"aborted": aborted, "resumed": resumed, "worst": worst, "certain": found.is_certain},
        culprits=[Culprit(version=worst.version, step=worst.step)],
    )
