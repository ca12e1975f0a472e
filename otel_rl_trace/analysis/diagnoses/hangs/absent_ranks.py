"""A rank that the others wait for: it failed, left early, never arrived, or is in another collective."""

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause, culprit_process
from otel_rl_trace.analysis.graph.causes import Causes
from otel_rl_trace.analysis.graph.edges.collectives import (
    Collective,
    Departed,
    Member,
    Mismatch,
    Surplus,
    Unheard,
    collective_of,
    is_in_a_collective,
)
from otel_rl_trace.analysis.graph.waits import Edge, Failed, Node, Work
from otel_rl_trace.analysis.results.finding import Culprit
from otel_rl_trace.analysis.results.phrases import count_of, joined, labelled, seconds, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.locations import processes, quiet_s
from otel_rl_trace.analysis.tables.ranks import GroupRank
from otel_rl_trace.analysis.tables.stacks import process_stacks
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.analysis.tables.untraced_work import sign_of_work

RANK_NEVER_ARRIVED = declare(
    "rank_never_arrived",
    "hang",
    meaning="Ranks wait in a collective for a rank that is in an earlier stage, is outside any span, or has "
    "called fewer collectives. For 10 minutes it is only info if that rank is working: it computes, "
    "reads, writes, saves or evaluates.",
    example="Rank 2, Learner (node1, pid 1002) never arrived at reduce in step 2: it is outside any span. "
    "Ranks 0, 1 and 3 have waited in reduce for 99.2 s.",
    advice="Take that rank's stack with `py-spy dump`. The other ranks only wait for it.",
)
RANK_FAILED = declare(
    "rank_failed",
    "hang",
    meaning="Ranks wait in a collective for a rank that raised an error and left it.",
    example="Rank 2, Learner (node1, pid 1002) failed in load in step 2 and left: OSError: disk full. Ranks "
    "0, 1 and 3 have waited in reduce for 97.4 s.",
    advice="Fix this error. When a rank fails, it should end the job or tell the other ranks.",
)
RANKS_UNEVEN = declare(
    "ranks_uneven",
    "hang",
    meaning="One rank ran a stage fewer or more times than the other ranks, so a collective can never "
    "complete.",
    example="Rank 2, Learner (node1, pid 1002) left update in step 2 too early: it ran reduce 2 times, not "
    "3. Ranks 0, 1 and 3 have waited in reduce for 95.3 s.",
    advice="Give every rank the same number of batches, by padding or dropping the rest.",
)
COLLECTIVE_MISMATCH = declare(
    "collective_mismatch",
    "hang",
    meaning="Every rank of a group waits, at the same count of collectives, but they have called different "
    "ones. The ranks in the minority are blamed.",
    example="Rank 2, Learner (node1, pid 1002) waits in barrier, but ranks 0, 1 and 3 wait in a collective "
    "that PyTorch made itself, such as DDP's. These must match: each is the group's collective number 9, and "
    "they have waited for 97.0 s.",
    advice="Have every rank call the same collectives in the same order. Look for a skipped batch, or a "
    "branch that only some ranks take.",
)


def missed_in(found: Causes, end: Node) -> Edge | None:
    """The best founded of the collectives that wait for it."""
    edges = [edge for edge in found.edges_into(end) if isinstance(edge.evidence, Collective)]
    return max(edges, key=lambda edge: (collective_of(edge).visits > 0, len(edge.waiters)), default=None)


