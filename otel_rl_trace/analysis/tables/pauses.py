"""Time in which a whole process stood still, by its heartbeats."""

from bisect import bisect_left
from collections import defaultdict
from operator import itemgetter
from typing import NamedTuple

from otel_rl_trace.analysis.tables.trace_model import TraceModel, once


class Pause(NamedTuple):
    writer: str
    kind: str  # gc, throttled or starved
    start_s: float
    end_s: float
    share: float  # of that time
    generation: int | None


@once
def pauses(model: TraceModel) -> list[Pause]:
    return model.need("pauses").fetch(Pause, "FROM pauses ORDER BY start_s")


@once
def _longest_s(model: TraceModel) -> float:
    return max((pause.end_s - pause.start_s for pause in pauses(model)), default=0)


def paused_s(model: TraceModel, from_s: float, to_s: float) -> dict[str, float]:
    """By kind, how long the process that was worst off stood still during this time."""
    every = pauses(model)
    start, end = (
        bisect_left(every, at_s, key=lambda pause: pause.start_s)
        for at_s in (from_s - _longest_s(model), to_s)
    )
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for pause in every[start:end]:
        totals[pause.kind, pause.writer] += (
            max(min(pause.end_s, to_s) - max(pause.start_s, from_s), 0) * pause.share
        )
    return {kind: total_s for (kind, _), total_s in sorted(totals.items(), key=itemgetter(1)) if total_s}
