"""The few calls of a stage that take far longer than all the rest."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.changes import slower_stage
from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.graph.loops import blockers
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, rollout_name, seconds, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import StageLoad, stage_loads, wall_s
from otel_rl_trace.analysis.tables.moments import over_since_s
from otel_rl_trace.analysis.tables.stages import stages
from otel_rl_trace.analysis.tables.trace_model import TraceModel

STALLED_CALLS = declare(
    "stalled_calls",
    "slow",
    meaning="A few calls took 1 s or more and far longer than the rest: 5 times as long for their tokens, or "
    "30 times the 90th percentile if they have none. It is given once they cost 10% of the run. "
    "Those who follow a live run get a single stall that has ended as info.",
    example="judge usually takes 990 ms, but 4 of its 128 calls took about 63.3 s, and their steps waited. "
    "The longest was in rollout math:2-6.",
    advice="Open those rollouts with `show`. Give the call a shorter time limit, and score a time-out as a "
    "failure.",
)


class _Stall(NamedTuple):
    span: int
    rollouts: int  # of a call over a list
    step: int | None
    start_s: float
    end_s: float
    took_s: float
    usual_s: float  # of its task, or for its tokens
    tokens: float | None
    is_cold: bool


def stalled_calls(model: TraceModel) -> Iterator[Finding]:
    """Stages whose calls now and then take very long, and keep a step waiting."""
    for load in stage_loads(model):
        is_work = load.role == "generation" or (load.role in ("tool", "reward", None) and not load.has_kids)
        if not (is_work and _has_long_calls(model, load)):
            continue
        query = "FROM stalls_in($stage, $generates)"
        stalls = model.need("stalls").fetch(
            _Stall, query, stage=load.stage, generates=load.role == "generation"
        )
        if not stalls or _has_another_cause(model, load.stage):
            continue
        warm = [stall for stall in stalls if not stall.is_cold]
        if _cost_s(model, warm) >= thresholds.NOTABLE_SHARE * wall_s(model):
            yield _finding(model, load, stalls)


def _has_long_calls(model: TraceModel, load: StageLoad) -> bool:
    """A quick look, which spares most runs the search."""
    stage = next((each for each in stages(model) if each.stage == load.stage), None)
    if stage is None:
        return False
    long_s = max(thresholds.STALL_S, thresholds.STALL_RATIO_PER_TOKEN * (stage.p50_s or 0))
    if (stage.max_s or 0) < long_s:
        return False
    longest = model.db.column(
        """SELECT min(work_s) AS took_s FROM rollout_work
        WHERE name = $stage AND work_s >= greatest($long_s / $ratio, 2 * coalesce(tokens, 0) * $pace)
        GROUP BY coalesce(call, span) ORDER BY took_s DESC LIMIT 2""",
        stage=load.stage,
        long_s=long_s,
        ratio=thresholds.STALL_RATIO_PER_TOKEN,
        pace=load.work_s / load.tokens if load.tokens else 0,
    )
    first_s, second_s, *_ = *longest, 0, 0
    if load.tokens or (load.role == "generation" and any(each.tokens for each in stage_loads(model))):
        return bool(first_s >= long_s)
    bar_s = min(thresholds.STALL_RATIO * (stage.p50_s or 0), thresholds.STALL_RATIO_PER_TOKEN * second_s)
    return bool(first_s >= bar_s)


def _has_another_cause(model: TraceModel, stage: str) -> bool:
    """Calls may be long because they wait for their loop, or because their stage has become slower."""
    slower = {culprit.stage for finding in slower_stage(model) for culprit in finding.culprits}
    return stage in slower or any(stage in blocker.victims for blocker in blockers(model))


def _cost_s(model: TraceModel, stalls: list[_Stall]) -> float:
    return saved_s(model, {stall.span: stall.took_s - stall.usual_s for stall in stalls})


def _finding(model: TraceModel, load: StageLoad, stalls: list[_Stall]) -> Finding:
    longest = stalls[0]
    query = "SELECT span, rollout FROM selected_spans WHERE span IN (SELECT unnest($spans::UBIGINT[]))"
    rollouts = dict(model.db.tuples(query, spans=[str(stall.span) for stall in stalls[:MOST_NAMED]]))
    culprits = [
        Culprit(stage=load.stage, rollout=rollouts[stall.span])
        if stall.rollouts == 1
        else Culprit(stage=load.stage, step=stall.step)
        for stall in stalls[:MOST_NAMED]
    ]
    text = f"{stage_name(load.stage, opens=True)} usually takes {seconds(longest.usual_s)}"
    if longest.tokens:
        text += f" for {count_of(round(longest.tokens), 'token')}"
    text += f", but {len(stalls):,} of its {load.calls:,} calls took "
    if len(stalls) == 1:
        text += f"{seconds(longest.took_s)}, and its step waited. It was "
    else:
        typical_s = median(stall.took_s for stall in stalls)
        text += f"about {seconds(typical_s)}, and their steps waited. The longest was "
    if longest.rollouts == 1:
        text += f"in rollout {rollout_name(rollouts[longest.span])}."
    else:
        text += f"one call for {longest.rollouts:,} rollouts."
    if load.role == "generation" and not longest.tokens:
        text += " It has no count of tokens, so it may have been a very long response."
    if load.role == "generation" or longest.tokens:
        advice = (
            "Read the engine's log at that time. Give each request a time limit, and retry after a time-out."
        )
    else:
        advice = STALLED_CALLS.advice
    return Finding(
        code=STALLED_CALLS.name,
        severity="warning",
        text=text,
        advice=advice,
        seconds=_cost_s(model, stalls),
        evidence={
            "stalled": len(stalls),
            "calls": load.calls,
            "usual_s": longest.usual_s,
            "longest_s": longest.took_s,
        },
        culprits=culprits,
        since_s=min(stall.start_s for stall in stalls),
        until_s=over_since_s(model, [(stall.start_s, stall.end_s) for stall in stalls]),
    )
