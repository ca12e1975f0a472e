"""The waits that cannot end, since all that could end them waits too. They need no baseline."""

from typing import NamedTuple

from otel_rl_exporters.format.evidence import Wait
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once
from otel_rl_trace.analysis.tables.waits import Peer, Pid, RecordedWaits, Strand, recorded_waits

INSIDE = ("event", "event loop", "idle", "lock", "pool", "queue", "semaphore", "thread")  # its own process
BETWEEN = ("child", "file lock", "pipe", "process pool", "socket")


class Blocked(NamedTuple):
    strands: set[Strand]
    processes: set[Pid]  # of which no thread can go on
    is_sure: bool = True  # or else an idle launcher could yet end it


@once
def blocked(model: TraceModel) -> Blocked:
    recorded = recorded_waits(model)
    if not recorded.strands:
        return Blocked(set(), set())
    failed = set()
    if any(strand.wait and strand.wait.held for strand in recorded.strands):
        query = """SELECT DISTINCT rollout FROM selected_spans
            WHERE outcome IN ('error', 'cancelled') OR fate_of(status) IN ('aborted', 'failed')"""
        failed = set(model.db.column(query))
    sure = _Proof(recorded, failed, set()).blocked()
    # A process that forks the job's has all their pipes open, and as a rule uses none.
    launchers = {
        pid
        for pid, seen in recorded.neighbours.items()
        if seen.is_ancestor
        and seen.state == "idle"
        and pid not in sure.processes
        and not _has_spans(model, pid)
    }
    if not launchers:
        return sure
    likely = _Proof(recorded, failed, launchers).blocked()
    stages = model.db.value(
        "SELECT count(DISTINCT name) FROM innermost WHERE list_contains($spans::UBIGINT[], span)",
        spans=[str(span) for strand in likely.strands - sure.strands for span in strand.spans],
    )
    # Workers that all wait in one stage may well wait for it.
    return likely._replace(is_sure=False) if stages > 1 else sure


def is_unschedulable(strand: Strand) -> bool:
    """What it waits for can never fit its Ray cluster, or has long had no room there."""
    demand = strand.wait and strand.wait.demand
    if not demand or strand.wait is None:
        return False
    if demand.may_grow:
        return strand.stood_s > thresholds.NO_BASELINE_LIMIT_S
    if not demand.fits:
        return strand.stood_s > thresholds.SURE_WAIT_S
    is_a_task = str(strand.wait.name).startswith("the task")  # tasks queue in any healthy job
    return not is_a_task and strand.stood_s > thresholds.HANDOVER_LIMIT_S


def _has_spans(model: TraceModel, pid: Pid) -> bool:
    query = "SELECT 1 FROM selected_spans WHERE host = $host AND pid = $pid LIMIT 1"
    return bool(model.db.value(query, host=pid[0], pid=pid[1]))


class _Proof:
    """It takes all that is asleep to be blocked, and frees whatever waits for something that is not."""

    def __init__(self, recorded: RecordedWaits, failed: set[str], launchers: set[Pid]) -> None:
        self._recorded = recorded
        self._failed = failed
        self._launchers = launchers
        self._strands = {
            strand
            for strand in recorded.strands
            if strand.waiter.asleep and strand.stood_s >= thresholds.SURE_WAIT_S
        }
        self._own = {
            its[0].pid: its for writer, its in recorded.by_writer.items() if recorded.records[writer].inert
        }
        self._processes = {*self._own, *(pid for pid, seen in recorded.neighbours.items() if seen.inert)}

    def blocked(self) -> Blocked:
        while True:
            strands = set(filter(self._is_blocked, self._strands))
            processes = set(filter(self._is_inert, self._processes))
            if (strands, processes) == (self._strands, self._processes):
                return Blocked(strands, processes)
            self._strands, self._processes = strands, processes

    def _is_inert(self, pid: Pid) -> bool:
        if pid in self._own:
            return self._strands.issuperset(self._own[pid])
        return all(self._has_no_peer_left(pid, wait, None) for wait in self._recorded.neighbours[pid].waits)

    def _is_blocked(self, strand: Strand) -> bool:
        wait = strand.wait
        if wait is None:
            return False
        if wait.kind in INSIDE:
            return strand.pid in self._processes or self._has_no_holder_left(strand, wait)
        if wait.kind == "ray":
            servers = self._recorded.servers(wait)
            return any(each in self._strands and _was_heard(each, strand) for each in servers)
        peers = self._recorded.peers(strand.process.host, wait)
        if peers and wait.sure and all(peer.seen and peer.seen.state == "stopped" for peer in peers):
            return True
        # Another of its own threads may have the other end of a pipe.
        is_alone = wait.kind != "pipe" or strand.pid in self._processes
        return is_alone and self._has_no_peer_left(strand.pid, wait, strand)

    def _has_no_holder_left(self, strand: Strand, wait: Wait) -> bool:
        holders = self._recorded.holders(strand)
        # A slot that outlives a rollout which ended well may be meant to, as when the trainer returns it.
        are_lost = all(slot.rollout in self._failed for slot in holders.leaked)
        is_known = bool(wait.held) and wait.sure and not (holders.rollouts or holders.unknown)
        return is_known and are_lost and self._strands.issuperset(holders.strands)

    def _has_no_peer_left(self, pid: Pid, wait: Wait, strand: Strand | None) -> bool:
        peers = [peer for peer in self._recorded.peers(pid[0], wait) if peer.pid not in self._launchers]
        is_known = wait.kind in BETWEEN and wait.sure and bool(peers)
        return is_known and all(self._cannot_act(peer, strand) for peer in peers)

    def _cannot_act(self, peer: Peer, waiter: Strand | None) -> bool:
        if peer.pid in self._own and waiter is not None and not _was_heard(self._own[peer.pid][0], waiter):
            return False
        return peer.pid in self._processes or (peer.seen is not None and peer.seen.state == "stopped")


def _was_heard(other: Strand, waiter: Strand) -> bool:
    """A record from before the wait began may be out of date, since the waiter may have woken its process."""
    return other.process.unheard_s < waiter.stood_s - thresholds.NOTICEABLE_S
