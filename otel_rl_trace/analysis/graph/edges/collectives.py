"""Ranks in a collective wait for those that have not entered it.

Who has entered is told by torch's count of collectives, and by each rank's visits to a stage.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from otel_rl_trace.analysis.graph.waits import Edge, Kind, Node, WaitGraph, Work
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.cascades import cascades
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.producers import gave_up_waiting, origin_of
from otel_rl_trace.analysis.tables.ranks import GroupRank, Peer, peers, process_groups

_MAX_STAGES = 6  # each takes a query

Member = tuple[str, int | None]  # a process, and a rank in it


@dataclass
class Collective:
    """The evidence of these edges."""

    stage: str
    waiters: list[Member]
    work: list[Work]  # the waiters'
    waited_s: float
    overdue: bool
    visits: int = 0  # that each waiter has begun, where spans are counted
    absent: dict[Node, Member] = field(default_factory=dict)
    purpose: str | None = None  # of its group
    is_dumped: bool = False  # then it is not known for how long they had waited

    @property
    def place(self) -> str:
        return self.stage if self.purpose is None else f"{self.stage} of {self.purpose}"


@dataclass(eq=False, kw_only=True)
class Rank(Node):
    """One that is in no span."""

    writer: str


@dataclass(eq=False, kw_only=True)
class Unheard(Node):
    """The ranks of a group of which there is no record, while all the others wait."""

    ranks: list[int]


@dataclass(eq=False, kw_only=True)
class Departed(Node):
    """A rank that ended the stage around its visits after fewer than its peers."""

    peer: Peer


@dataclass(eq=False, kw_only=True)
class Surplus(Node):
    """A few ranks began one visit more than the rest, who have left."""

    left: list[Peer]


@dataclass(eq=False, kw_only=True)
class Mismatch(Node):
    """Ranks that have entered as many collectives as each other, and wait in different ones."""

    sides: list[list[GroupRank]]  # the ranks in each collective, the fewest first

    @property
    def odd(self) -> list[GroupRank]:
        """None in a tie."""
        return [rank for side in self.sides if len(side) < len(self.sides[-1]) for rank in side]


def add_edges(graph: WaitGraph) -> None:
    """A node keeps its first edge of a kind, and visits say more of a missing rank than counts do."""
    groups = process_groups(graph.model)
    if graph.model.liveness.state == "ended" and not cascades(graph.model):
        groups = [group for group in groups if group[0].is_dumped]
    for group in groups:
        _add_mismatch(graph, group)
    counted = [edge for group in groups for edge in _by_counts(graph, group)]
    missed = {writer for edge in counted for writer, _ in collective_of(edge).absent.values()}
    waiting = [work for work in graph.work if _may_wait_for_ranks(work.item) and not _is_around(work.item)]
    stages = grouped(waiting, lambda work: (work.item.stage, work.item.version, work.item.train_step))
    for alike in sorted(stages.values(), key=len, reverse=True)[:_MAX_STAGES]:
        for edge in _by_visits(graph, alike):
            edge.observed |= any(writer in missed for writer, _ in collective_of(edge).absent.values())
            graph.add(edge)
    for edge in counted:
        graph.add(edge)
    for group in groups:
        _add_transfers(graph, group)
    for group in groups:
        _add_queued(graph, group, has_a_cause=bool(counted))


def collective_of(edge: Edge) -> Collective:
    assert isinstance(edge.evidence, Collective)
    return edge.evidence


def member_of(item: OpenItem) -> Member:
    return str(item.writer), item.process_rank if item.rank is None else item.rank


def _is_around(item: OpenItem) -> bool:
    """It is the span around its step's rollouts."""
    return item.explained and (item.between_stages or item.stage == "train.step" or not item.overdue)


def _may_wait_for_ranks(item: OpenItem) -> bool:
    if item.rollout is not None:
        return item.unusual and item.role not in ("generation", "tool", "reward")
    return item.unusual or (item.limit_s is None and item.idle_s > thresholds.SURE_WAIT_S)


