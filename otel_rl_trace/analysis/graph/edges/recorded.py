"""The waits that processes looked up themselves: at locks, threads, pipes, sockets, children and Ray."""

from dataclasses import dataclass

from otel_rl_trace.analysis.graph.waits import Edge, Kind, Node, WaitGraph, Work
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.deadlocks import BETWEEN, blocked, is_unschedulable
from otel_rl_trace.analysis.tables.stacks import open_stacks
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once
from otel_rl_trace.analysis.tables.waits import Peer, Strand, recorded_waits

_SLOTS = ("lock", "pool", "semaphore")


@dataclass(eq=False, kw_only=True)
class Thread(Node):
    """A thread or a task that has no span of its own to stand for it."""

    strand: Strand


@dataclass(eq=False, kw_only=True)
class Outsider(Node):
    """A process, as another sees it."""

    peer: Peer


@dataclass(eq=False, kw_only=True)
class LostSlots(Node):
    strand: Strand  # one that waits for them


@dataclass(eq=False, kw_only=True)
class Unscheduled(Node):
    strand: Strand


@dataclass(eq=False, kw_only=True)
class HeldAtExit(Node):
    strand: Strand  # the main thread


def strand_of(graph: WaitGraph, work: Work) -> Strand | None:
    """Its own thread or task. Of many at one stack a few are recorded, and stand for all if they agree."""
    by_span = recorded_waits(graph.model).by_span
    own = next((by_span[item.span] for item in work.items if item.span in by_span), None)
    return own or _samples(graph.model).get((work.item.writer, work.stack))


@once
def _samples(model: TraceModel) -> dict[tuple[str | None, Stack | None], Strand]:
    strands = [strand for strand in recorded_waits(model).strands if strand.spans]
    stacks = open_stacks(model) if strands else {}
    alike = grouped(strands, lambda strand: (strand.process.writer, stacks.get(strand.spans[-1])))
    return {
        key: its[0] for key, its in alike.items() if key[1] and all(each.wait == its[0].wait for each in its)
    }


def add_edges(graph: WaitGraph) -> None:
    if recorded_waits(graph.model).strands:
        _Edges(graph).add()


