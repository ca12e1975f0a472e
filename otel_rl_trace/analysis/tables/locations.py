"""Whose a span is, and which process a writer is."""

from typing import NamedTuple

from otel_rl_trace.analysis.results.phrases import process_name
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

FROZEN_LIVES = ("frozen", "stopped")
DEAD_LIVES = ("gone", "reported", "restarted", "silent")
# They have only inherited the variable.
_HELPERS_OF_RANKS = """SELECT DISTINCT child.writer FROM processes child JOIN processes parent
    ON (child.launch, child.host, child.process_rank) = (parent.launch, parent.host, parent.process_rank)
        AND attr(child.identity, 'parent') = attr(parent.identity, 'pid')
    WHERE child.is_child AND child.process_rank NOT NULL
        AND NOT EXISTS (FROM good_lines WHERE writer = child.writer AND name NOT NULL)"""


class Process(NamedTuple):
    writer: str
    actor: str | None
    host: str | None
    pid: int | None
    rank: int | None
    life: str
    unheard_s: float  # up to the moment that ages count to
    beat_s: float  # it may have lived for so much longer than it was heard
    has_stopped: bool  # it is dead or frozen, and the job went on
    title: str | None  # the name that `multiprocessing` was given for it

    @property
    def name(self) -> str:
        return process_name(self.actor, self.host, self.pid, self.rank)

    @property
    def is_running(self) -> bool:
        return not self.has_stopped and self.life != "closed"


class Place(NamedTuple):
    """A span, open or ended."""

    rollout: str | None
    stage: str
    role: str | None
    step: int | None
    rank: int | None
    is_open: bool
    is_shared: bool  # by all rollouts in a call over a list


@once
def processes(model: TraceModel) -> dict[str | None, Process]:
    """By writer."""
    found = model.need("open_spans").fetch(
        Process,
        """SELECT writer, actor, host, pid, process_rank AS rank, life, now_s - last_s AS unheard_s,
            coalesce(beat_s, 0) AS beat_s,
            list_contains($halts, life) AND writer NOT IN (FROM killed_with_job) AS has_stopped,
            attr(attrs, 'process.title') AS title
        FROM processes""",
        halts=[*DEAD_LIVES, *FROZEN_LIVES],
    )
    by_writer: dict[str | None, Process] = {process.writer: process for process in found}
    for writer in model.db.column(_HELPERS_OF_RANKS):
        helper = by_writer[writer]
        by_writer[writer] = helper._replace(rank=None, title=helper.title or f"started by rank {helper.rank}")
    return by_writer


def place_of(model: TraceModel, span: int | None) -> Place | None:
    if span is None:
        return None
    found = model.need("ranks").fetch(
        Place,
        """SELECT rollout, name AS stage, role_of(name, attrs) AS role, train_step AS step, rank,
            end_s IS NULL AS is_open, call IS NOT NULL AS is_shared
        FROM member_spans WHERE span = $span""",
        span=span,
    )
    return next(iter(found), None)


def quiet_s(model: TraceModel, writer: str | None, rank: int | None) -> float:
    """How long ago a process, one rank in it, or with None any process last began or ended a span."""
    found = model.need("ranks").value(
        """SELECT min(now_s - coalesce(end_s, start_s)) FROM member_spans JOIN processes USING (writer)
        WHERE coalesce(writer = $writer, true) AND coalesce(rank = $rank, true)""",
        writer=writer,
        rank=rank,
    )
    return float("inf") if found is None else float(found)
