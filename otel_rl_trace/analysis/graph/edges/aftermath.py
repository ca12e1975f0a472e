"""Leads what the other edges have left at a dead process or thread on to how that ended."""

from dataclasses import dataclass

from otel_rl_trace.analysis.graph.edges.collectives import Departed, Rank
from otel_rl_trace.analysis.graph.edges.crashes import Crashed
from otel_rl_trace.analysis.graph.edges.recorded import strand_of
from otel_rl_trace.analysis.graph.waits import Edge, Failed, Halt, Kind, Node, WaitGraph, Work
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.cascades import is_hearsay, origin_of_error
from otel_rl_trace.analysis.tables.deadlocks import INSIDE, blocked
from otel_rl_trace.analysis.tables.endings import Ending, endings
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.producers import Failure

_MAX_THREADS = 8  # each takes a query


@dataclass(eq=False, kw_only=True)
class DeadThread(Node):
    """Threads or tasks of one process that the same error ended, outside any rollout."""

    alike: list[Ending]  # the latest last
    origin: Failure | None


def add_edges(graph: WaitGraph) -> None:
    for crashed in [node for node in graph.nodes if isinstance(node, Crashed)]:
        cascade = crashed.cascade
        if crashed.gave_up or cascade.is_past:
            continue
        graph.observe(Kind.PROCESS, [node for node in graph.nodes if _is_part(node, crashed)], [crashed])
        waiting = [work for work in graph.work if _lost_its_pipe(graph, work, crashed)]
        if not cascade.went_on:
            waiting = [work for work in graph.work if _may_wait_for_a_process(graph, work, crashed)] + waiting
        graph.infer(Kind.PRODUCER, list(dict.fromkeys(waiting)), [crashed])
    _add_threads(graph)


def _is_part(node: Node, crashed: Crashed) -> bool:
    writers = crashed.cascade.writers
    if isinstance(node, Failed):
        is_since = node.stood_s <= crashed.stood_s + thresholds.NOTICEABLE_S
        return is_since and (node.failure.writer in writers or is_hearsay(node.failure.error))
    if isinstance(node, Halt):
        return node.process.writer in writers
    if isinstance(node, Departed):
        return node.peer.writer in writers
    return isinstance(node, Rank) and node.writer in writers


def _is_unexplained(graph: WaitGraph, work: Work) -> bool:
    edge = graph.edge_of.get(work)
    return not work.item.explained and (edge is None or edge.kind in (Kind.COUNTERPART, Kind.CHANNEL))


def _lost_its_pipe(graph: WaitGraph, work: Work, crashed: Crashed) -> bool:
    """It stopped with the crash, at a pipe that no other process has. Other engines may well go on."""
    strand = strand_of(graph, work)
    is_orphan = strand and strand.wait and strand.wait.kind == "pipe" and not strand.wait.pids
    is_then = abs(work.stood_s - crashed.stood_s) < thresholds.SURE_WAIT_S
    is_near = work.item.host == crashed.cascade.first.host
    return bool(is_orphan) and is_then and is_near and work.item.overdue and _is_unexplained(graph, work)


def _may_wait_for_a_process(graph: WaitGraph, work: Work, crashed: Crashed) -> bool:
    """It stands at something that another process must end, and nothing of its kind has ended since."""
    item = work.item
    strand = strand_of(graph, work)
    wait = strand and strand.wait
    is_starved = item.stage_idle_s is None or item.stage_idle_s > crashed.stood_s - thresholds.SURE_WAIT_S
    if (
        not wait
        or not is_starved
        or not _is_unexplained(graph, work)
        or work.stood_s < thresholds.SURE_WAIT_S
    ):
        return False
    if wait.kind in ("pipe", "process pool", "shared lock"):
        is_near = item.host == crashed.cascade.first.host
        is_sure = crashed.cascade.is_traced or wait.kind == "process pool"
        return is_near and (item.overdue or (is_sure and item.limit_s is None))
    return item.overdue and wait.kind in ("socket", "queue") and not wait.pids and not wait.name


def _add_threads(graph: WaitGraph) -> None:
    model = graph.model
    known = processes(model)
    dead = [each for each in endings(model) if each.thread and known[each.writer].life != "earlier launch"]
    kinds = grouped(dead, lambda each: (each.writer, each.raised and each.raised.stack))
    for alike in list(kinds.values())[-_MAX_THREADS:]:
        last = alike[-1]
        ago_s = model.liveness.now_s - last.at_s
        origin = origin_of_error(model, last)
        if (origin is not None and origin.rollout is not None) or is_hearsay(last.error):
            continue  # that is a failed rollout, or another's failure
        node = DeadThread(stood_s=ago_s, alike=alike, origin=origin)
        node.is_stalled = not last.unread and ago_s >= thresholds.SURE_WAIT_S
        graph.nodes.append(node)
        failed = [each for each in graph.nodes if isinstance(each, Failed) and origin]
        graph.observe(
            Kind.PROCESS, [each for each in failed if origin and each.failure.span == origin.span], [node]
        )
        for work in graph.work_by_writer.get(last.writer, []):
            strand = strand_of(graph, work)
            is_inside = strand is not None and strand.wait is not None and strand.wait.kind in INSIDE
            # A thread that died steps ago has not been missed.
            is_recent = (
                last.unread or work.item.usual_s is None or ago_s < work.stood_s + thresholds.CASCADE_S
            )
            if work.item.overdue and is_inside and is_recent and _is_unexplained(graph, work):
                is_sure = strand is not None and strand.pid in blocked(model).processes
                graph.add(Edge(Kind.PRODUCER, [work], [node], is_sure, blames=False))
