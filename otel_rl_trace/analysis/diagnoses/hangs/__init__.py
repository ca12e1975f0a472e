"""Words each cause of the wait-for graph, and gives it its victims. Ends that are alike are one cause."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from otel_rl_trace.analysis.diagnoses.hangs import (
    absent_ranks,
    blockers,
    busy_loops,
    circles,
    crashes,
    deaths,
    engines,
    late_work,
    starved,
    wording,
)
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause
from otel_rl_trace.analysis.graph.causes import Causes, Path, causes
from otel_rl_trace.analysis.graph.edges.aftermath import DeadThread
from otel_rl_trace.analysis.graph.edges.collectives import Collective, Mismatch, Rank, Surplus, Unheard
from otel_rl_trace.analysis.graph.edges.counterparts import IdleProducer
from otel_rl_trace.analysis.graph.edges.crashes import Crashed
from otel_rl_trace.analysis.graph.edges.event_loops import BlockedLoop
from otel_rl_trace.analysis.graph.edges.locks import LeakedPool
from otel_rl_trace.analysis.graph.edges.recorded import HeldAtExit, LostSlots, Outsider, Thread, Unscheduled
from otel_rl_trace.analysis.graph.edges.repeats import Endless
from otel_rl_trace.analysis.graph.waits import Edge, Failed, Halt, Node, Work
from otel_rl_trace.analysis.results.phrases import count_of, seconds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.locations import FROZEN_LIVES
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

_Describer = Callable[[Causes, list[Any]], Cause]
_SEVERITIES = ("critical", "warning", "info")
_ONE_EACH: dict[type[Node], _Describer] = {
    BlockedLoop: busy_loops.blocked_loop,
    LeakedPool: late_work.leaked_pool,
    LostSlots: blockers.lost_slots,
    Mismatch: absent_ranks.mismatch,
    Surplus: absent_ranks.surplus,
    Unheard: absent_ranks.unheard,
    Unscheduled: blockers.unscheduled,
}


class Blame(NamedTuple):
    cause: Cause
    path: Path | None  # None for the cause's own work


class Hangs(NamedTuple):
    causes: list[Cause]
    blame: dict[str, Blame]  # by the id of an open span


@once
def hangs(model: TraceModel) -> Hangs:
    found = causes(model)
    topics = grouped(found.ends, lambda end: _topic(found, end))
    worded = {describe(found, ends): ends for (describe, _), ends in topics.items()}
    _fold_timeouts(found, worded)
    engines.add_the_dead(model, worded)
    ranked = sorted(worded, key=lambda cause: (_SEVERITIES.index(cause.severity), -(cause.stalled_s or 0)))
    blame = _blame(found, {end: cause for cause in ranked for end in worded[cause]})
    # What is merely the longest yet is worth a remark only while all else is well.
    if any(cause.severity != "info" or cause.victims for cause in ranked):
        ranked = [cause for cause in ranked if cause.severity != "info" or cause.victims or cause.verdict]
        blame = {span: each for span, each in blame.items() if each.cause in ranked}
    for cause in ranked:
        cause.text += _who_waits(found, cause, worded[cause], blame) + cause.aftermath
    ranked += deaths.without_a_wait(model, ranked, blame.keys())
    blame |= {item.span_id: Blame(cause, None) for cause in ranked for item in cause.own}
    return Hangs(ranked, blame)


def _fold_timeouts(found: Causes, worded: dict[Cause, list[Node]]) -> None:
    """A process that gave up waiting only ends the story of a hang."""
    for cause, ends in list(worded.items()):
        if not (isinstance(ends[0], Crashed) and ends[0].gave_up):
            continue
        others = [each for each, its in worded.items() if not isinstance(its[0], Crashed | DeadThread)]
        hung = [each for each in others if each.severity != "info" or each.code == "rank_never_arrived"]
        if hung:
            first = min(hung, key=lambda each: _SEVERITIES.index(each.severity))
            first.severity = "critical" if ends[0].cascade.ended_the_job else cause.severity
            headline = crashes.headline(found.graph.model, ends[0].cascade)
            first.aftermath = f" In the end, {headline[0].lower()}{headline[1:]}."
            del worded[cause]


def _topic(found: Causes, end: Node) -> tuple[_Describer, Hashable]:
    """What words it, and what it must share with another to be one finding with it."""
    edge = next(iter(found.edges_into(end)), None)
    if isinstance(end, Halt):
        return deaths.halted, (edge, end.process.life in FROZEN_LIVES)
    if isinstance(end, Crashed):
        cascade = end.cascade
        return crashes.crashed, (cascade.is_past,) if cascade.went_on or cascade.is_past else end
    if isinstance(end, DeadThread):
        return crashes.dead_thread, end.alike[0].raised and end.alike[0].raised.stack
    if isinstance(end, HeldAtExit):
        return blockers.held_at_exit, None
    if type(end) in _ONE_EACH:
        return _ONE_EACH[type(end)], end
    if isinstance(end, Endless):
        return busy_loops.endless_work, (
            end.repeat.kind,
            end.repeat.stage,
            end.repeat.is_retry,
            end.repeat.overdue,
        )
    if isinstance(end, IdleProducer):
        return starved.idle_producers, edge
    if missed_in := absent_ranks.missed_in(found, end):
        return absent_ranks.absent, (missed_in, type(end).__name__)
    if isinstance(end, Failed):
        return starved.failed, end.failure.stage
    if isinstance(end, Work) and late_work.crowd_of(found, end):
        return late_work.held_pool, end
    if end in found.graph.edge_of:
        return circles.circle, frozenset(found.path_from(end).edges)
    if isinstance(end, Thread):
        return blockers.holder, edge
    if isinstance(end, Outsider):
        return blockers.outsider, end
    assert isinstance(end, Work)
    return late_work.late, late_work.likeness(found, end)


def _blame(found: Causes, cause_of: dict[Node, Cause]) -> dict[str, Blame]:
    """`cause_of` has the most important first, and work that waits for several is that one's victim."""
    place = {end: number for number, end in enumerate(cause_of)}
    named = {
        cause: {culprit.rollout for culprit in cause.culprits} - {None} for cause in set(cause_of.values())
    }
    first_ends: dict[Edge, Node | None] = {}  # many share one path
    blame = {}
    for work in found.graph.work:
        path = found.path_from(work)
        edge = found.graph.edge_of.get(work)
        if edge is not None and edge not in first_ends:
            first_ends[edge] = min(place.keys() & path.ends, key=place.__getitem__, default=None)
        end = work if work in cause_of or edge is None else first_ends[edge]
        if end is None or end not in cause_of:
            continue
        cause = cause_of[end]
        is_own = end is work or (edge is not None and edge.blames and end in edge.targets)
        for item in work.items:
            if is_own or item.rollout in named[cause]:
                cause.own.append(item)
            elif not item.explained:
                cause.victims.append(item)
                blame[item.span_id] = Blame(cause, path)
    for cause in named:
        # A step stands for its cause only where nothing inside it does.
        cause.own = [item for item in cause.own if not item.explained] or cause.own
        blame |= {item.span_id: Blame(cause, None) for item in cause.own}
    return blame