class _Edges:
    def __init__(self, graph: WaitGraph) -> None:
        self._graph = graph
        self._recorded = recorded_waits(graph.model)
        self._blocked = blocked(graph.model)
        self._by_span = {item.span: work for work in graph.work for item in work.items}
        self._by_rollout = {item.rollout: work for work in graph.work for item in work.items}

    def add(self) -> None:
        graph = self._graph
        waiters: dict[Strand | None, list[Node]] = {}
        for work in graph.work:
            waiters.setdefault(strand_of(graph, work), []).append(work)
        for strand in self._recorded.strands:
            if self._is_held_at_exit(strand):
                graph.nodes.append(HeldAtExit(stood_s=strand.stood_s, is_stalled=True, strand=strand))
            elif strand.wait is not None:
                self._add_wait(
                    strand, waiters.get(strand) or ([] if self._work_of(strand) else [self._node(strand)])
                )
        for node in graph.nodes[:]:
            if isinstance(node, Thread) and node.strand in self._blocked.strands:
                node.is_stalled = self._is_in_a_circle(node)

    def _add_wait(self, strand: Strand, waiters: list[Node]) -> None:
        graph = self._graph
        wait = strand.wait
        assert wait is not None
        is_blocked = strand in self._blocked.strands
        is_overdue = any(isinstance(each, Work) and each.item.overdue for each in waiters)
        if wait.demand is not None and (is_unschedulable(strand) or is_overdue):
            key = "unscheduled", repr(wait.demand.bundles)
            node = graph.node(key, lambda: Unscheduled(stood_s=strand.stood_s, strand=strand))
            graph.observe(Kind.SCHEDULER, waiters, [node])
        elif wait.kind in _SLOTS:
            self._observe(
                Kind.LOCK, strand, waiters, self._holders(strand, is_blocked or is_overdue), wait.sure
            )
        elif wait.kind == "thread":
            threads = [each for each in self._recorded.holders(strand).strands if self._tells_more(each)]
            own = [each for each in waiters if not (isinstance(each, Work) and each.item.explained)]
            self._observe(Kind.THREAD, strand, own, [*map(self._node, threads)], wait.sure)
        elif wait.kind == "ray":
            servers = [each for each in self._recorded.servers(wait) if self._tells_more(each)]
            self._observe(Kind.CALL, strand, waiters, [*map(self._node, servers)], True)
        elif wait.kind in BETWEEN:
            self._add_peers(strand, waiters, is_blocked)

    def _observe(
        self, kind: Kind, strand: Strand, waiters: list[Node], targets: list[Node], is_sure: bool
    ) -> None:
        """A rollout may hold one slot and wait for another, and is then at work all the same."""
        if strand not in self._blocked.strands:
            own = [each for each in waiters if each in targets]
            waiters = [each for each in waiters if each not in own]
            for each in own:
                self._observe(
                    kind, strand, [each], [other for other in targets if other is not each], is_sure
                )
        self._graph.add(Edge(kind, waiters, list(dict.fromkeys(targets)), is_sure, False, strand))

    def _holders(self, strand: Strand, is_late: bool) -> list[Node]:
        holders = self._recorded.holders(strand)
        nodes = [
            *map(self._node, holders.strands),
            *filter(None, map(self._by_rollout.get, holders.rollouts)),
        ]
        # Slots that keep changing hands are a queue that moves.
        standing = [node for node in nodes if node.stood_s > thresholds.NOTICEABLE_S]
        # Where others give a slot back than took it, there is no ledger, and only a count.
        is_drained = strand.wait is not None and not strand.wait.held and bool(strand.wait.slots)
        is_drained = is_drained and not self._has_rollouts_at_work(strand)
        if is_late and (holders.leaked or is_drained):
            if updates := self._updates_under_way(strand):
                return standing + updates
            key = "slots", strand.process.writer, repr(strand.wait)
            standing.append(self._graph.node(key, lambda: LostSlots(stood_s=strand.stood_s, strand=strand)))
        return standing

    def _updates_under_way(self, strand: Strand) -> list[Node]:
        """A trainer may bound staleness by giving slots back only after its update."""
        own = self._graph.work_by_writer.get(strand.process.writer, [])
        phases = [work for work in own if work.item.role == "training" and not work.item.rollout]
        has_waited_since = strand.stood_s - thresholds.NOTICEABLE_S
        return [work for work in phases if not work.item.overdue and work.item.age_s >= has_waited_since]

    def _has_rollouts_at_work(self, strand: Strand) -> bool:
        for work in self._graph.work:
            other = strand_of(self._graph, work)
            if work.item.role not in (None, "queue") and (other is None or other.wait != strand.wait):
                return True
        return False

    def _add_peers(self, strand: Strand, waiters: list[Node], is_blocked: bool) -> None:
        graph = self._graph
        peers = self._recorded.peers(strand.process.host, strand.wait)
        stopped = [peer for peer in peers if peer.seen and peer.seen.state == "stopped"]
        works = [each for each in waiters if isinstance(each, Work)]
        if stopped and (is_blocked or any(work.item.overdue for work in works)):
            targets = [self._stopped(peer, strand) for peer in stopped]
            graph.add(Edge(Kind.PROCESS, [*works], targets, is_blocked, False, strand))
        elif is_blocked:
            nodes = [node for peer in peers for node in self._nodes_of(peer, strand.stood_s)]
            # A launcher is in a circle only for the pipes that it has handed on.
            targets = [node for node in nodes if isinstance(node, Work)] if works else []
            graph.add(Edge(Kind.CHANNEL, waiters, targets or nodes, self._blocked.is_sure, False, strand))
        elif len(peers) == 1 and peers[0].traced is not None:
            theirs = graph.work_by_writer.get(peers[0].traced.writer, [])
            graph.infer(Kind.CHANNEL, works, [work for work in theirs if work.is_stalled], evidence=strand)

    def _stopped(self, peer: Peer, strand: Strand) -> Node:
        if peer.traced is not None and peer.traced.life == "stopped":
            return self._graph.halt(peer.traced.writer)
        return self._graph.node(peer.pid, lambda: Outsider(stood_s=strand.stood_s, peer=peer))

    def _nodes_of(self, peer: Peer, stood_s: float) -> list[Node]:
        """What stands for a process of which no thread can go on."""
        if peer.pid not in self._blocked.processes:
            return []
        strands = self._recorded.by_writer.get(peer.traced.writer, []) if peer.traced else []
        if strands:
            outward = [each for each in strands if each.wait and each.wait.kind in BETWEEN]
            telling = [each for each in strands if self._work_of(each)] or outward or strands[:1]
            return [*map(self._node, telling)]
        known = len(self._graph.nodes)
        node = self._graph.node(peer.pid, lambda: Outsider(stood_s=stood_s, peer=peer))
        if len(self._graph.nodes) > known and peer.seen is not None:
            further = [each for wait in peer.seen.waits for each in self._recorded.peers(peer.pid[0], wait)]
            targets = [each for other in further for each in self._nodes_of(other, stood_s)]
            self._graph.add(Edge(Kind.CHANNEL, [node], targets, self._blocked.is_sure, False))
        return [node]

    def _tells_more(self, strand: Strand) -> bool:
        """Otherwise the waiter's own sentence says where it stands."""
        has_holders = strand.wait is not None and (bool(strand.wait.held) or strand.wait.demand is not None)
        return self._work_of(strand) is not None or has_holders or strand in self._blocked.strands

    def _work_of(self, strand: Strand) -> Work | None:
        found = [self._by_span.get(span) for span in reversed(strand.spans)]
        return next(filter(None, [*found, *map(self._by_rollout.get, sorted(strand.rollouts))]), None)

    def _node(self, strand: Strand) -> Node:
        work = self._work_of(strand)
        return work or self._graph.node(strand, lambda: Thread(stood_s=strand.stood_s, strand=strand))

    def _is_held_at_exit(self, strand: Strand) -> bool:
        writer = strand.process.writer
        is_exiting = strand.waiter.is_main and self._recorded.records[writer].exiting
        has_work = writer in self._graph.work_by_writer  # a job may well run in its other threads
        is_joining = strand.wait is not None and strand.wait.kind in ("thread", "child")
        return is_exiting and is_joining and not has_work and not self._is_in_a_standoff(strand)

    def _is_in_a_standoff(self, strand: Strand) -> bool:
        """Its queue's thread cannot write to a parent that is waiting for it to end."""
        threads = self._recorded.holders(strand).strands
        return strand in self._blocked.strands and any(each.wait and each.wait.writes for each in threads)

    def _is_in_a_circle(self, start: Node) -> bool:
        reached = [start]
        for node in reached:
            edge = self._graph.edge_of.get(node)
            if edge is not None and start in edge.targets:
                return True
            reached += [each for each in edge.targets if each not in reached] if edge else []
        return False
