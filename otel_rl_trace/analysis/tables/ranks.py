"""Who goes through a stage together, by the spans and by torch's count of collectives."""

from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.stacks import decoded
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once, sql


class Peer(NamedTuple):
    """A process, or one rank in it, and its visits to one stage in one step or refit."""

    writer: str
    rank: int | None
    overlap: float | None  # the share of the waiter's latest visits during which it was inside too
    begun: int
    done: int
    inside: int
    before: int  # visits in the round before
    moved_on: bool  # it has since been through the stage in a later round
    left_stage: str | None  # the stage around this one, if it has ended that
    failed_span: int | None
    error: str | None

    @property
    def has_left(self) -> bool:
        """It made some visits, and then ended the stage that they are made from."""
        return self.done > 0 and not self.inside and self.left_stage is not None


class GroupRank(NamedTuple):
    """One rank of a torch.distributed group, as of its latest heartbeat or its Flight Recorder's dump."""

    writer: str
    rank: int | None  # in the whole job
    place: int  # in the group
    ranks: list[int] | None
    seq: int  # collectives that it has entered
    op: str | None  # the first that it has entered and not come out of
    inside_s: float | None
    heard_ago_s: float
    latest_op: str | None  # that one, or else number `seq`, if it is known
    transfers: dict[str, int]  # its sends and receives that have not ended, by the other's place
    purpose: str | None
    knows_all: bool  # its ops are from the Flight Recorder, and not only those that Python called
    is_dumped: bool


class _Call(Struct):
    op: str
    start_s: float
    seq: int | None = None
    end_s: float | None = None


class _Group(Struct):
    group: str
    rank: int
    seq: int | None = None
    ranks: list[int] | None = None
    last: list[_Call] = []
    backend: str | None = None
    world: str | None = None
    master: str | None = None
    purpose: str | None = None
    transfers: dict[str, int] = {}
    dumped: bool = False


class _Said(NamedTuple):
    writer: str
    process_rank: int | None
    is_running: bool
    beat_at_s: float
    heard_ago_s: float
    group: _Group


def peers(model: TraceModel, span: int) -> list[Peer]:
    """All who take part in the stage of an open span, with the one who is in it."""
    return model.need("open_spans", "ranks").fetch(Peer, sql("peers"), span=span)


@once
def process_groups(model: TraceModel) -> list[list[GroupRank]]:
    """The traced ranks of each group and backend, the largest group first."""
    rows = model.db.tuples(
        """SELECT writer, process_rank, life = 'alive' AND NOT closed, at_s, now_s + ahead_s - at_s,
            json_extract(data, '/collectives')
        FROM (
            SELECT writer, max(at_s) AS at_s, arg_max(data, seq) AS data FROM records
            WHERE kind = 'heartbeat' GROUP BY writer HAVING contains(arg_max(data, seq), '"collectives"')
        ) JOIN processes USING (writer) WHERE life NOT IN ('earlier launch', 'restarted') ORDER BY first_s"""
    )
    said = [_Said._make([*row, group]) for *row, text in rows for group in decoded(text, list[_Group]) or ()]
    found = []
    key = attrgetter("group.world", "group.group", "group.backend")
    for alike in grouped(said, lambda each: (key(each), repr(each.group.ranks))).values():
        running = [each.group.rank for each in alike if each.is_running]
        # Two worlds may have their stores on one port of two hosts.
        is_two = len(set(running)) < len(running)
        for members in grouped(alike, lambda each: each.group.master).values() if is_two else [alike]:
            # After a restart, a rank is its latest process.
            latest = sorted({each.group.rank: each for each in members}.items())
            found.append(_as_ranks([each for _, each in latest]))
    return sorted(filter(None, found), key=len, reverse=True)


def waited_in_a_collective(model: TraceModel, writer: str | None) -> bool:
    ranks = (rank for group in process_groups(model) for rank in group if rank.writer == writer)
    return any((rank.inside_s or 0) > thresholds.SURE_WAIT_S for rank in ranks)


def _as_ranks(members: list[_Said]) -> list[GroupRank]:
    """A backend's own count may take in sends and receives, which the Flight Recorder counts apart."""
    groups = [each.group for each in members]
    is_recorded = all(group.dumped or (group.backend and group.last) for group in groups)
    # A dump may hold only what has not ended. Then a rank with nothing has not begun what the others wait in.
    waited_in = [call.seq or 0 for group in groups for call in group.last if call.end_s is None]
    ranks = []
    for each in members:
        group = each.group
        seq = group.seq
        if is_recorded:
            seq = group.last[-1].seq if group.last else min(waited_in, default=1) - 1
        inside = next((call for call in group.last if call.end_s is None), None)
        if not group.backend:
            inside = next((call for call in group.last[-1:] if call.end_s is None), None)
        latest = inside or next((call for call in group.last[-1:] if call.seq == seq), None)
        has_ranks = group.ranks is not None and 0 <= group.rank < len(group.ranks)
        if seq is not None:
            ranks.append(
                GroupRank(
                    writer=each.writer,
                    rank=(group.ranks or [])[group.rank] if has_ranks else each.process_rank,
                    place=group.rank,
                    ranks=group.ranks,
                    seq=seq,
                    op=inside.op if inside else None,
                    inside_s=each.beat_at_s - inside.start_s if inside else None,
                    heard_ago_s=each.heard_ago_s,
                    latest_op=latest.op if latest else None,
                    transfers=group.transfers,
                    purpose=group.purpose,
                    knows_all=group.backend is not None,
                    is_dumped=group.dumped,
                )
            )
    return ranks
