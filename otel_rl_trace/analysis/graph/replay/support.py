"""The checks that a recording can tell what its rollouts would do under a change."""

import math

from otel_rl_trace.analysis.graph.loops import blockers
from otel_rl_trace.analysis.graph.pools import slowdown_under_load
from otel_rl_trace.analysis.graph.replay.recording import Recording, Unsupported
from otel_rl_trace.analysis.graph.replay.tasks import by_stage
from otel_rl_trace.analysis.results.phrases import percent, times
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import Occupancy
from otel_rl_trace.analysis.tables.trace_model import TraceModel


def require_turns(found: Recording) -> None:
    """The trainer must stand still while the rollouts run."""
    beside_s = 0.0
    for step in found.steps:
        if step.graph is not None:
            load = Occupancy(step.graph.leaves)
            trainers = [stint for stint in step.stints if stint.part in ("training", "weight_sync")]
            beside_s += sum(
                min(load.call_s(each.start_s, each.end_s), each.end_s - each.start_s) for each in trainers
            )
    if beside_s > thresholds.SLACK_SHARE * sum(step.took_s for step in found.steps):
        raise Unsupported(
            "it already trains or syncs weights while rollouts run, so either may hold a step up"
        )


def require_rollouts(model: TraceModel, found: Recording) -> None:
    """Each rollout's time must be its own work, or a wait that the replay can make again."""
    if not found.graphs:
        raise Unsupported("its steps have no rollouts")
    for blocker in blockers(model):
        raise Unsupported(f"{blocker.stage} blocks an event loop, so other spans' times are not their own")
    tasks = [task for graph in found.graphs for task in graph.tasks]
    working_s = sum((task.end_s - task.start_s) * len(task.rollouts) for task in tasks if not task.children)
    unexplained_s = 0.0
    for task in tasks:
        if any(
            parent.role not in (None, "queue") and parent.writer == task.writer for parent in task.parents
        ):
            working_s += task.lag_s * len(task.rollouts)
        else:
            unexplained_s += task.lag_s * len(task.rollouts)
    if unexplained_s > thresholds.WASTEFUL_SHARE * (working_s + unexplained_s):
        share = percent(unexplained_s / (working_s + unexplained_s))
        raise Unsupported(
            f"rollouts spend {share} of their time waiting for something that the trace does not show"
        )


def require_whole_rollouts(found: Recording, longer_than_s: float = math.inf) -> None:
    """A rollout that was cut off does not say how long it would have run."""
    aborted = sum(took_s < longer_than_s for step in found.steps for took_s in step.aborted_after_s)
    share = aborted / sum(step.rollouts for step in found.steps)
    if share > thresholds.ABORTED_SHARE:
        raise Unsupported(
            f"{percent(share)} of its rollouts were aborted, and their full lengths are not known"
        )


def require_own_ends(found: Recording) -> None:
    """The trace must say when each rollout was done."""
    leaves = [task for graph in found.graphs for task in graph.leaves]
    shared_s = sum(
        (task.end_s - task.start_s) * len(task.rollouts)
        for task in leaves
        if task.is_shared and task.role != "reward"
    )
    if shared_s > sum(task.end_s - task.start_s for task in leaves if not task.is_shared):
        raise Unsupported("its rollouts run in calls over lists, which do not show when each one was done")


def require_steady_speed(found: Recording) -> None:
    """A token must take as long whatever else its engine does, since other loads were never seen."""
    for stage, tasks in by_stage(found.graphs).items():
        slowdown = slowdown_under_load(tasks)
        if slowdown > thresholds.PEER_RATIO:
            raise Unsupported(
                f"a token in {stage} takes {times(slowdown)} as long when more calls run, "
                "and the trace does not show the engine at other loads"
            )


def require_known_slots(found: Recording) -> None:
    """An estimate of a pool's slots may be wrong by a multiple, and so would be all that rests on it."""
    for pool in found.pools.values():
        if pool.is_measured and not pool.pinned:
            raise Unsupported(f"calls queue inside {pool.stage} for an engine's cache, and not for its slots")
        if not pool.pinned:
            raise Unsupported(
                f"calls seem to queue inside {pool.stage}, and their times do not pin down "
                "how many run at once"
            )
