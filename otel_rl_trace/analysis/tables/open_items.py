"""What is open."""

from typing import NamedTuple

from otel_rl_trace.analysis.results.stuck import OpenItem, OpenStage
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.deadlocks import blocked, is_unschedulable
from otel_rl_trace.analysis.tables.producers import waits_for_rollouts
from otel_rl_trace.analysis.tables.queues import writers_of
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once
from otel_rl_trace.analysis.tables.waits import recorded_waits

WORKING_ROLES = ("training", "checkpoint", "weight_sync")  # of phases that do not wait for rollouts

_MAX_STAGES = 30


class OpenSpan(NamedTuple):
    stage: str
    role: str | None
    writer: str | None
    call: str | None
    span: int
    age_s: float


@once
def has_open_work(model: TraceModel) -> bool:
    """It spares the queries about what is open."""
    return bool(model.need("open_spans").value("SELECT 1 FROM innermost LIMIT 1"))


@once
def open_items(model: TraceModel) -> list[OpenItem]:
    """What can hold the run up comes first, and of that the longest idle."""
    if not has_open_work(model):
        return []
    items = model.need("stuck").fetch(
        OpenItem,
        """SELECT subject AS kind, run, rollout, task, attr(attrs, 'rl.refit.version') AS version, trial,
            rank, train_step, name AS stage, role, hex_id(call) AS call, age_s, idle_s, usual_s, longest_s,
            limit_s, stage_idle_s, age_s / nullif(usual_s, 0) AS times_usual, actor, host, pid, process_rank,
            overdue, unusual, blamed, explained, is_idle, lost, retried, left_behind, dismissed, with_job,
            waits_for, queued_for, after_stage, hex_id(failed_kid) AS after_failure, between_stages,
            loop, blocked_s, blocked_at,
            hex_trace(trace) AS trace_id, hex_id(span) AS span_id, writer, life,
            CASE WHEN with_job OR life IN ('late', 'mute') THEN unheard_s
                ELSE now_s - heard_s END AS unheard_s
        FROM open_work ORDER BY blamed DESC, overdue DESC, idle_s DESC, rollout, rank""",
    )
    _mark_the_endless(model, items)
    refitting = {item.run for item in items if item.kind == "refit" and item.blamed}
    for item in items:
        if item.explained and item.run not in refitting and _does_its_own_work(model, item):
            item.explained = False
    return items


def cannot_end(model: TraceModel, item: OpenItem) -> bool:
    """Whether what its process has recorded shows that."""
    strand = recorded_waits(model).by_span.get(item.span)
    is_blocked = strand in blocked(model).strands or (item.host, item.pid) in blocked(model).processes
    return is_blocked and item.idle_s >= thresholds.SURE_WAIT_S


def _mark_the_endless(model: TraceModel, items: list[OpenItem]) -> None:
    by_span = recorded_waits(model).by_span
    for item in items if by_span else ():
        if cannot_end(model, item) or (item.span in by_span and is_unschedulable(by_span[item.span])):
            item.overdue = item.unusual = True


def _does_its_own_work(model: TraceModel, phase: OpenItem) -> bool:
    """By its role, or else as rollouts have not ended inside it before. Then an open one is no excuse."""
    if phase.between_stages or not (phase.unusual or phase.usual_s is None):
        return False
    if phase.role is not None:
        return phase.role in WORKING_ROLES and phase.unusual
    if phase.usual_s is not None:
        return not waits_for_rollouts(model, phase.stage)
    # A rank that has never run a rollout is not likely to wait for one, even in a call that is new.
    is_a_ranks_call = phase.kind == "other" and phase.rank is not None
    return is_a_ranks_call and phase.writer not in writers_of(model, phase.run, None)


def enclosing_spans(model: TraceModel, item: OpenItem) -> list[OpenSpan]:
    """All that its rollout has open, the oldest first. A phase has only its own."""
    own = [OpenSpan(item.stage, item.role, item.writer, item.call, item.span, item.age_s)]
    return _open_spans(model).get((item.run, item.rollout), own)


@once
def _open_spans(model: TraceModel) -> dict[tuple[str | None, str | None], list[OpenSpan]]:
    rows = model.need("open_spans").tuples(
        """SELECT run, rollout, name, role, writer, hex_id(call), span, now_s - start_s FROM open_spans
        WHERE rollout IS NOT NULL AND NOT (retried OR left_behind) ORDER BY start_s"""
    )
    by_rollout = grouped(rows, lambda row: (row[0], row[1]))
    return {key: [OpenSpan(*row[2:]) for row in its_rows] for key, its_rows in by_rollout.items()}


def open_by_stage(model: TraceModel) -> list[OpenStage]:
    """How many sit in each stage."""
    return model.need("stuck").fetch(
        OpenStage,
        f"""SELECT name AS stage, count(*) AS count, max(age_s) AS oldest_s, median(usual_s) AS usual_s
        FROM stuck WHERE with_job OR NOT lost
        GROUP BY name ORDER BY count DESC, name LIMIT {_MAX_STAGES}""",
    )
