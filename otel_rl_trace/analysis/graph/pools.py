"""Pools: stages of which only so many calls run at once.

Calls wait for a slot either before their spans, where the trace shows it, or inside them, where the number of
slots can only be estimated from how long the calls took.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from statistics import fmean, median

from otel_rl_trace.analysis.graph.hidden_queues import hidden_pools, slot_waits
from otel_rl_trace.analysis.graph.replay.batches import latest_batches, rollout_spans
from otel_rl_trace.analysis.graph.replay.tasks import Graph, Pool, Task, body_name, by_stage, queues, scopes
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.peers import deviation, student_tail
from otel_rl_trace.analysis.tables.calls import Occupancy, grouped
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once


@once
def pools(model: TraceModel) -> dict[str, Pool]:
    """By stage, as the latest batches show them. Of two on one stage, the inner one sets the pace."""
    graphs = [Graph(spans) for spans in rollout_spans(model, latest_batches(model)).values()]
    for stage, tasks in by_stage(graphs).items():
        if _is_held_throughout(stage, tasks):
            for graph in graphs:
                graph.wrap_bodies(stage)
    seen = [_best_pool(stage, tasks) for stage, tasks in by_stage(graphs).items()]
    # Calls that are let in at an even pace keep an even number in flight, as a pool does.
    paced = set(model.need("dispatch").column("SELECT DISTINCT name FROM late_calls"))
    return {pool.stage: pool for pool in seen if pool and paced.isdisjoint(pool.waits_in)} | hidden_pools(
        model
    )


def take_out_waits(graph: Graph, known: Mapping[str, Pool]) -> None:
    """Leave each task only its own time, since a replay makes the queues again."""
    for stage in by_stage([graph]):
        if body_name(stage) in known:
            graph.wrap_bodies(stage)
    if not known:
        graph.find_rounds(new_stages_only=False)
    for stage, tasks in by_stage([graph]).items():
        if stage not in known:
            continue
        pool = known[stage]
        if pool.inside:
            for queue in queues(tasks, pool.scope):
                for task, wait_s in _waits_inside(queue, pool):
                    task.start_s = min(task.start_s + wait_s, task.end_s)
        else:
            for task, asked_s, free_s in list(_turns(pool, tasks)):
                if asked_s < free_s:
                    task.lag_s = asked_s - task.ready_s


def _waits_inside(queue: list[Task], pool: Pool) -> list[tuple[Task, float]]:
    """Calls that are sent together reach an engine in any order, so one may end before its turn."""
    waits = list(zip(queue, slot_waits(queue, pool.slots), strict=True))
    if pool.is_measured and any(task.start_s + wait_s >= task.end_s for task, wait_s in waits):
        queue = sorted(queue, key=lambda task: task.end_s)
        return list(zip(queue, slot_waits(queue, pool.slots), strict=True))
    return waits


def most_at_once(tasks: list[Task], scope: str) -> int:
    """In one queue. Calls may seem to overlap for a moment as a slot changes hands, which does not count."""
    time_at: dict[int, float] = defaultdict(float)
    for queue in queues(tasks, scope):
        for count, time_s in Occupancy(queue).levels():
            time_at[count] += time_s
    brief_s = thresholds.HANDOVER_SHARE * sum(time_at.values())
    for count in sorted(time_at, reverse=True):
        brief_s -= time_at[count]
        if brief_s < 0:
            return count
    return 1


def slowdown_under_load(tasks: list[Task]) -> float:
    """How many times longer a token takes when its worker has more calls. 1 if that may be chance."""
    sharing = []
    queueing = []
    for calls in grouped(tasks, lambda task: (task.writer, task.rank)).values():
        occupancy = Occupancy(calls)
        for call in calls:
            if call.tokens and not call.children and call.end_s > call.start_s:
                pace = math.log((call.end_s - call.start_s) / max(call.tokens, 1))
                sharing.append((occupancy.mean_during(call), pace))
                queueing.append((float(occupancy.at(call.start_s)), pace))
    return max(_rise(sharing), _rise(queueing))


def _rise(points: list[tuple[float, float]]) -> float:
    """Of the paces under the highest loads against the lowest, given each call's load and log of its pace."""
    loads = [load for load, _ in points]
    if not loads or max(loads) < thresholds.PEER_RATIO * min(loads):
        return 1
    middle = (min(loads) + max(loads)) / 2
    quiet = [pace for load, pace in points if load <= middle]
    busy = [pace for load, pace in points if load > middle]
    error = deviation(busy) * math.sqrt(1 / len(quiet) + 1 / len(busy))
    error = max(error, deviation(quiet) / math.sqrt(len(quiet)))
    if student_tail(fmean(busy) - fmean(quiet), error, len(busy) - 1) > thresholds.RISK:
        return 1
    return math.exp(median(busy) - median(quiet))