def _edge(graph: WaitGraph, found: Collective, absent: list[Peer] | list[GroupRank], observed: bool) -> Edge:
    for each in absent:
        found.absent[_node_of(graph, each)] = each.writer, each.rank
    with_work = {work.item.writer for work in found.work}
    outside = [_outside(graph, member) for member in found.waiters if member[0] not in with_work]
    return Edge(Kind.COLLECTIVE, [*found.work, *outside], [*found.absent], observed, False, found)


def _node_of(graph: WaitGraph, absent: Peer | GroupRank) -> Node:
    """What stands for a missing rank."""
    member = absent.writer, absent.rank
    if isinstance(absent, Peer) and absent.failed_span is not None:
        return graph.failed(origin_of(graph.model, absent.failed_span))
    if processes(graph.model)[absent.writer].has_stopped:
        return graph.halt(absent.writer)
    if isinstance(absent, Peer) and absent.has_left:
        peer = absent
        return graph.node(("left", member), lambda: Departed(stood_s=0, peer=peer))
    own = [
        work
        for work in graph.work_by_writer.get(absent.writer, [])
        if member_of(work.item)[1] in (absent.rank, work.item.process_rank)
    ]
    if not own:
        return _outside(graph, member)
    return min(
        own,
        key=lambda work: (
            work.item.explained,
            member_of(work.item) != member,
            not work.item.overdue,
            work.item.between_stages,
        ),
    )


def _outside(graph: WaitGraph, member: Member) -> Node:
    return graph.node(member, lambda: Rank(stood_s=0, writer=member[0]))


def _by_visits(graph: WaitGraph, alike: list[Work]) -> Iterator[Edge]:
    """`alike` stand in one stage of one step or refit."""
    everyone = peers(graph.model, alike[0].item.span)
    if len(everyone) < 2 or any(peer.inside > 1 for peer in everyone):
        return  # a rank makes one visit at a time
    known = processes(graph.model)
    inside = [peer for peer in everyone if peer.inside and not known[peer.writer].has_stopped]
    visits = max((peer.begun for peer in inside), default=0)
    waiters = [peer for peer in inside if peer.begun == visits]
    members = [(peer.writer, peer.rank) for peer in waiters]
    waiting = set(members)
    work = [each for each in alike if member_of(each.item) in waiting]
    if not work:
        return
    first = work[0].item
    found = Collective(
        first.stage, members, work, first.idle_s, any(each.item.overdue for each in work), visits
    )
    has_history = any(peer.overlap is not None for peer in waiters)
    others = [peer for peer in everyone if (peer.writer, peer.rank) not in waiting]
    others = [peer for peer in others if _goes_along(peer, waiters, has_history)]
    behind = [peer for peer in others if peer.done < visits and not peer.moved_on]
    failed = {peer for peer in behind if _failed_first(peer, waiters)}
    broken = [peer for peer in behind if peer in failed or known[peer.writer].has_stopped]
    if broken and len(failed) <= len(waiters):
        yield _edge(graph, found, broken, True)
        return
    in_lockstep = len({peer.before for peer in waiters + behind}) == 1 and (has_history or len(waiters) > 1)
    # A lone one in a stage that another has come through waits for nobody.
    has_hung_alone = len(waiters) == 1 and len(behind) < len(others)
    if not first.unusual or not in_lockstep or has_hung_alone:
        return
    are_the_few = len(behind) > len(waiters) or (
        len(behind) == len(waiters) and visits > waiters[0].before > 0
    )
    if not behind:
        yield from _by_stacks(found)
    elif are_the_few and all(peer.has_left for peer in behind):
        surplus = Surplus(stood_s=first.idle_s, left=behind)
        yield Edge(Kind.COLLECTIVE, [*work], [surplus], True, True, found)
    elif len(behind) <= len(waiters) or all(_is_late(graph, peer) for peer in behind):
        yield _edge(graph, found, behind, len(waiters) > 1)


