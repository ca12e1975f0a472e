"""Which rank and which stage cost a refit its time."""

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.words import counted, percent, place, seconds, times
from otel_rl_trace.refit.stages import REFIT_TIMING_STAGES

_STANDS_OUT = 1.5
_WORTH_SAYING_S = 0.1


def versions(frame: Frame) -> list[Row]:
    """One row for each version and backend, in the order in which they began."""
    rows = frame.db.rows(
        """WITH ranked AS MATERIALIZED (
            SELECT *,
                row_number() OVER (PARTITION BY trace, backend ORDER BY duration_s DESC NULLS LAST, rank)
                    AS place
            FROM cycles
        ), phases AS (
            SELECT trace, map(list(phase ORDER BY start_s), list(longest_s ORDER BY start_s)) AS phases FROM (
                SELECT trace, attr(attrs, 'rl.refit.phase') AS phase, min(start_s) AS start_s,
                    max(duration_s) AS longest_s
                FROM chosen WHERE subject = 'refit' AND phase IS NOT NULL AND end_s IS NOT NULL GROUP BY ALL
            ) GROUP BY trace
        ), summed AS (
            SELECT trace, backend, count(DISTINCT member) AS ranks, count(*) AS cycles,
                count(*) FILTER (outcome IN ('error', 'cancelled')) AS failed,
                count(*) FILTER (outcome = 'dropped') AS dropped, count(*) FILTER (outcome = 'open') AS open,
                sum(hidden_repeats) AS hidden_repeats, bool_or(time_estimated) AS time_estimated,
                CASE WHEN count(DISTINCT cold_warm) = 1 THEN min(cold_warm) ELSE 'mixed' END AS cold_warm,
                min(start_s) AS start_s, max(end_s) AS end_s,
                max(train_step) AS train_step, sum(bytes) AS bytes,
                median(duration_s) FILTER (place > 1) AS others_p50_s, median(wire_gb_per_s) AS wire_gb_per_s,
                1 - sum(unattributed_s) / nullif(sum(duration_s) FILTER (unattributed_s IS NOT NULL), 0)
                    AS attributed_share
            FROM ranked GROUP BY ALL
        )
        SELECT slowest.version, summed.* EXCLUDE (trace),
            slowest.rank AS slowest_rank, slowest.host AS slowest_host, slowest.pid AS slowest_pid,
            slowest.duration_s AS slowest_s, slowest.slowest_stage, slowest.slowest_stage_s,
            phases.phases, hex_trace(summed.trace) AS trace_id
        FROM summed JOIN ranked slowest ON slowest.place = 1 AND slowest.trace = summed.trace
            AND slowest.backend IS NOT DISTINCT FROM summed.backend
        LEFT JOIN phases ON phases.trace = summed.trace
        ORDER BY summed.start_s, slowest.version, summed.backend"""
    )
    return [row | {"phases": row["phases"] or {}} for row in rows]


def ranks(frame: Frame, version: Row, limit: int) -> list[Row]:
    """The cycles of one row of `versions`, slowest first."""
    return frame.db.rows(
        """SELECT rank, host, pid, attempt, outcome, duration_s, unattributed_s, wire_gb_per_s, stages
        FROM cycles WHERE hex_trace(trace) = $trace AND backend IS NOT DISTINCT FROM $backend
        ORDER BY duration_s DESC NULLS FIRST, rank LIMIT $limit""",
        trace=version["trace_id"],
        backend=version["backend"],
        limit=limit,
    )


def refit_stages(frame: Frame) -> list[Row]:
    """Over the cycles that measured each stage. Backends, and cold and warm cycles, are kept apart."""
    return frame.db.rows(
        """SELECT backend, cold_warm, stage, count(*) AS cycles, count(*) FILTER (failed) AS failed,
            quantile_cont(s.duration_s, 0.5) AS p50_s, quantile_cont(s.duration_s, 0.95) AS p95_s,
            max(s.duration_s) AS max_s,
            median(wire_gb_per_s) FILTER (stage = 'wire_transfer') AS wire_gb_per_s
        FROM refit_stages s JOIN cycles ON s.cycle = cycles.span
        GROUP BY backend, cold_warm, stage ORDER BY backend, cold_warm, list_position($order, stage)""",
        order=list(REFIT_TIMING_STAGES),
    )


def refit_report(frame: Frame) -> Row:
    found, notes = versions(frame), []
    if hidden := sum(row["hidden_repeats"] for row in found):
        notes.append(
            f"Ray's log deduplication hid up to {counted(hidden, 'record')}, so the slowest rank may be "
            "missing. Set RAY_DEDUP_LOGS=0, or import the workers' own log files."
        )
    if not found:
        notes.append("There are no refit cycles in these files. `import` adds those of a ModelExpress log.")
    return {
        "findings": refit_findings(found),
        "versions": found,
        "stages": refit_stages(frame),
        "notes": notes,
    }


def refit_findings(found: list[Row]) -> list[str]:
    sentences = []
    ended = [row for row in found if row["slowest_s"]]
    slow = [
        row
        for row in ended
        if row["others_p50_s"] is not None
        and row["slowest_s"] >= max(_STANDS_OUT * row["others_p50_s"], row["others_p50_s"] + _WORTH_SAYING_S)
    ]
    if slow:
        worst = max(slow, key=lambda row: row["slowest_s"] - row["others_p50_s"])
        keys = ("backend", "slowest_rank", "slowest_host", "slowest_pid")
        again = sum(all(row[key] == worst[key] for key in keys) for row in slow)
        where = place({"host": worst["slowest_host"], "pid": worst["slowest_pid"]})
        who = "one process" if worst["slowest_rank"] is None else f"rank {worst['slowest_rank']}"
        ratio = (
            f", {times(worst['slowest_s'] / worst['others_p50_s'])} the others"
            if worst["others_p50_s"]
            else ""
        )
        sentences.append(
            f"Refit {worst['version']} waited for {who}{f' ({where})' if where else ''}: "
            f"{seconds(worst['slowest_s'])}{ratio}"
            + (
                f", with {seconds(worst['slowest_stage_s'])} in {worst['slowest_stage']}."
                if worst["slowest_stage"]
                else "."
            )
            + (f" It was the slow one in {again} versions." if again > 1 else "")
        )
    drains = [(row["phases"]["drain"], row["slowest_s"]) for row in ended if "drain" in row["phases"]]
    drain_s, cycle_s = sum(pair[0] for pair in drains), sum(pair[1] for pair in drains)
    if drain_s > max(cycle_s, _WORTH_SAYING_S * len(drains)):
        sentences.append(
            f"Draining requests takes {percent(drain_s / (drain_s + cycle_s))} of the time of a refit, "
            f"more than the transfer."
        )
    if failed := sum(row["failed"] for row in found):
        sentences.append(f"{counted(failed, 'refit cycle')} failed.")
    return sentences