def absent(found: Causes, ends: list[Node]) -> Cause:
    """Those that one collective misses for one reason."""
    model = found.graph.model
    first = ends[0]
    edge = missed_in(found, first)
    assert edge is not None
    collective = collective_of(edge)
    writer, rank = collective.absent[first]
    name = wording.described(processes(model)[writer], rank)
    cause = Cause(
        code=RANK_NEVER_ARRIVED.name,
        severity="warning" if collective.overdue else "info",
        name=name,
        text=wording.capitalised(name),
        advice=RANKS_UNEVEN.advice,
        culprits=[_culprit(model, collective, collective.absent[end], end) for end in ends],
        stalled_s=collective.waited_s,
        certain=edge.observed,
        verdict="never arrived",
        evidence={"count": len(ends)},
    )
    if isinstance(first, Failed):
        error = wording.failure(model, first.failure.span, first.failure.error)
        cause.code = RANK_FAILED.name
        cause.severity = "critical" if collective.overdue else "warning"
        cause.certain = collective.overdue
        cause.text += (
            f" failed in {stage_name(first.failure.stage)}{_in_round(collective)} and left: {error}."
        )
        cause.advice = RANK_FAILED.advice
    elif isinstance(first, Departed):
        cause.code = RANKS_UNEVEN.name
        cause.severity = "critical" if collective.overdue else "info"
        cause.text += (
            f" left {stage_name(first.peer.left_stage)}{_in_round(collective)} too early: it ran "
            f"{stage_name(collective.stage)} {count_of(first.peer.done, 'time')}, not {collective.visits:,}."
        )
    elif collective.is_dumped:
        who = wording.ranks(sorted(collective.absent[end][1] or 0 for end in ends))
        cause.text = f"{wording.capitalised(who)} never entered {collective.place}."
        cause.advice = "Read the log of each, and its host's kernel log. The other ranks only wait."
    else:
        _say_where_it_is(model, cause, collective, first)
    if (further := found.graph.edge_of.get(first)) and isinstance(further.evidence, Collective):
        cause.text += f" It waits in {further.evidence.place} of another group: the ranks wait in a circle."
        cause.advice = "Have every rank call the collectives of its groups in the same order."
        cause.severity = "warning" if edge.observed and further.observed else cause.severity
    if not collective.is_dumped and (others := [collective.absent[end][1] for end in ends[1:]]):
        cause.text += f" {wording.capitalised(wording.ranks(others))} did not arrive either."
    return cause


def _say_where_it_is(model: TraceModel, cause: Cause, collective: Collective, end: Node) -> None:
    writer, rank = collective.absent[end]
    item = end.item if isinstance(end, Work) else None
    goal = "the collective" if item is not None and item.stage == collective.stage else collective.stage
    cause.text += f"{'' if cause.certain else ' probably'} never arrived at {goal}{_in_round(collective)}: "
    if processes(model)[writer].life == "closed":
        cause.text += "it has ended, or closed its trace."
        cause.advice = f"Read in its log why it ended. {RANKS_UNEVEN.advice}"
        return
    is_busy = False
    waits_elsewhere = isinstance(end, Work) and is_in_a_collective(end.stack)
    if isinstance(end, Work) and item is not None:
        cause.stack = end.stack
        where = joined(" of ", stage_name(item.stage), item.rollout and wording.name_of_all(end.items))
        cause.text += f"it has spent {seconds(item.age_s)} in {where}{wording.at(cause.stack)}."
        # A long checkpoint on one rank is no fault. A span that merely surrounds the loop excuses nothing.
        is_busy = not item.overdue and (item.limit_s is not None or not item.between_stages)
        is_busy = is_busy and not waits_elsewhere
        is_busy = is_busy and all(work.item.stage != item.stage for work in collective.work)
    else:
        cause.stack = process_stacks(model).get(writer)
        cause.text += f"it is outside any span{wording.at(cause.stack)}."
    is_untraced = item is None or item.between_stages or item.stage == "train.step"
    if is_untraced and not waits_elsewhere and collective.waited_s < thresholds.NO_BASELINE_LIMIT_S:
        sign = sign_of_work(model, writer, cause.stack)
        cause.text += f" It is working there: {sign}." if sign else ""
        is_busy |= sign is not None
    idle_s = quiet_s(model, writer, rank)
    if is_busy or idle_s < collective.waited_s / 2:
        cause.severity = "info"
        cause.stalled_s = min(idle_s, collective.waited_s)
    elif item is not None and (item.overdue or waits_elsewhere):
        cause.severity = "warning"
    look = (
        "See what that rank does at that line."
        if cause.stack
        else "Take that rank's stack with `py-spy dump`."
    )
    cause.advice = f"{look} The other ranks only wait for it."


