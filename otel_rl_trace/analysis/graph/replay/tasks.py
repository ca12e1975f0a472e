"""Recorded spans as tasks, each of which knows what it had to wait for."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import Occupancy, grouped

_ROUNDING_S = 1e-4


class Recorded(NamedTuple):
    """A span of a rollout, or of a rank, which is replayed as a rollout is."""

    rollout: int
    span: int
    parent: int | None
    call: int | None
    name: str
    start_s: float
    end_s: float
    role: str | None = None
    writer: str | None = None
    rank: int | None = None
    tokens: float | None = None
    job: int = 0
    engine: int | None = None


@dataclass(eq=False, slots=True)
class Task:
    """A span, or all the spans of one call over a list."""

    name: str
    start_s: float
    end_s: float
    writer: str | None
    rank: int | None
    job: int
    role: str | None = None
    tokens: float | None = None
    engine: int | None = None
    kind: str | None = None  # its rollout's task in the data set
    recorded_s: float = 0  # its length, with any wait inside it
    own_s: float = 0  # the part of that in which no child ran
    rollouts: list[int] = field(default_factory=list)
    parents: list["Task"] = field(default_factory=list)
    children: list["Task"] = field(default_factory=list)
    after: list["Task"] = field(default_factory=list)  # the siblings that had ended
    queued_from_s: float | None = None  # if a span just before it says so
    round: int = 0
    ready_s: float = 0  # when all that it depends on had happened
    lag_s: float = 0  # from then until it asked to start

    @property
    def is_shared(self) -> bool:
        return len(self.rollouts) > 1

    def body(self) -> "Task":
        """From its first child's start to its last child's end, for a slot that is held over them all."""
        first = self.children[0]
        end_s = max(child.end_s for child in self.children)
        body = Task(body_name(self.name), first.start_s, end_s, self.writer, self.rank, self.job)
        body.rollouts = self.rollouts
        body.parents = [self]
        body.children = self.children
        body.queued_from_s = first.queued_from_s
        body.ready_s = self.start_s
        body.lag_s = max(first.start_s - self.start_s, 0)
        return body


def body_name(stage: str) -> str:
    return f"inside {stage}"


# What a pool may serve: all calls together, or those of one worker, process or engine.
_SCOPES: dict[str, Callable[[Task], Hashable]] = {
    "all": lambda task: task.job,
    "worker": lambda task: task.writer if task.rank is None else (task.job, task.rank),
    "process": lambda task: task.writer,
    "engine": lambda task: (task.job, task.engine),
}


class Pool(NamedTuple):
    """So many calls of a stage run at once, and the others wait their turn."""

    stage: str
    slots: int
    scope: str
    inside: bool = False  # calls wait inside their own spans, so `slots` is an estimate
    is_measured: bool = False  # it is from an engine's own figures, and no estimate
    pinned: bool = True  # no other number of slots fits the trace
    too_many: bool = False  # the estimate is likely above the real number
    wait_s: float = 0  # of a call, on average
    service_s: float = 0
    most_wanted: int = 0  # calls that were there at once, running or waiting
    waits_in: tuple[str, ...] = ()  # the other stages whose time the wait reads as
    handover_s: float = 0  # from one call's end to the next one's start
    fullness: float = 0  # of the slots, while calls waited
    overtaken: float = 0  # the share of those calls that began after one which had asked later

    @property
    def wait_share(self) -> float:
        return self.wait_s / (self.wait_s + self.service_s)

    def queue_of(self, task: Task) -> Hashable:
        return self.stage, _SCOPES[self.scope](task)


def queues(tasks: Iterable[Task], scope: str) -> list[list[Task]]:
    """The tasks as this scope divides them, in the order in which they began."""
    return list(grouped(sorted(tasks, key=lambda task: task.start_s), _SCOPES[scope]).values())


def scopes(tasks: list[Task]) -> list[str]:
    """The scopes that divide these tasks differently."""
    has_ranks = any(task.rank is not None for task in tasks)
    found: dict[tuple[int, ...], str] = {}
    for scope in _SCOPES:
        if scope != "worker" or has_ranks:
            found.setdefault(tuple(map(len, queues(tasks, scope))), scope)
    return list(found.values())


class Graph:
    """The tasks of one batch. They run in rounds: each begins once all the work of the one before is done."""

    def __init__(self, spans: list[Recorded]) -> None:
        self.by_span = _tasks(spans)
        self.tasks = list(dict.fromkeys(self.by_span.values()))
        self.start_s = min(task.start_s for task in self.tasks)
        self.end_s = max(task.end_s for task in self.leaves or self.tasks)
        self.barriers: list[float] = []
        self.find_rounds(new_stages_only=True)

    @property
    def leaves(self) -> list[Task]:
        return [task for task in self.tasks if not task.children]

    def find_rounds(self, *, new_stages_only: bool) -> None:
        """A round ends at a moment when nothing runs, and several rollouts have been waiting to go on.

        A limit with few slots leaves such moments too, but then the same stage follows.
        """
        leaves = sorted(self.leaves, key=lambda task: task.start_s)
        last_starts = {rollout: task.start_s for task in leaves for rollout in task.rollouts}
        idle_from = {} if new_stages_only else dict.fromkeys(last_starts, self.start_s)
        stages: set[str] = set()
        reached_s = self.start_s
        self.barriers = [self.start_s]
        for task in leaves:
            if stages and task.start_s >= reached_s and not (new_stages_only and task.name in stages):
                began_s = self.barriers[-1]
                waits = [reached_s - max(at_s, began_s) for at_s in idle_from.values()]
                if len(waits) > 1 and fmean(waits) >= thresholds.SLACK_SHARE * (reached_s - began_s):
                    self.barriers.append(reached_s)
                    stages.clear()
            stages.add(task.name)
            reached_s = max(reached_s, task.end_s)
            for rollout in task.rollouts:
                idle_from[rollout] = task.end_s
                if task.start_s == last_starts[rollout]:
                    del idle_from[rollout]
        self.find_lags()

    def find_lags(self) -> None:
        for task in self.tasks:
            task.round = max(bisect_right(self.barriers, task.start_s) - 1, 0)
            task.ready_s = max(
                [self.barriers[task.round]]
                + [parent.start_s for parent in task.parents]
                + [sibling.end_s for sibling in task.after]
            )
            task.lag_s = max(task.start_s - task.ready_s, 0)

    def wrap_bodies(self, stage: str) -> None:
        """Put a task between each of this stage and its children."""
        for task in [
            each for each in self.tasks if each.name == stage and each.children and not each.is_shared
        ]:
            body = task.body()
            task.children = [body]
            for child in body.children:
                child.parents[child.parents.index(task)] = body
            self.tasks.append(body)
        self.find_lags()


def by_stage(graphs: Iterable[Graph]) -> dict[str, list[Task]]:
    return grouped((task for graph in graphs for task in graph.tasks), lambda task: task.name)


def _tasks(spans: list[Recorded]) -> dict[int, Task]:
    """Spans that only say that a rollout is queued are left out, since the replay makes its own queues."""
    parents = {span.parent for span in spans}
    working = [span for span in spans if span.role != "queue" or span.span in parents] or spans
    by_call: dict[int, Task] = {}
    by_span: dict[int, Task] = {}
    for span in working:
        own = Task(
            span.name, span.start_s, span.end_s, span.writer, span.rank, span.job, span.role, span.tokens
        )
        own.recorded_s = span.end_s - span.start_s
        own.engine = span.engine
        by_span[span.span] = by_call.setdefault(span.call or span.span, own)
        by_span[span.span].rollouts.append(span.rollout)
    siblings: dict[tuple[int, Task | None], list[Task]] = defaultdict(list)
    for span in working:
        task = by_span[span.span]
        parent = by_span.get(span.parent or 0)
        siblings[span.rollout, parent].append(task)
        if parent is not None:
            task.parents.append(parent)
    for tasks in siblings.values():
        _put_in_order(tasks)
    for span in spans:
        if span.span not in by_span:
            others = siblings.get((span.rollout, by_span.get(span.parent or 0)), [])
            later = (task for task in others if task.start_s >= span.end_s - _ROUNDING_S)
            if following := min(later, key=lambda task: task.start_s, default=None):
                following.queued_from_s = min(span.start_s, following.queued_from_s or span.start_s)
    for task in by_call.values():
        task.parents = list(dict.fromkeys(task.parents))
        task.after = list(dict.fromkeys(task.after))
        for parent in task.parents:
            parent.children.append(task)
    for task in by_call.values():
        covered_s = sum(length_s for _, length_s in Occupancy(task.children).levels()) if task.children else 0
        task.own_s = task.recorded_s - covered_s
    return by_span


def _put_in_order(siblings: Iterable[Task]) -> None:
    running: list[Task] = []
    ended: list[Task] = []
    for task in sorted(siblings, key=lambda task: (task.start_s, task.end_s)):
        if just_ended := [other for other in running if other.end_s <= task.start_s + _ROUNDING_S]:
            ended = just_ended
            running = [other for other in running if other.end_s > task.start_s + _ROUNDING_S]
        task.after += ended
        running.append(task)
