"""What was open in a process that crashed, or fell with it, waits for the first cause."""

import signal
from dataclasses import dataclass

from otel_rl_trace.analysis.graph.waits import Kind, Node, WaitGraph
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.cascades import Cascade, Manner, cascades, manner_of
from otel_rl_trace.analysis.tables.ranks import waited_in_a_collective


@dataclass(eq=False, kw_only=True)
class Crashed(Node):
    cascade: Cascade
    gave_up: bool  # it may have ended because the job hung, and is then no cause


def add_edges(graph: WaitGraph) -> None:
    for cascade in cascades(graph.model):
        first = cascade.first
        ago_s = max(graph.model.liveness.now_s - cascade.began_s, 0)
        own = graph.work_by_writer.get(first.writer, [])
        if first.reason and not (first.out_of_memory or cascade.ended_the_job) and not cascade.later:
            continue  # Ray's word alone is told with the work that it cost, if any
        hung = {work for work in graph.work if work.item.limit_s and work.stood_s - ago_s > work.item.limit_s}
        was_ended = first.signal in (signal.SIGABRT, signal.SIGKILL) and not first.out_of_memory
        had_hung = bool(hung.intersection(own)) or waited_in_a_collective(graph.model, first.writer)
        gave_up = manner_of(first) is Manner.TIMED_OUT or (was_ended and had_hung)
        crashed = Crashed(stood_s=ago_s, is_stalled=cascade.is_traced, cascade=cascade, gave_up=gave_up)
        graph.nodes.append(crashed)
        if gave_up or cascade.went_on or cascade.is_past:
            continue
        graph.observe(Kind.PROCESS, own, [crashed], blames=True)
        fallen = [work for work in graph.work if work.item.writer in cascade.writers or cascade.ended_the_job]
        graph.observe(Kind.PROCESS, [work for work in fallen if work not in hung], [crashed])


def is_settled(crashed: Crashed) -> bool:
    """One that only tells of another's death waits until that one's heartbeats would be missed."""
    cascade = crashed.cascade
    is_told = manner_of(cascade.first) is Manner.LOST_A_PEER
    return not is_told or cascade.ended_the_job or crashed.stood_s > thresholds.HANDOVER_LIMIT_S