def _goes_along(peer: Peer, waiters: list[Peer], has_history: bool) -> bool:
    """Whether it makes its visits when the waiters do, and not in turn with them."""
    if not has_history:
        return peer.rank is not None or peer.begun > 0 or peer.failed_span is not None
    # Clocks may differ, so overlap is asked for only where the waiters do not show that they visit at once.
    return peer.overlap is not None and (2 * peer.overlap >= 1 or len(waiters) > 1)


def _failed_first(peer: Peer, waiters: list[Peer]) -> bool:
    gave_up = gave_up_waiting(peer.error) and len(waiters) == 1 and peer.begun == waiters[0].begun
    return peer.failed_span is not None and not gave_up


def _is_late(graph: WaitGraph, peer: Peer) -> bool:
    own = graph.work_by_writer.get(peer.writer, [])
    return any(work.is_stalled and member_of(work.item) == (peer.writer, peer.rank) for work in own)


def _by_stacks(found: Collective) -> Iterator[Edge]:
    """All are in the stage. One whose stack differs has not reached the collective inside it."""
    by_stack = grouped(found.work, lambda work: work.stack)
    if len(by_stack) != 2 or None in by_stack:
        return
    odd, rest = sorted(by_stack, key=lambda stack: (is_in_a_collective(stack), len(by_stack[stack])))
    is_seen = is_in_a_collective(rest)
    if not is_in_a_collective(odd) and (is_seen or len(by_stack[rest]) > len(by_stack[odd])):
        found.work = by_stack[rest]
        found.waiters = [member_of(work.item) for work in found.work]
        found.absent = {work: member_of(work.item) for work in by_stack[odd]}
        yield Edge(Kind.COLLECTIVE, [*found.work], [*found.absent], is_seen, False, found)


def is_in_a_collective(stack: Stack | None) -> bool:
    """torch's, or a barrier of the standard library's."""
    return stack is not None and any(
        frame.file.endswith("distributed_c10d.py")
        or (frame.file.endswith("threading.py") and frame.function == "_wait")
        for frame in stack.frames
    )


def _by_counts(graph: WaitGraph, group: list[GroupRank]) -> Iterator[Edge]:
    def standing(ranks: list[GroupRank]) -> list[Work]:
        its_work = [work for rank in ranks for work in graph.work_by_writer.get(rank.writer, [])]
        return [
            work for work in its_work if work.stood_s > thresholds.NOTICEABLE_S and not work.item.explained
        ]

    least = min(rank.seq for rank in group)
    most = max(rank.seq for rank in group)
    ahead = [rank for rank in group if rank.seq == most]
    # Counts differ in a healthy pipeline too, so one that hangs in a tool may well be ahead.
    late = [work for work in standing(ahead) if work.is_stalled and _may_wait_for_ranks(work.item)]
    waited_s = max([work.stood_s for work in late] + [rank.inside_s or 0 for rank in ahead])
    is_dumped = ahead[0].is_dumped and ahead[0].op is not None
    if least == most or (not late and not is_dumped and waited_s < thresholds.SURE_WAIT_S):
        return
    # A count from before the wait began says nothing, unless no later one can come.
    known = processes(graph.model)
    if not is_dumped and any(rank.heard_ago_s > waited_s and known[rank.writer].is_running for rank in group):
        return
    # Those that wait in an earlier collective are ahead of another in their turn.
    waiters = [rank for rank in group if rank.seq > least]
    inside = standing(ahead) if ahead[0].op else late
    found = Collective(
        stage=ahead[0].op or (late[0].item.stage if late else "a collective"),
        waiters=[(rank.writer, rank.rank) for rank in waiters],
        work=standing(waiters),
        waited_s=waited_s,
        overdue=is_dumped or _is_overdue(inside, waited_s),
        purpose=ahead[0].purpose,
        is_dumped=is_dumped,
    )
    yield _edge(graph, found, [rank for rank in group if rank.seq == least], True)


def _is_overdue(inside: list[Work], waited_s: float) -> bool:
    return any(work.item.overdue for work in inside) or waited_s > thresholds.NO_BASELINE_LIMIT_S


