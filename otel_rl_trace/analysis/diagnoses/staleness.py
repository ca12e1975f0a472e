"""Rollouts that were made with far older weights than usual, and who served them."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, median_low
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.costs import share_s
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, joined, labelled, listed
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import change_in
from otel_rl_trace.analysis.stats.peers import outliers
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.rollouts import staleness
from otel_rl_trace.analysis.tables.stages import Worker, workers_of
from otel_rl_trace.analysis.tables.trace_model import TraceModel, subjects

STALE_ROLLOUTS = declare(
    "stale_rollouts",
    "learning",
    meaning="A worker generates with weights that are at least twice as old as the other workers' and 2 "
    "steps older; or all workers do, compared with earlier steps. The finding names the refits that "
    "the worker missed.",
    example="Rank 2, Engine (node2, pid 1003) used old weights from step 5: 24 rollouts were up to 4 steps "
    "stale, where at most 1 is usual. It missed refits 4, 5, 6 and 7.",
    advice="Send it the current weights before it serves, and check that each refit reaches all workers.",
)

# A rollout was served by the worker that began generating for it last.
_SERVED = """
WITH servers AS (
    SELECT rollout_key, arg_max({writer: writer, rank: worker_rank, stage: name, trace: trace}, (
        coalesce(role = 'generation' OR given_role(attrs) = 'generation', false),
        worker_rank IS NOT NULL, start_s
    )) AS server
    FROM selected_spans JOIN name_roles USING (name) WHERE rollout IS NOT NULL GROUP BY rollout_key
)
SELECT server.writer AS writer, server.rank AS rank, train_step AS step, min(server.stage) AS stage,
    list(staleness) AS stalenesses, list(hash(server.trace, train_step)) AS units, min(start_s) AS start_s
FROM rollouts JOIN servers USING (rollout_key) WHERE staleness IS NOT NULL
GROUP BY 1, 2, 3 ORDER BY step, min(start_s)"""

_RESTARTED = """
WITH ranks AS (SELECT DISTINCT writer, worker_rank FROM work WHERE worker_rank NOT NULL)
SELECT count(*) > 0 FROM writers later, writers earlier LEFT JOIN ranks ON ranks.writer = earlier.writer
WHERE later.writer = $writer AND earlier.launch = later.launch AND earlier.first_s < later.first_s
    AND earlier.last_s <= later.first_s + 1
    AND (earlier.actor_id = later.actor_id OR coalesce(worker_rank, earlier.process_rank) = $rank)"""

# The versions since its last good refit that it did not get, and whether it tried.
_LACKED = """
WITH judged AS (
    SELECT *, CASE WHEN $pid IS NULL OR pid IS NULL THEN rank = $rank
        ELSE pid = $pid AND host IS NOT DISTINCT FROM $host END AS is_its
    FROM cycles WHERE start_s <= $until_s
)
SELECT min(version), coalesce(bool_or(is_its), false) FROM judged GROUP BY trace
HAVING NOT coalesce(bool_or(is_its AND outcome = 'ok'), false) AND min(start_s) > (
    SELECT coalesce(max(start_s), 0) FROM judged
    WHERE outcome = 'ok' AND start_s < $since_s AND (is_its OR $restarted AND rank = $rank))
