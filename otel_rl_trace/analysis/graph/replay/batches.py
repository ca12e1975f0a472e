"""Reads batches of rollouts, and the work of ranks, as spans to replay."""

from collections import defaultdict
from collections.abc import Iterable

from otel_rl_trace.analysis.graph.replay.tasks import Recorded
from otel_rl_trace.analysis.tables.trace_model import TraceModel

MAX_SPANS = 10_000  # in a sample of batches, which keeps a replay to a fraction of a second


def rollout_spans(model: TraceModel, batches: Iterable[int]) -> dict[int, list[Recorded]]:
    """By batch, in the order in which they began."""
    return _spans(model, "replayed_rollouts", "role, writer, rank, tokens, job, engine", batches)


def rank_spans(model: TraceModel, batches: Iterable[int]) -> dict[int, list[Recorded]]:
    """The same of a step's phases, a refit, or a call between steps."""
    return _spans(model, "replayed_ranks", "NULL", batches)


def _spans(model: TraceModel, view: str, more: str, batches: Iterable[int]) -> dict[int, list[Recorded]]:
    rows = model.need("replayed").tuples(
        f"""SELECT batch, lane, span, parent, call, name, start_s, end_s, {more} FROM {view}
        WHERE batch IN (SELECT unnest($batches::UBIGINT[])) ORDER BY start_s, span""",
        batches=[str(batch) for batch in batches],
    )
    found = defaultdict(list)
    for batch, *fields in rows:
        found[batch].append(Recorded(*fields))
    return found


def latest_batches(model: TraceModel) -> list[int]:
    """As many as make a sample, and at least one."""
    return model.need("replayed").column(
        f"""SELECT batch FROM (SELECT batch, count(*) AS spans FROM replayed_rollouts GROUP BY batch)
        JOIN batches USING (batch) QUALIFY sum(spans) OVER (ORDER BY to_s DESC) - spans < {MAX_SPANS}"""
    )
