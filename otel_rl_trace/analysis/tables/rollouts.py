"""How many rollouts are in each state, and how stale they are."""

from collections import Counter
from typing import NamedTuple

from otel_rl_trace.analysis.results.report import Staleness
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

STATES = ("completed", "failed", "aborted", "cancelled", "running", "lost")
_MOST_STALENESSES = 100


class _Tally(NamedTuple):
    state: str
    train_step: int | None
    staleness: float | None
    rollouts: int


def totals(model: TraceModel, step: int | None = None) -> dict[str, int]:
    """How many rollouts are in each state. With `step`, only those that were last seen in it."""
    counts = dict.fromkeys(STATES, 0)
    for tally in _tallies(model):
        if step is None or tally.train_step == step:
            counts[tally.state] += tally.rollouts
    return counts


def totals_of_earlier_launches(model: TraceModel) -> dict[str, int]:
    """The part of `totals` that a later launch has taken over from."""
    if not model.db.value("SELECT 1 FROM processes WHERE life = 'earlier launch' LIMIT 1"):
        return {}
    query = """SELECT r.state, count(*) FROM rollouts r JOIN selected_events ON last_row = row_id
        JOIN processes USING (writer) WHERE life = 'earlier launch' GROUP BY ALL"""
    return dict(model.need("rollouts").tuples(query))


def staleness(model: TraceModel) -> list[Staleness]:
    """How many rollouts had each staleness, the freshest first."""
    counts: Counter[float] = Counter()
    for tally in _tallies(model):
        if tally.staleness is not None:
            counts[tally.staleness] += tally.rollouts
    return [Staleness(*pair) for pair in sorted(counts.items())[:_MOST_STALENESSES]]


@once
def _tallies(model: TraceModel) -> list[_Tally]:
    query = "SELECT state, train_step, staleness, count(*) AS rollouts FROM rollouts GROUP BY ALL"
    return model.need("rollouts").fetch(_Tally, query)