def unheard(found: Causes, ends: list[Unheard]) -> Cause:
    (end,) = ends
    collective = collective_of(found.edges_into(end)[0])
    name = wording.ranks([*end.ranks])
    lack = "no dump" if collective.is_dumped else "no trace"
    return Cause(
        code=RANK_NEVER_ARRIVED.name,
        severity="warning",
        name=name,
        text=f"{wording.capitalised(name)} probably never entered {collective.place}: every other rank of "
        f"the group has, and there is {lack} of {'it' if len(end.ranks) == 1 else 'them'}.",
        advice="See whether those processes run, and read their logs.",
        culprits=[Culprit(rank=rank) for rank in end.ranks],
        stalled_s=collective.waited_s,
        certain=False,
    )


def surplus(found: Causes, ends: list[Surplus]) -> Cause:
    (end,) = ends
    model = found.graph.model
    collective = collective_of(found.edges_into(end)[0])
    writer, rank = collective.waiters[0]
    name = wording.described(processes(model)[writer], rank)
    stack = collective.work[0].stack
    left = end.left[0]
    return Cause(
        code=RANKS_UNEVEN.name,
        severity="critical" if collective.overdue else "info",
        name=name,
        text=f"{wording.capitalised(name)} began {collective.stage} {count_of(collective.visits, 'time')}"
        f"{_in_round(collective)}, and has waited there for {seconds(collective.waited_s)}"
        f"{wording.at(stack)}. {wording.capitalised(wording.ranks([peer.rank for peer in end.left]))} "
        f"left {left.left_stage} after only {left.done:,}.",
        advice=RANKS_UNEVEN.advice,
        culprits=[_culprit(model, collective, member, collective.work[0]) for member in collective.waiters],
        stalled_s=collective.waited_s,
        verdict="the odd one out",
        stack=stack,
    )


def mismatch(found: Causes, ends: list[Mismatch]) -> Cause:
    (end,) = ends
    known = processes(found.graph.model)
    blamed = end.odd or [rank for side in end.sides for rank in side]
    first = blamed[0]
    name = wording.described(known[first.writer], first.rank)
    stacks = [work.stack for work in found.graph.work if work.item.writer == first.writer]
    stack = stacks[0] if stacks else process_stacks(found.graph.model).get(first.writer)
    others = ", and ".join(
        f"{wording.ranks([rank.rank for rank in side])} wait{'s' * (len(side) == 1)} in {_op(side)}"
        for side in end.sides[1:]
    )
    return Cause(
        code=COLLECTIVE_MISMATCH.name,
        severity="critical",
        name=name,
        text=f"{wording.capitalised(name)} waits in {_op(end.sides[0])}{wording.at(stack)}, but {others}. "
        f"These must match: each is the group's collective number {first.seq:,}"
        f"{'' if first.is_dumped else f', and they have waited for {seconds(end.stood_s)}'}.",
        advice=COLLECTIVE_MISMATCH.advice,
        culprits=[culprit_process(known[rank.writer], rank.rank) for rank in blamed],
        stalled_s=end.stood_s,
        certain=bool(end.odd),
        verdict="in another collective",
        stack=stack,
    )


def _op(side: list[GroupRank]) -> str:
    return side[0].latest_op or "a collective that PyTorch made itself, such as DDP's"


def _culprit(model: TraceModel, collective: Collective, member: Member, end: Node) -> Culprit:
    culprit = culprit_process(processes(model)[member[0]], member[1])
    for waiter in collective.work[:1]:
        culprit.step = waiter.item.train_step
        culprit.version = waiter.item.version
    if isinstance(end, Failed):
        culprit.stage = end.failure.stage
    elif isinstance(end, Departed):
        culprit.stage = end.peer.left_stage
    elif isinstance(end, Work):
        culprit.stage = end.item.stage
        culprit.rollout = end.item.rollout if len(end.items) == 1 else None
    return culprit


def _in_round(collective: Collective) -> str:
    for work in collective.work[:1]:
        if name := labelled("refit", work.item.version) or labelled("step", work.item.train_step):
            return f" in {name}"
    return ""
