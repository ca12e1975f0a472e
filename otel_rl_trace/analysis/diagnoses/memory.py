"""Processes whose memory keeps growing, by their heartbeats."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import listed, process_name, seconds, size
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.changes import MIN_POINTS, change_in
from otel_rl_trace.analysis.tables.calls import wall_s
from otel_rl_trace.analysis.tables.trace_model import TraceModel

MEMORY_GROWING = declare(
    "memory_growing",
    "memory",
    meaning="After the first step, the lowest memory use of a process rose by 25% and 64 MB, and it is still "
    "rising.",
    example="The memory of Engine (node0, pid 1001) grew from 6.0 GB to 31.0 GB in 3.4 min, and was still "
    "growing.",
    advice="Unless a buffer is still filling, something keeps what each step made. Compare tracemalloc "
    "snapshots of two steps.",
)

# For each process that has grown since the first step: its low point in each part of that time.
_LOW_POINTS = """
WITH extent AS (
    SELECT coalesce(min(end_s) FILTER (train_step NOT NULL), min(start_s) + $warm_up_s) AS warm_s,
        max(end_s) AS last_s
    FROM (SELECT train_step, min(start_s) AS start_s, max(end_s) AS end_s FROM cells GROUP BY ALL)
), beats AS (
    SELECT writer, at_s, number(data, 'memory/bytes') AS bytes FROM records, extent
    WHERE kind = 'heartbeat' AND at_s BETWEEN warm_s AND last_s AND contains(data, '"memory"')
        AND writer IN (SELECT writer FROM selected_writers)
), parts AS (
    SELECT writer, part, min(bytes) AS low, arg_max(bytes, at_s) AS last_bytes,
        min(at_s) AS from_s, max(at_s) AS to_s
    FROM (SELECT *, ntile($parts) OVER (PARTITION BY writer ORDER BY at_s) AS part FROM beats WHERE bytes > 0)
    GROUP BY ALL
)
SELECT list(low ORDER BY part), actor, host, pid, process_rank, arg_min(low, part), arg_max(last_bytes, part),
    max(to_s) - min(from_s), min(from_s)
FROM parts JOIN writers USING (writer) GROUP BY writer, actor, host, pid, process_rank
HAVING max(low) - min(low) >= $min_bytes ORDER BY max(low) - min(low) DESC, writer"""


class _Growth(NamedTuple):
    actor: str | None
    host: str | None
    pid: int | None
    rank: int | None
    from_bytes: float
    to_bytes: float
    over_s: float
    since_s: float


def growing_memory(model: TraceModel) -> Iterator[Finding]:
    """It costs no time until one of them is killed. The largest rise comes first."""
    rows = model.need("cells").tuples(
        _LOW_POINTS,
        warm_up_s=thresholds.WARM_UP_SHARE * wall_s(model),
        parts=2 * MIN_POINTS,
        min_bytes=thresholds.MIN_LEAK_BYTES,
    )
    growths = [_Growth(*row) for lows, *row in rows if _keeps_growing(lows)]
    if not growths:
        return
    names = [process_name(each.actor, each.host, each.pid, each.rank) for each in growths]
    first = growths[0]
    text = (
        f"The memory of {names[0]} grew from {size(first.from_bytes)} to {size(first.to_bytes)} "
        f"in {seconds(first.over_s)}, and was still growing."
    )
    if len(names) > 1:
        text += f" It also grows in {listed(names[1:])}."
    yield Finding(
        code=MEMORY_GROWING.name,
        severity="warning",
        impact="run",
        text=text,
        advice=MEMORY_GROWING.advice,
        evidence={"processes": [each._asdict() for each in growths[:MOST_NAMED]]},
        culprits=[Culprit(rank=each.rank, host=each.host, pid=each.pid) for each in growths[:MOST_NAMED]],
        since_s=min(each.since_s for each in growths),
    )


def _keeps_growing(lows: list[float]) -> bool:
    """Memory that jumped once, or has levelled off, will not run out."""
    change = change_in(lows)
    if change is None or change.jump is not None or change.after < thresholds.PEER_RATIO * change.before:
        return False
    late_rise = lows[-1] - lows[-1 - thresholds.MIN_RUN_LENGTH]
    return late_rise > (1 - thresholds.NEARLY_ALL) * (change.after - change.before)