def _is_held_throughout(stage: str, tasks: list[Task]) -> bool:
    """Whether a slot is held over all the spans inside this stage's, and not only over the first."""
    parents = [task for task in tasks if task.children and not task.is_shared]
    if all(len(task.children) < 2 for task in parents):
        return False
    whole = _best_pool(stage, [task.body() for task in parents])
    if whole is None:
        return False
    ((first, _),) = Counter(task.children[0].name for task in parents).most_common(1)
    part = _best_pool(first, [child for task in parents for child in task.children if child.name == first])
    return part is None or part.fullness < whole.fullness


def _best_pool(stage: str, tasks: list[Task]) -> Pool | None:
    """The pool that was full while these calls waited to start, if there is one."""
    if sum(task.lag_s for task in tasks) <= thresholds.POOL_WAIT_SHARE * _total_s(tasks):
        return None
    best = None
    for scope in scopes(tasks):
        pool = _supposed_pool(stage, tasks, scope)
        if pool.fullness >= thresholds.POOL_FULLNESS and (best is None or _fits_better(pool, best)):
            best = pool
    return best


def _fits_better(narrower: Pool, wider: Pool) -> bool:
    """Several queues that are all full look like one, but then calls overtake those in the other queues."""
    if abs(narrower.fullness - wider.fullness) > 2 * thresholds.HANDOVER_SHARE:
        return narrower.fullness > wider.fullness
    return wider.overtaken - narrower.overtaken > thresholds.OVERTAKING_SHARE


def _supposed_pool(stage: str, tasks: list[Task], scope: str) -> Pool:
    pool = Pool(stage, most_at_once(tasks, scope), scope)
    occupancies = {pool.queue_of(queue[0]): Occupancy(queue) for queue in queues(tasks, scope)}
    waits = []
    handovers = []
    taken_s = 0.0
    overtaken = 0
    last_asked: dict[Hashable, float] = defaultdict(float)
    for task, asked_s, free_s in _turns(pool, tasks):
        key = pool.queue_of(task)
        last_asked[key] = max(last_asked[key], asked_s)
        if asked_s < free_s:
            overtaken += asked_s < last_asked[key]
            taken_s += occupancies[key].call_s(asked_s, task.start_s)
            waits.append((task, asked_s))
            handovers.append(task.start_s - free_s)
    waited_s = sum(task.start_s - asked_s for task, asked_s in waits)
    if len(waits) < 2 or waited_s <= thresholds.POOL_WAIT_SHARE * _total_s(tasks):
        return pool
    unseen = [task for task, _ in waits if task.queued_from_s is None]
    asking = [Task(stage, asked_s, task.end_s, task.writer, task.rank, task.job) for task, asked_s in waits]
    return pool._replace(
        wait_s=waited_s / len(tasks),
        service_s=_total_s(tasks) / len(tasks),
        most_wanted=most_at_once([*asking, *(set(tasks) - {task for task, _ in waits})], scope),
        waits_in=_callers(unseen) if 2 * len(unseen) > len(waits) else (),
        pinned=slowdown_under_load(tasks) <= thresholds.PEER_RATIO,
        handover_s=max(median(handovers), 0),
        fullness=taken_s / (pool.slots * waited_s),
        overtaken=overtaken / len(waits),
    )


def _turns(pool: Pool, tasks: list[Task]) -> Iterator[tuple[Task, float, float]]:
    """Each task, when it asked for a slot, and when its slot had become free.

    Where no span says when it asked, it had the usual lag of the calls that found a slot free.
    """
    free_from: dict[Task, float] = {}
    for queue in queues(tasks, pool.scope):
        ends = [-math.inf] * pool.slots + sorted(task.end_s for task in queue)
        free_from.update(zip(queue, ends, strict=False))
    usual_s = median(task.lag_s for task in tasks if free_from[task] <= task.ready_s)
    for task, free_s in free_from.items():
        asked_s = max(task.queued_from_s or task.ready_s + usual_s, task.ready_s)
        yield task, min(asked_s, task.start_s), free_s


def _callers(tasks: Iterable[Task]) -> tuple[str, ...]:
    """The stages whose spans hold these tasks' waits, and do not say that they are a queue."""
    parents = (parent for task in tasks for parent in task.parents)
    return tuple(sorted({each.name for each in parents if not each.is_shared and each.role != "queue"}))


def _total_s(tasks: list[Task]) -> float:
    return sum(task.end_s - task.start_s for task in tasks)