def _waiting_in(graph: WaitGraph, op: str, ranks: list[GroupRank]) -> Collective:
    work = [work for rank in ranks for work in graph.work_by_writer.get(rank.writer, [])]
    work = [each for each in work if each.stood_s > thresholds.NOTICEABLE_S and not each.item.explained]
    waited_s = max([each.stood_s for each in work] + [rank.inside_s or 0 for rank in ranks])
    members = [(rank.writer, rank.rank) for rank in ranks]
    first = ranks[0]
    overdue = first.is_dumped or _is_overdue(work, waited_s)
    return Collective(op, members, work, waited_s, overdue, purpose=first.purpose, is_dumped=first.is_dumped)


def _add_transfers(graph: WaitGraph, group: list[GroupRank]) -> None:
    """A rank waits for one with which it has begun more sends and receives than that one has with it."""
    for rank in [rank for rank in group if rank.transfers]:
        behind = [
            other
            for other in group
            if rank.transfers.get(str(other.place), 0) > other.transfers.get(str(rank.place), 0)
        ]
        found = _waiting_in(graph, "a send or a receive", [rank])
        if found.overdue:
            graph.add(_edge(graph, found, behind, True))


def _add_queued(graph: WaitGraph, group: list[GroupRank], *, has_a_cause: bool) -> None:
    """All have entered it. On a GPU it may still be queued behind another, which some of them wait in."""
    if any(rank.op is None for rank in group) or len({rank.seq for rank in group}) > 1:
        return
    found = _waiting_in(graph, str(group[0].op), group)
    if not found.overdue:
        return
    nodes = [_node_of(graph, rank) for rank in group]
    held = [node for node in nodes if node in graph.edge_of]
    awaited = {node for edge in graph.edge_of.values() for node in edge.targets}
    free = [node for node in nodes if node not in graph.edge_of and node not in awaited]
    unheard = sorted({*(group[0].ranks or ())} - {rank.rank for rank in group})
    if held:
        graph.add(Edge(Kind.COLLECTIVE, free, held, observed=False, blames=False))
    elif unheard and (not has_a_cause or awaited.intersection(nodes)):
        node = graph.node(tuple(unheard), lambda: Unheard(stood_s=found.waited_s, ranks=unheard))
        graph.add(Edge(Kind.COLLECTIVE, nodes, [node], observed=False, blames=False, evidence=found))


def _add_mismatch(graph: WaitGraph, group: list[GroupRank]) -> None:
    by_op = grouped(group, lambda rank: rank.latest_op)
    if len(by_op) < 2 or len({rank.seq for rank in group}) > 1:
        return
    if any(rank.knows_all and rank.op is None for rank in group):
        return
    # Sends and receives are counted too, so equal counts mean little unless every rank waits.
    waits = [_waited_s(rank, graph.work_by_writer.get(rank.writer, [])) for rank in group]
    if not all(waits) or any(processes(graph.model)[rank.writer].has_stopped for rank in group):
        return
    mismatch = Mismatch(stood_s=min(waits), is_stalled=True, sides=sorted(by_op.values(), key=len))
    graph.nodes.append(mismatch)
    for ranks, blames in ((mismatch.odd or group, True), (group, False)):
        its_work = [work for rank in ranks for work in graph.work_by_writer.get(rank.writer, [])]
        graph.observe(Kind.COLLECTIVE, its_work, [mismatch], blames=blames)


def _waited_s(rank: GroupRank, its_work: list[Work]) -> float:
    """How long it has waited in its latest collective. 0 if nothing shows that it does."""
    if rank.is_dumped:
        return thresholds.SURE_WAIT_S
    if rank.op is not None:
        return rank.inside_s if rank.inside_s and rank.inside_s > thresholds.SURE_WAIT_S else 0
    late = [work.stood_s for work in its_work if work.item.overdue and _may_wait_for_ranks(work.item)]
    return max((idle_s for idle_s in late if idle_s > rank.heard_ago_s), default=0)
