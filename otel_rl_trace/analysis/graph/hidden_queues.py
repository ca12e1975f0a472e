"""The slots of a pool whose calls wait inside their own spans: an engine's word, or else an estimate."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from otel_rl_trace.analysis.graph.replay.tasks import Pool, Task, queues, scopes
from otel_rl_trace.analysis.results.engines import EngineLoad
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.peers import deviation, slope
from otel_rl_trace.analysis.tables.calls import Occupancy, in_flight_at_starts, stage_loads
from otel_rl_trace.analysis.tables.engine_load import engine_loads
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

_MAX_FITTED = 2000


class _Fit(NamedTuple):
    """How well some number of slots explains the calls' times."""

    likelihood: float  # its logarithm
    slots: int
    spread: float = math.inf  # of the logarithm of what is left of each time after its wait
    too_many: bool = False  # the quickest calls show that fewer are served at once


@once
def hidden_pools(model: TraceModel) -> dict[str, Pool]:
    """By stage."""
    found = {}
    for load in stage_loads(model):
        is_heavy = load.share >= thresholds.HEAVY_STAGE_SHARE and load.calls >= thresholds.MIN_TIMED_CALLS
        if is_heavy and load.role != "queue" and not load.has_kids:
            if told := _told_of(model, load.stage):
                pool = _measured_pool(load.stage, told)
            else:
                calls = _sample(model, load.stage)
                pool = _likeliest_pool(load.stage, calls) if _late_comers_take_longer(calls) else None
            if pool is not None:
                found[load.stage] = pool
    return found


def _told_of(model: TraceModel, stage: str) -> list[EngineLoad]:
    """The engines behind a stage that say how long requests queue."""
    loads = engine_loads(model).items()
    return [
        load
        for engine, load in loads
        if load.queue_s is not None and any(call.stage == stage for call in engine.calls)
    ]


def _measured_pool(stage: str, loads: list[EngineLoad]) -> Pool | None:
    limited = [load for load in loads if load.limit and load.slots]
    if not limited:
        return None
    requests = sum(load.requests for load in loads)
    wait_s = sum((load.queue_s or 0) + (load.client_s or 0) for load in limited) / requests
    slots = {load.slots or 1 for load in limited}
    return Pool(
        stage,
        max(slots),
        "engine" if len(loads) > 1 else "all",
        inside=True,
        is_measured=True,
        pinned=len(slots) == 1 and all(load.limit in ("slots", "client") for load in limited),
        wait_s=wait_s,
        service_s=max(sum(load.request_s for load in loads) / requests - wait_s, 1e-6),
        most_wanted=max(load.most_in_flight for load in limited),
    )


def slot_waits(queue: Sequence[Task], slots: int) -> list[float]:
    """How long each would have waited if so many were served at once, first come first served."""
    ends: list[float] = []
    waits = []
    for call in queue:
        free_s = heapq.heappop(ends) if len(ends) == slots else call.start_s
        waits.append(max(free_s - call.start_s, 0))
        heapq.heappush(ends, max(call.end_s, free_s))
    return waits


def _sample(model: TraceModel, stage: str) -> list[Task]:
    """The calls of the steps in which the stage took most. They have tokens only if nearly all do."""
    calls = model.need("cells").fetch(
        Task,
        f"""SELECT name, min(start_s) AS start_s, greatest(max(end_s), min(start_s) + 1e-6) AS end_s,
            min(writer) AS writer, min(worker_rank) AS rank, job, sum(tokens) AS tokens, min(task) AS kind,
            min(engine) AS engine
        FROM rollout_work WHERE name = $stage AND went_well AND hash(job, train_step) IN (
            SELECT step_key FROM cells WHERE name = $stage GROUP BY step_key
            QUALIFY sum(sum(calls)) OVER (ORDER BY sum(work_s) DESC) - sum(calls) < {_MAX_FITTED})
        GROUP BY name, job, coalesce(call, span) ORDER BY 2, 3 LIMIT {_MAX_FITTED}""",
        stage=stage,
    )
    if sum((call.tokens or 0) <= 0 for call in calls) > thresholds.TOKENS_MISSING_SHARE * len(calls):
        for call in calls:
            call.tokens = None
        return calls
    # One that generated nothing, such as a warm-up, has no pace and hardly held a slot.
    return [call for call in calls if call.tokens]


def _level(call: Task, took_s: float, per_token: bool = True) -> float:
    return math.log(took_s / max(call.tokens or 0, 1) if per_token else took_s)


