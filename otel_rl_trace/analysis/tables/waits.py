"""What each process last recorded of its overdue threads and tasks."""

from dataclasses import dataclass, field
from typing import NamedTuple

from otel_rl_exporters.format.evidence import Neighbour, Slot, Wait, Waiter, Waits
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.locations import Process, processes
from otel_rl_trace.analysis.tables.stacks import decoded
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

Pid = tuple[str | None, int | None]  # with its host


@dataclass(eq=False)
class Strand:
    """A thread or a task."""

    process: Process
    waiter: Waiter
    stood_s: float
    spans: list[int] = field(default_factory=list)  # those of its spans that are open still
    rollouts: set[str] = field(default_factory=set)

    @property
    def wait(self) -> Wait | None:
        return self.waiter.wait

    @property
    def pid(self) -> Pid:
        return self.process.host, self.process.pid


class Holders(NamedTuple):
    """Who has the slots that a strand waits for."""

    strands: list[Strand]
    rollouts: list[str]  # open ones, whose slot was taken in a thread or task that has moved on
    leaked: list[Slot]
    unknown: int


class Peer(NamedTuple):
    """A process at the other end of a wait."""

    pid: Pid
    seen: Neighbour | None  # from outside
    traced: Process | None


class RecordedWaits:
    def __init__(self, model: TraceModel) -> None:
        self.strands: list[Strand] = []
        self.records: dict[str, Waits] = {}
        self.neighbours: dict[Pid, Neighbour] = {}
        self.by_span: dict[int, Strand] = {}
        self._by_id: dict[tuple[str, int], Strand] = {}
        self._traced: dict[Pid, Process] = {}
        self._actors: dict[str, Process] = {}
        self._open_rollouts: set[str] = set()
        rows = model.db.tuples(
            """SELECT writer, arg_max(data, seq) AS data, any_value(now_s + ahead_s)
            FROM records JOIN processes USING (writer)
            WHERE kind = 'waits' AND NOT closed AND life NOT IN ('earlier launch', 'restarted')
            GROUP BY writer HAVING arg_max(data, seq) <> '{}' ORDER BY any_value(last_s), writer"""
        )
        if rows:
            self._load(model, rows)
        self.by_writer = grouped(self.strands, lambda strand: strand.process.writer)

    def _load(self, model: TraceModel, rows: list[tuple[str, str, float]]) -> None:
        known = processes(model)
        spans = model.db.tuples("SELECT hex_id(span), rollout FROM open_spans WHERE NOT retried")
        rollout_of = dict(spans)
        self._open_rollouts = set(rollout_of.values())
        query = "SELECT writer, actor_id FROM processes WHERE life <> 'earlier launch' ORDER BY first_s"
        for writer, actor in model.db.tuples(query):
            self._traced[known[writer].host, known[writer].pid] = self._actors[actor] = known[writer]
        for writer, text, now_s in rows:
            record = self.records[writer] = decoded(text, Waits) or Waits()
            self.neighbours |= {(known[writer].host, each.pid): each for each in record.neighbours}
            for waiter in record.waiters:
                strand = Strand(known[writer], waiter, max(now_s - waiter.since_s, 0))
                still_open = [span for span in waiter.spans if span in rollout_of]
                strand.spans = [int(span, 16) for span in still_open]
                strand.rollouts = {rollout_of[span] for span in still_open} - {None}
                self.strands.append(strand)
                self._by_id[writer, waiter.id] = strand
                self.by_span |= dict.fromkeys(strand.spans, strand)

    def holders(self, strand: Strand) -> Holders:
        strands, rollouts, leaked, unknown = [], [], [], 0
        for slot in strand.wait.held if strand.wait else ():
            taker = self._by_id.get((strand.process.writer, slot.holder or 0))
            is_idle = taker is not None and taker.wait is not None and taker.wait.kind == "idle"
            has_moved_on = taker is not None and slot.rollout is not None and bool(taker.rollouts)
            if taker is not None and slot.rollout in taker.rollouts:
                strands.append(taker)
            elif slot.rollout is not None and slot.rollout in self._open_rollouts:
                rollouts.append(slot.rollout)
            elif slot.holder is None or is_idle or has_moved_on:
                leaked.append(slot)
            elif taker is not None:
                strands.append(taker)
            else:
                unknown += 1
        return Holders(list(dict.fromkeys(strands)), rollouts, leaked, unknown)

    def peers(self, host: str | None, wait: Wait | None) -> list[Peer]:
        pids = [(host, pid) for pid in wait.pids] if wait else []
        return [Peer(pid, self.neighbours.get(pid), self._traced.get(pid)) for pid in pids]

    def actors(self, wait: Wait | None) -> list[Process]:
        """Those that are traced, of the Ray actors that owe an answer."""
        return [self._actors[each] for each in wait.actors if each in self._actors] if wait else []

    def servers(self, wait: Wait | None) -> list[Strand]:
        """The main threads of those actors, where they are busy. Such an actor runs one call at a time."""
        theirs = [strand for actor in self.actors(wait) for strand in self.by_writer.get(actor.writer, [])]
        return [strand for strand in theirs if strand.waiter.is_main and (strand.wait or strand.spans)]


@once
def recorded_waits(model: TraceModel) -> RecordedWaits:
    return RecordedWaits(model)
