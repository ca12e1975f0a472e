"""The wait-for graph of what is open: its nodes, its edges, and the one rule that limits a guess."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.locations import Process, processes
from otel_rl_trace.analysis.tables.open_items import open_items
from otel_rl_trace.analysis.tables.producers import Failure
from otel_rl_trace.analysis.tables.stacks import open_stacks
from otel_rl_trace.analysis.tables.trace_model import TraceModel

N = TypeVar("N", bound="Node")


class Kind(str, Enum):
    """Why one thing waits for another. Of a node's edges, only the kind that comes first here counts."""

    PROCESS = "process"
    EVENT_LOOP = "event loop"
    SCHEDULER = "Ray's scheduler"
    PRODUCER = "producer"
    REPEAT = "repeat"
    COLLECTIVE = "collective"
    FAILURE = "failure"
    SHARED_CALL = "shared call"
    LOCK = "lock or pool"
    THREAD = "thread"
    CALL = "call"
    GROUP = "group"
    PAUSE = "pause"
    STEP = "step"
    COUNTERPART = "counterpart"
    CHANNEL = "socket, pipe or child"


# A healthy job is full of these, so they matter only behind something that has stalled.
ROUTINE_KINDS = (
    Kind.SHARED_CALL,
    Kind.LOCK,
    Kind.THREAD,
    Kind.CALL,
    Kind.GROUP,
    Kind.PAUSE,
    Kind.STEP,
    Kind.CHANNEL,
)
_STRENGTH = {kind: -place for place, kind in enumerate(Kind)}


@dataclass(eq=False, kw_only=True)
class Node:
    stood_s: float  # for how long it has been as it is
    usual_s: float | None = None  # the longest that its like have stood and then gone on
    is_stalled: bool = False  # it is worth a finding, or else what it waits for is


@dataclass(eq=False, kw_only=True)
class Work(Node):
    """An open span with none open inside it, or all such spans of one call over a list."""

    items: list[OpenItem]
    stack: Stack | None

    @property
    def item(self) -> OpenItem:
        return self.items[-1]  # whatever happened last for any sample is the call's progress


@dataclass(eq=False, kw_only=True)
class Halt(Node):
    """A process that is dead, frozen or has closed its trace."""

    process: Process


@dataclass(eq=False, kw_only=True)
class Failed(Node):
    """A span in which an error arose."""

    failure: Failure


@dataclass(eq=False)
class Edge:
    """Each waiter waits for all of the targets."""

    kind: Kind
    waiters: list[Node]
    targets: list[Node]
    observed: bool  # or else it is inferred
    blames: bool  # the waiters are the cause's own work, and not its victims
    evidence: object = field(default=None, repr=False)


class WaitGraph:
    """It begins with the work that could hold the run up. The modules in `edges/` add the rest."""

    def __init__(self, model: TraceModel) -> None:
        self.model = model
        self.work = _work(model)
        self.work_by_writer = grouped(self.work, lambda work: work.item.writer)
        self.nodes: list[Node] = [*self.work]
        self.edge_of: dict[Node, Edge] = {}
        self._by_key: dict[Hashable, Node] = {}

    def node(self, key: Hashable, make: Callable[[], N]) -> N:
        """The one node for `key`, which is made the first time that it is asked for."""
        if key not in self._by_key:
            self._by_key[key] = make()
            self.nodes.append(self._by_key[key])
        return self._by_key[key]  # type: ignore[return-value]

    def halt(self, writer: str | None) -> Halt:
        process = processes(self.model)[writer]
        return self.node(process, lambda: Halt(stood_s=process.unheard_s, process=process))

    def failed(self, failure: Failure) -> Failed:
        return self.node(failure.span, lambda: Failed(stood_s=failure.ago_s, failure=failure))

    def observe(
        self,
        kind: Kind,
        waiters: Iterable[Node],
        targets: Iterable[Node],
        *,
        blames: bool = False,
        evidence: object = None,
    ) -> None:
        """Add a wait that the trace shows."""
        self.add(Edge(kind, list(waiters), list(targets), True, blames, evidence))

    def infer(
        self, kind: Kind, waiters: Sequence[Node], targets: Sequence[Node], *, evidence: object = None
    ) -> None:
        """Add a likely wait, as far as the targets had stopped by the time that the waiters were late."""
        oldest_s = max((target.stood_s for target in targets), default=-1)
        waiters = [waiter for waiter in waiters if _late_s(waiter) <= oldest_s]
        late_s = max(map(_late_s, waiters), default=0)
        targets = [target for target in targets if target.stood_s >= late_s]
        self.add(Edge(kind, waiters, targets, False, False, evidence))

    def add(self, edge: Edge) -> None:
        if not edge.targets:
            return
        for waiter in edge.waiters:
            known = self.edge_of.get(waiter)
            if known is None or _STRENGTH[edge.kind] > _STRENGTH[known.kind]:
                self.edge_of[waiter] = edge


def _late_s(waiter: Node) -> float:
    """For how long its wait has needed an explanation. With no baseline, half of it is taken to be usual."""
    usual_s = waiter.stood_s / 2 if waiter.usual_s is None else waiter.usual_s
    return max(waiter.stood_s - usual_s - thresholds.NOTICEABLE_S, 0)


def _work(model: TraceModel) -> list[Work]:
    """The longest idle first."""
    items = sorted((item for item in open_items(model) if item.blamed), key=lambda item: -item.idle_s)
    stacks = open_stacks(model) if items else {}
    return [
        Work(
            items=tied,
            stack=next(filter(None, (stacks.get(item.span) for item in tied)), None),
            stood_s=tied[-1].idle_s,
            usual_s=tied[0].longest_s,
            is_stalled=tied[-1].unusual and not tied[0].explained,
        )
        for tied in grouped(items, lambda item: (item.call or item.span_id, item.stage)).values()
    ]
