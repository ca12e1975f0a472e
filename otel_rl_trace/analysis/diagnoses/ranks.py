"""A rank that the others wait for. The collective in which they wait is only a victim."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses import gpus
from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs.wording import capitalised
from otel_rl_trace.analysis.graph.budget import ended_stretches
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.graph.critical_path import UNTRACED
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, percent, process_name, seconds, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.peers import laggards
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.trace_model import TraceModel

LATE_RANK = declare(
    "late_rank",
    "slow",
    meaning="The other ranks wait in a collective for a rank that usually takes 1.25 times as long as they "
    "do, or once took 2.5 times as long. It is given once it costs 5% of the run.",
    example="Rank 2 (gpu2, pid 1004) held up the other ranks: load_batch took 10.5 s there against 500 ms, "
    "in step 1. They waited 10.0 s in all_reduce, 66% of the run.",
    advice="Look at that rank's share of the data, its disk and its host. The collective is not slow.",
)

_PLACE = "meeting, lane, rank, host, pid, train_step AS step"
_IN_STAGE = f"""
SELECT {_PLACE}, p.span, end_s - start_s AS took_s FROM rank_phases p JOIN meetings USING (meeting)
WHERE name = $stage AND NOT waited ORDER BY start_s"""
# A rank that is late in no span took the time since its span before, which is its parent's own.
_BEFORE_SPANS = f"""
WITH preceded AS (
    SELECT *, lag(last_start_s) OVER (PARTITION BY job ORDER BY first_start_s) AS before_s
    FROM meetings JOIN (SELECT span, job FROM rank_phases) USING (span)
)
SELECT {_PLACE}, coalesce(parent, p.span) AS span, start_s - coalesce(before_s, first_start_s) AS took_s
FROM rank_phases p JOIN preceded USING (meeting)
WHERE name IN (SELECT name FROM rank_phases WHERE span IN (SELECT unnest($spans::UBIGINT[])))
ORDER BY start_s"""


class _Turn(NamedTuple):
    """One rank's part in something that all ranks do."""

    meeting: int
    lane: int
    rank: int | None
    host: str | None
    pid: int | None
    step: int | None
    span: int
    took_s: float
    usual_s: float = 0


def late_rank(model: TraceModel) -> Iterator[Finding]:
    """For each stage that ranks wait long for, the ranks that are slower in it than their peers."""
    ended, wall_s = ended_stretches(model)
    waited: Counter[tuple[int, str]] = Counter()
    for stretch in ended:
        waited.update(stretch.late)
    min_s = max(thresholds.NOTABLE_RUN_SHARE * wall_s, thresholds.MIN_WAIT_S)
    stages = grouped(waited, lambda key: key[1])
    for stage, keys in stages.items():
        if sum(waited[key] for key in keys) < min_s:
            continue
        if stage == UNTRACED:
            turns = model.db.fetch(_Turn, _BEFORE_SPANS, spans=[span for span, _ in keys])
        else:
            turns = model.db.fetch(_Turn, _IN_STAGE, stage=stage)
        meetings = list(grouped(turns, lambda turn: turn.meeting).values())
        late = _late_turns(meetings, thresholds.RISK / len(stages))
        cost_s = saved_s(model, {turn.span: turn.took_s - turn.usual_s for turn in late}) if late else 0
        if cost_s >= min_s:
            yield _finding(model, stage, late, meetings, cost_s, cost_s / wall_s)


def _late_turns(meetings: list[list[_Turn]], risk: float) -> list[_Turn]:
    rounds = [{turn.lane: turn.took_s for turn in turns} for turns in meetings]
    # Ranks' batches differ far more than their machines do.
    lags = laggards(rounds, risk, noise=2 * thresholds.TIME_NOISE)
    late = []
    for index, turns in enumerate(meetings):
        for turn in turns:
            lag = lags.get((index, turn.lane))
            if lag and turn.took_s - lag.usual_s > (0 if lag.recurs else thresholds.MIN_SPIKE_S):
                late.append(turn._replace(usual_s=lag.usual_s))
    return late


def _finding(
    model: TraceModel, stage: str, late: list[_Turn], meetings: list[list[_Turn]], cost_s: float, share: float
) -> Finding:
    by_rank = grouped(late, lambda turn: turn.lane).values()
    ranks = sorted(by_rank, key=lambda turns: sum(turn.usual_s - turn.took_s for turn in turns))
    turns = ranks[0]
    who = process_name(None, turns[0].host, turns[0].pid, turns[0].rank)
    if len(ranks) > 1:
        who += f" and {count_of(len(ranks) - 1, 'other rank')}"
    named = None if stage == UNTRACED else stage
    work = stage_name(named) if named else "code outside any span"
    if who == process_name(None, turns[0].host, turns[0].pid):
        who = f"the process ({who})"
    step = turns[0].step if len(turns) == 1 else None
    when = f"{len(turns):,} of {count_of(len(meetings), 'time')}" if step is None else f"in step {step}"
    its_s = fmean(turn.took_s for turn in turns)
    usual_s = fmean(turn.usual_s for turn in turns)
    victims = model.db.column(
        """SELECT name FROM meetings JOIN rank_phases USING (span) WHERE waited AND name <> $stage
        GROUP BY name HAVING sum(last_start_s - usual_start_s) >= $cost_s / 2
        ORDER BY sum(last_start_s - usual_start_s) DESC""",
        stage=stage,
        cost_s=cost_s,
    )
    where = f" in {victims[0]}" if victims else ""
    advice = LATE_RANK.advice
    ((since_s, until_s),) = model.db.tuples(
        "SELECT min(start_s), max(end_s) FROM work WHERE span IN (SELECT unnest($spans::UBIGINT[]))",
        spans=[turn.span for turn in late],
    )
    gpu = gpus.slowdown_of(model, turns[0].host, turns[0].pid)
    return Finding(
        code=LATE_RANK.name,
        severity="warning",
        text=(f"{gpus.throttling(gpu)} " if gpu else "")
        + f"{capitalised(who)} held up the other ranks: {work} took {seconds(its_s)} there against "
        f"{seconds(usual_s)}, {when}. They waited {seconds(cost_s)}{where}, {percent(share)} of the run.",
        advice=gpus.GPU_THROTTLED.advice if gpu else advice,
        seconds=cost_s,
        evidence={
            "share": share,
            "its_s": its_s,
            "usual_s": usual_s,
            "late": len(turns),
            "times": len(meetings),
            "victims": [Culprit(stage=name) for name in victims[:MOST_NAMED]],
        },
        culprits=[
            Culprit(stage=named, rank=turn.rank, host=turn.host, pid=turn.pid, step=step)
            for turn, *_ in ranks[:MOST_NAMED]
        ],
        since_s=since_s,
        until_s=until_s if len(late) == 1 and late[0].meeting != meetings[-1][0].meeting else None,
    )