def _who_waits(found: Causes, cause: Cause, ends: list[Node], blame: dict[str, Blame]) -> str:
    """The ranks that wait for it, and the rollouts."""
    text = ""
    paths = [blame[item.span_id].path for item in cause.victims]
    edges = [edge for end in ends for edge in found.edges_into(end)]
    edges += [path.edges[0] for path in paths if path is not None]
    collectives = [
        edge.evidence for edge in edges if isinstance(edge.evidence, Collective) and not edge.blames
    ]
    if collectives and cause.code != "collective_mismatch":
        collective = max(collectives, key=lambda each: (each.visits > 0, len(each.waiters)))
        ranks = [rank for _, rank in collective.waiters]
        cause.evidence["waiting_ranks"] = ranks
        text += (
            f" {wording.capitalised(wording.ranks(ranks))} {'has' if len(ranks) == 1 else 'have'} waited in "
            f"{collective.place}{'' if collective.is_dumped else f' for {seconds(collective.waited_s)}'}."
        )
        waiting = {writer for writer, _ in collective.waiters}
        others = [
            node for node in found.graph.edge_of if isinstance(node, Rank) and node.writer not in waiting
        ]
        if behind := sum(
            not set(ends).isdisjoint(found.path_from(node).ends) for node in others if node not in ends
        ):
            text += (
                f" {count_of(behind, 'more rank')} wait{'s' * (behind == 1)} behind them, in other groups."
            )
    rollouts = [(item, path) for item, path in zip(cause.victims, paths, strict=True) if item.rollout]
    if ends and isinstance(ends[0], Crashed) and ends[0].cascade.ended_the_job:
        where = "another process was" if len(rollouts) == 1 else "other processes were"
        return f" {count_of(len(rollouts), 'rollout')} in {where} cut short." * bool(rollouts)
    for is_seen, pairs in grouped(rollouts, lambda pair: pair[1] is not None and pair[1].observed).items():
        stages = wording.stages_of(item for item, _ in pairs)
        verb = "waits" if len(pairs) == 1 else "wait"
        how = "only" if is_seen else "probably"
        text += f" {count_of(len(pairs), 'rollout')} {how} {verb} for it, in {stages}."
    return text