ORDER BY min(start_s)"""


class _Served(NamedTuple):
    """What one worker served in one step."""

    writer: str | None
    rank: int | None
    step: int | None
    stage: str
    stalenesses: list[float]
    units: list[int]
    start_s: float


class _History(NamedTuple):
    """Why a worker had old weights."""

    worker: Worker
    first_step: int | None
    restarted: bool
    failed_versions: list[str]
    missed_versions: list[str]


def stale_rollouts(model: TraceModel) -> Iterator[Finding]:
    """Workers that are staler than their peers; or else the steps in which all are staler than before."""
    known = [each.staleness for each in staleness(model)]
    if not known or max(known) - min(known) < thresholds.STALE_STEPS:
        return
    served = model.need("rollouts", "work").fetch(_Served, _SERVED)
    usual, by_worker = _stale_workers(served)
    histories = [_history(model, stale) for stale in by_worker[:MOST_NAMED]]
    if histories:
        stale = by_worker[0]
        name = histories[0].worker.name
        who = name.replace("rank", "Rank", 1) if name.startswith("rank") else name
        advice = STALE_ROLLOUTS.advice
    else:
        usual, stale = _stale_steps(served)
        who = "All workers"
        advice = "Check that refits still happen, and that training keeps up."
    if not stale:
        return
    values = [value for each in stale for value in each.stalenesses]
    text = f"{who} used old weights{labelled(' from step', stale[0].step)}: "
    text += f"{count_of(len(values), 'rollout')} were up to {max(values):g} steps stale, "
    text += f"where at most {usual:g} is usual."
    if why := histories and _why(histories[0]):
        text += f" It {why}."
    if len(histories) > 1:
        text += f" So did {listed([each.worker.name for each in histories[1:]])}."
    culprits = [
        worker.culprit(None, step=step, version=next(iter(failed + missed), None))
        for worker, step, _, failed, missed in histories
    ]
    yield Finding(
        code=STALE_ROLLOUTS.name,
        severity="warning",
        impact="run",
        text=text,
        advice=advice,
        seconds=share_s(model, [unit for its in by_worker or [stale] for each in its for unit in each.units]),
        evidence={
            "rollouts": len(values),
            "most": max(values),
            "usual": usual,
            "workers": [each._asdict() | {"worker": each.worker._asdict()} for each in histories],
        },
        culprits=culprits or [Culprit(step=stale[0].step)],
        since_s=min(each.start_s for its in by_worker or [stale] for each in its),
    )


def _is_far_above(value: float, usual: float) -> bool:
    return value >= max(usual + thresholds.STALE_STEPS, 2 * usual)


def _stale_workers(served: list[_Served]) -> tuple[float, list[list[_Served]]]:
    """The most that is usual, and for each worker that is far above it the steps in which it was."""
    workers = grouped(served, lambda each: (each.writer, each.rank))
    most = {key: max(max(each.stalenesses) for each in steps) for key, steps in workers.items()}
    usual = median_low(most.values() or [0])
    if not _is_far_above(max(most.values(), default=0), usual):
        return usual, []
    samples = {}
    for of_step in grouped(served, lambda each: each.step).values():
        # Staleness has a long tail, as the rollouts' lengths do.
        logs = [[math.log1p(max(value, 0)) for value in each.stalenesses] for each in of_step]
        level = median_low(map(fmean, logs))
        for each, values in zip(of_step, logs, strict=True):
            samples[(each.writer, each.rank), each.step] = [value - level for value in values]
    found = []
    for key in {key for key, _ in outliers(samples, math.log(thresholds.PEER_RATIO))}:
        # A long rollout is stale though its worker is not, and then the worker's others are fresh.
        stale = [each for each in workers[key] if min(each.stalenesses) > usual]
        count = sum(len(each.stalenesses) for each in stale)
        if _is_far_above(most[key], usual) and count >= thresholds.MIN_RUN_LENGTH:
            found.append(stale)
    return usual, sorted(found, key=lambda stale: (-len(stale), stale[0].start_s))


def _stale_steps(served: list[_Served]) -> tuple[float, list[_Served]]:
    """The most that is usual, and what was served in the steps whose freshest rollout is above it."""
    steps = list(grouped(served, lambda each: each.step).values())
    freshest = [min(min(each.stalenesses) for each in step) for step in steps]
    # It climbs as the pipeline fills, and between refits. The usual is the level that it comes back from.
    peaks = [value for value, after in pairwise(freshest) if after <= value]
    tops = [value for value, after in pairwise(freshest) if after < value]
    if len(peaks) < thresholds.MIN_RUN_LENGTH:
        return 0, []
    usual = median_low(tops if len(tops) >= thresholds.MIN_RUN_LENGTH else peaks)
    # It may have recovered since, so the series ends where it was last at its worst.
    until = len(freshest) - freshest[::-1].index(max(freshest))
    if not _is_far_above(max(freshest) - 1, usual) or not change_in(freshest[:until], thresholds.LOOSE_RISK):
        return usual, []
    stale = [step for step, value in zip(steps, freshest, strict=True) if value > usual]
    return usual, [each for step in stale for each in step]


def _history(model: TraceModel, stale: list[_Served]) -> _History:
    first = stale[0]
    worker = workers_of(model, first.stage)[first.writer, first.rank]
    restarted = model.db.value(_RESTARTED, writer=first.writer, rank=worker.rank)
    lacked = []
    if "refit" in subjects(model):
        lacked = model.need("refits").tuples(
            _LACKED,
            rank=worker.rank,
            host=worker.host,
            pid=worker.pid,
            restarted=restarted,
            since_s=first.start_s,
            until_s=stale[-1].start_s,
        )
    failed = [version for version, tried in lacked if tried]
    missed = [version for version, tried in lacked if not tried]
    return _History(worker, first.step, restarted, failed[:MOST_NAMED], missed[:MOST_NAMED])


def _why(history: _History) -> str:
    parts = ["had restarted" if history.restarted else ""]
    for verb, versions in (("failed", history.failed_versions), ("missed", history.missed_versions)):
        if versions:
            parts.append(f"{verb} {'refit' if len(versions) == 1 else 'refits'} {listed(versions)}")
    return joined(", and ", *parts)
