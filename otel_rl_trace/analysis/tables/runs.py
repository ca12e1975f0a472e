"""The runs in a folder, and which of them still matter."""

from msgspec import Struct

from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.tables.trace_model import TraceModel


class RunExtent(Struct):
    run: str
    first_s: float
    last_s: float
    is_imported: bool  # from logs, so its times are those of the import
    driver_s: float  # when its driver was last heard from; `last_s` if it has none that should be
    is_current: bool = True  # no run has begun since it was last heard from


def runs_in(source: Source) -> list[RunExtent]:
    """Those that were traced first, and of those the one that began last."""
    found = source.db.fetch(
        RunExtent,
        """WITH parents AS (
            SELECT DISTINCT launch, host, try_cast(attr(identity, 'parent') AS BIGINT) AS pid FROM writers
        ), launches AS (
            SELECT run, launch, min(first_s) AS first_s, max(last_s) AS heard_s,
                coalesce(max(CASE WHEN closed THEN 'infinity' ELSE last_s END) FILTER (
                    ray_role = 'driver' OR ray_role IS NULL AND (launch, host, pid) IN (FROM parents SELECT
                        (launch, host, pid))), heard_s) AS led_s
            FROM writers WHERE run IS NOT NULL GROUP BY run, launch
        )
        SELECT run, min(first_s) AS first_s, max(heard_s) AS last_s,
            coalesce(bool_and(launch = 'imported'), false) AS is_imported,
            least(max(led_s), last_s) AS driver_s
        FROM launches GROUP BY run ORDER BY is_imported, 2 DESC, run""",
    )
    for each in found[1:]:
        each.is_current = not each.is_imported and each.last_s >= found[0].first_s
    return found


def whole_steps(model: TraceModel) -> Selection:
    """The model's selection, from the first step on that its source has with all around it."""
    summary = model.source.summary
    if not summary.skips_history:
        return model.selection
    first = model.db.value(
        """SELECT min(train_step) FROM selected_events
        WHERE train_step NOT IN (SELECT unnest($skipped::BIGINT[]))""",
        skipped=list(summary.skipped_steps_of(model.selection)),
    )
    return model.selection if first is None else Selection(model.selection.run, (first, None))