def _late_comers_take_longer(calls: list[Task]) -> bool:
    """A quick look: does a call's time rise with the number that it finds in flight?"""
    if len(calls) < thresholds.MIN_TIMED_CALLS:
        return False
    for scope in scopes(calls):
        divided = queues(calls, scope)
        ahead = [float(count) for queue in divided for count in in_flight_at_starts(queue)]
        levels = [_level(call, call.end_s - call.start_s) for queue in divided for call in queue]
        rise = slope([list(zip(ahead, levels, strict=True))]) * deviation(ahead)
        if rise > thresholds.QUEUE_CORRELATION * max(deviation(levels), thresholds.TIMING_NOISE):
            return True
    return False


def _likeliest_pool(stage: str, calls: list[Task]) -> Pool | None:
    """The one under which the calls' times are likeliest, if that is far likelier than no pool."""
    measures = [True, False] if any(call.tokens for call in calls) else [False]
    unlimited = max(_fit([calls], len(calls), per_token) for per_token in measures)
    searches = [
        (_search(queues(calls, scope), per_token), scope) for scope in scopes(calls) for per_token in measures
    ]
    (best, *others), scope = max(searches, key=lambda search: search[0][0])
    if best.likelihood - unlimited.likelihood < thresholds.POOL_LIKELIHOOD:
        return None
    divided = queues(calls, scope)
    wait_s = fmean(
        min(wait_s, call.end_s - call.start_s)
        for queue in divided
        for call, wait_s in zip(queue, slot_waits(queue, best.slots), strict=True)
    )
    stands_out = all(best.likelihood - other.likelihood >= thresholds.POOL_LIKELIHOOD for other in others)
    pool = Pool(
        stage,
        best.slots,
        scope,
        inside=True,
        pinned=stands_out and not best.too_many and 2 * best.spread <= math.log(thresholds.PEER_RATIO),
        too_many=best.too_many,
        wait_s=wait_s,
        service_s=fmean(call.end_s - call.start_s for call in calls) - wait_s,
        most_wanted=max(count for queue in divided for count, _ in Occupancy(queue).levels()),
    )
    return pool if pool.wait_share >= thresholds.HIDDEN_WAIT_SHARE else None


def _search(divided: list[list[Task]], per_token: bool) -> list[_Fit]:
    """The numbers of slots that were tried, the likeliest first. It falls away on both sides of the best."""
    most = max(max(in_flight_at_starts(queue)) for queue in divided)
    tried: dict[int, _Fit] = {}
    choices = {round(1.2**power) for power in range(60)} | {most}
    low, high = 1, max(most, 1)
    while new := [slots for slots in choices if low <= slots <= high and slots not in tried]:
        tried |= {slots: _fit(divided, slots, per_token) for slots in new}
        best = max(tried.values()).slots
        low = max((slots for slots in tried if slots < best), default=best)
        high = min((slots for slots in tried if slots > best), default=best)
        choices = {(low + best) // 2, (best + high + 1) // 2}
    return sorted(tried.values(), reverse=True)


def _fit(divided: list[list[Task]], slots: int, per_token: bool) -> _Fit:
    """Supposes that what is left of each call after its wait is lognormal for its task."""
    kinds: dict[str | None, list[tuple[float, bool]]] = defaultdict(list)
    likelihood = 0.0
    overtakers = 0
    count = sum(map(len, divided))
    for queue in divided:
        for call, wait_s in zip(queue, slot_waits(queue, slots), strict=True):
            took_s = call.end_s - call.start_s
            if took_s - wait_s <= 1e-3 * took_s:
                # A few may overtake, as calls can reach the pool in another order than they began.
                overtakers += 1
                likelihood -= math.log(took_s) + 4
            else:
                kinds[call.kind].append((_level(call, took_s - wait_s, per_token), wait_s > 0))
                likelihood -= math.log(took_s - wait_s)
    if overtakers > thresholds.OVERTAKING_SHARE * count:
        return _Fit(-math.inf, slots)
    first: list[float] = []  # of the calls that found a slot free, each against its task's mean
    waited: list[float] = []
    for levels in kinds.values():
        mean = fmean(level for level, _ in levels)
        for level, has_waited in levels:
            (waited if has_waited else first).append(level - mean)
    spread = max(deviation(first + waited), thresholds.TIMING_NOISE)
    likelihood -= (count - overtakers) * (math.log(spread) + 1.42)
    if not (first and waited):
        return _Fit(likelihood, slots, spread)
    noise = 3 / math.sqrt(min(len(first), len(waited)))
    alike = math.log(thresholds.POOL_SERVICE_RATIO)
    # Calls that merely end together would look like a queue in which only the first takes any time.
    if abs(fmean(first) - fmean(waited)) > min(alike + noise * min(spread, 1), 4 * alike):
        return _Fit(-math.inf, slots)
    # Calls that are served out of turn favour too many slots. Then the first are quicker than any later.
    gap = sorted(waited)[len(waited) // 4] - sorted(first)[len(first) // 4]
    return _Fit(likelihood, slots, spread, too_many=gap > max(alike / 2, noise * deviation(waited)))
