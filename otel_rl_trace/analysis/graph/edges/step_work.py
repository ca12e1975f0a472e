"""A phase waits for the work that it oversees, and rollouts for a phase that has paused them."""

from otel_rl_trace.analysis.graph.edges.locks import waits_for_a_turn
from otel_rl_trace.analysis.graph.edges.repeats import Endless
from otel_rl_trace.analysis.graph.waits import Kind, Node, WaitGraph, Work
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.open_items import WORKING_ROLES
from otel_rl_trace.analysis.tables.producers import waits_for_rollouts

_WAITS_OF_A_REFIT = ("drain", "pause", "abort", "wait")


def add_edges(graph: WaitGraph) -> None:
    if not any(work.item.unusual for work in graph.work):
        return
    endless = [node for node in graph.nodes if isinstance(node, Endless)]
    for run, its_work in grouped(graph.work, lambda work: work.item.run).items():
        rollouts = [work for work in its_work if work.item.rollout]
        phases = [work for work in its_work if not work.item.rollout]
        working = [work for work in phases if not _only_waits(work.item)]
        looping = [node for node in endless if node.repeat.run == run and node.repeat.rollout]
        standing = [work for work in phases if work.stood_s > thresholds.NOTICEABLE_S]
        for waiters in grouped(standing, lambda work: _place(work.item)).values():
            _add_oversight(graph, waiters, [*rollouts, *looping], working)
        _add_pauses(graph, rollouts, [work for work in working if work.is_stalled])
        _add_gates(graph, rollouts, [work for work in working if work.item.role in WORKING_ROLES])


def is_fed_by_rollouts(graph: WaitGraph, phase: OpenItem) -> bool:
    """Whether it waits for what rollouts make, and does no work of its own."""
    if _only_waits(phase):
        return True
    return phase.role in (None, "generation") and waits_for_rollouts(graph.model, phase.stage)


def _only_waits(phase: OpenItem) -> bool:
    if phase.kind == "refit":
        return any(word in phase.stage for word in _WAITS_OF_A_REFIT)
    return phase.role == "queue"


def _place(phase: OpenItem) -> tuple[object, ...]:
    return phase.kind, phase.stage, phase.train_step, phase.explained, _detail(phase)


def _detail(phase: OpenItem) -> tuple[bool, bool]:
    """A driver's span says less than a rank's, and one with no role less than one that has."""
    return phase.rank is not None or phase.process_rank is not None, phase.role is not None


def _add_oversight(graph: WaitGraph, waiters: list[Work], rollouts: list[Node], working: list[Work]) -> None:
    phase = waiters[0].item
    targets: list[Node] = []
    if phase.explained or (phase.unusual and is_fed_by_rollouts(graph, phase)):
        targets += rollouts
    else:
        targets += [work for work in rollouts if isinstance(work, Work) and _began_inside(work.item, phase)]
    if phase.kind != "refit":
        writers = {work.item.writer for work in waiters}
        own = set(waiters)
        targets += [work for work in working if work not in own and _oversees(phase, writers, work.item)]
    graph.infer(Kind.STEP, waiters, targets)


def _began_inside(rollout: OpenItem, phase: OpenItem) -> bool:
    """And is at work there. A phase may be named for training, and yet hold its step's rollouts."""
    is_at_work = rollout.role not in (None, "queue") and not rollout.between_stages
    is_of_its_step = phase.kind == "step" and rollout.train_step == phase.train_step
    return is_at_work and is_of_its_step and rollout.age_s <= phase.age_s and phase.role == "training"


def _oversees(phase: OpenItem, writers: set[str | None], other: OpenItem) -> bool:
    if other.explained:
        return False
    if _only_waits(phase) or (phase.explained and other.kind == "refit"):
        return True
    if phase.kind != "step":
        return phase.explained
    is_elsewhere = other.writer not in writers or other.rank != phase.rank
    return other.train_step == phase.train_step and is_elsewhere and _detail(other) > _detail(phase)


def _add_gates(graph: WaitGraph, rollouts: list[Work], training: list[Work]) -> None:
    """A trainer that bounds staleness gives the slots back itself, and its first update has no baseline."""
    gated = [work for work in rollouts if work not in graph.edge_of and waits_for_a_turn(work)]
    for writer, waiters in grouped(gated, lambda work: work.item.writer).items():
        graph.infer(Kind.PAUSE, waiters, [work for work in training if work.item.writer == writer])


def _add_pauses(graph: WaitGraph, rollouts: list[Work], stalled: list[Work]) -> None:
    """Several rollouts stand in a stage that none has come through since the phase stalled."""
    phases = [work for work in stalled if work.item.role not in (None, "generation")]
    free = [work for work in rollouts if work not in graph.edge_of]
    for waiters in grouped(free, lambda work: work.item.stage).values():
        first = waiters[0].item
        writers = {work.item.writer for work in waiters}
        if first.between_stages or first.role == "queue":
            pausing = phases
        else:
            pausing = [
                work for work in phases if (first.role, work.item.role) == ("generation", "weight_sync")
            ]
        # Those that had almost ended may still do so.
        still_s = (first.stage_idle_s or first.age_s) + thresholds.NOTICEABLE_S
        if first.between_stages:
            still_s += first.longest_s or still_s
        pausing = [work for work in pausing if work.item.writer in writers] or pausing
        if sum(len(work.items) for work in waiters) > 1:
            graph.infer(Kind.PAUSE, waiters, [work for work in pausing if work.stood_s < still_s])
