"""A cause of the wait-for graph, in words."""

from dataclasses import dataclass, field

from otel_rl_trace.analysis.graph.edges.collectives import member_of
from otel_rl_trace.analysis.graph.waits import Work
from otel_rl_trace.analysis.results.finding import Culprit, Severity
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.tables.locations import Place, Process


@dataclass(eq=False, kw_only=True)
class Cause:
    code: str
    severity: Severity
    name: str  # what its victims are said to wait for
    text: str
    advice: str
    culprits: list[Culprit]
    stalled_s: float | None  # how long it has held the run up. None if it no longer does
    since_s: float | None = None  # when it began, if `stalled_s` does not say
    until_s: float | None = None
    certain: bool = True
    aftermath: str = ""  # follows its text, and who waits for it
    verdict: str | None = None  # on its own items, if they would not have the right one anyway
    stack: Stack | None = None
    ended_the_job: bool = False  # which no time measures
    stops_process: bool = False  # then `stack` is newer than that of its own items
    evidence: dict[str, object] = field(default_factory=dict)
    own: list[OpenItem] = field(default_factory=list)  # these are blamed
    victims: list[OpenItem] = field(default_factory=list)  # these are not
    stranded: list[OpenItem] = field(default_factory=list)  # victims that stand in for a cause with no span


def culprit_work(work: Work) -> Culprit:
    """A call over a list is no one rollout's."""
    item = work.item
    return Culprit(
        rollout=item.rollout if len(work.items) == 1 else None,
        stage=item.stage,
        rank=member_of(item)[1],
        host=item.host,
        pid=item.pid,
        step=item.train_step,
        version=item.version,
    )


def culprit_process(process: Process, rank: int | None = None) -> Culprit:
    return Culprit(rank=process.rank if rank is None else rank, host=process.host, pid=process.pid)


def culprit_around(items: list[OpenItem], place: Place | None = None) -> Culprit:
    """The process that these are open in, and the span in it that is to blame if that is known."""
    first = items[0]
    culprit = Culprit(rank=first.process_rank, host=first.host, pid=first.pid, version=first.version)
    if all(item.rank == first.rank for item in items):
        culprit.rank = member_of(first)[1]
    if place is not None:
        culprit.stage = place.stage
        culprit.step = place.step
        culprit.rollout = place.rollout if place.is_open and not place.is_shared else None
        culprit.rank = culprit.rank if place.rank is None else place.rank
    return culprit
