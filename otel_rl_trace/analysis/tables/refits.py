"""Which rank and which stage cost a refit its time."""

from otel_rl_trace.analysis.results.refits import RefitCycle, RefitStage, RefitVersion
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.peers import laggards
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once, subjects
from otel_rl_trace.refit.stages import REFIT_TIMING_STAGES


@once
def versions(model: TraceModel) -> list[RefitVersion]:
    """In the order in which they began. An open cycle counts for as long as it has lasted."""
    if "refit" not in subjects(model):
        return []
    found = model.need("refits", "open_spans").fetch(
        RefitVersion,
        """WITH so_far AS (
            SELECT cycles.* REPLACE (coalesce(duration_s, until_s - cycles.start_s) AS duration_s), open_stage
            FROM cycles LEFT JOIN open_spans USING (span) LEFT JOIN (
                SELECT parent AS span, arg_max(
                    {name: attr(attrs, 'rl.refit.stage'), took_s: until_s - start_s}, start_s) AS open_stage
                FROM open_spans WHERE subject = 'refit' GROUP BY parent
            ) USING (span)
        ), ranked AS MATERIALIZED (
            SELECT *,
                row_number() OVER (PARTITION BY trace, backend
                    ORDER BY duration_s - waited_s DESC NULLS LAST, rank) AS slowness,
                -- A rank that is sent one version twice is not compared with itself.
                row_number() OVER (PARTITION BY trace, backend, member ORDER BY duration_s DESC) = 1
                    AS its_longest
            FROM so_far
        ), against_peers AS (
            SELECT trace, backend, stage, max(s.duration_s) FILTER (slowness = 1) AS took_s,
                max(s.duration_s - s.waited_s) FILTER (slowness = 1)
                    - median(s.duration_s - s.waited_s) FILTER (slowness > 1) AS excess_s
            FROM refit_stages s JOIN ranked ON s.cycle = ranked.span GROUP BY trace, backend, stage
        ), behind AS (
            SELECT trace, backend, arg_max({name: stage, took_s: took_s}, excess_s) AS stage,
                max(excess_s) AS excess_s
            FROM against_peers GROUP BY ALL
        ), phases AS (
            SELECT trace, map(list(phase ORDER BY start_s), list(longest_s ORDER BY start_s)) AS phases FROM (
                SELECT trace, attr(attrs, 'rl.refit.phase') AS phase, min(start_s) AS start_s,
                    max(duration_s) AS longest_s
                FROM selected_spans
                WHERE subject = 'refit' AND phase IS NOT NULL AND end_s IS NOT NULL GROUP BY ALL
            ) GROUP BY trace
        ), summed AS (
            SELECT trace, backend, count(DISTINCT member) AS ranks, count(*) AS cycles,
                count(*) FILTER (outcome IN ('error', 'cancelled')) AS failed,
                count(*) FILTER (outcome = 'dropped') AS dropped, count(*) FILTER (outcome = 'open') AS open,
                sum(hidden_repeats) AS hidden_repeats, bool_or(time_estimated) AS time_estimated,
                CASE WHEN count(DISTINCT cold_warm) = 1 THEN min(cold_warm) ELSE 'mixed' END AS cold_warm,
                min(start_s) AS start_s, max(end_s) AS end_s,
                max(train_step) AS train_step, sum(bytes) AS bytes,
                median(duration_s - waited_s) FILTER (slowness > 1 AND its_longest) AS others_p50_s,
                median(wire_gb_per_s) AS wire_gb_per_s,
                1 - sum(unattributed_s) / nullif(sum(duration_s) FILTER (unattributed_s IS NOT NULL), 0)
                    AS attributed_share
            FROM ranked GROUP BY ALL
        )
        SELECT slowest.version, summed.* EXCLUDE (trace),
            slowest.rank AS slowest_rank, slowest.host AS slowest_host, slowest.pid AS slowest_pid,
            slowest.duration_s AS slowest_s,
            coalesce(open_stage.name, behind.stage.name, CASE
                WHEN slowest.unattributed_s > slowest.slowest_stage_s THEN '(untraced)'
                ELSE slowest.slowest_stage END) AS slowest_stage,
            CASE WHEN open_stage.name IS NOT NULL THEN open_stage.took_s
                WHEN behind.stage NOT NULL OR slowest.slowest_stage IS NULL THEN behind.stage.took_s
                ELSE greatest(slowest.slowest_stage_s, slowest.unattributed_s) END AS slowest_stage_s,
            coalesce(phases.phases, MAP {}) AS phases, hex_trace(summed.trace) AS trace_id
        FROM summed JOIN ranked slowest ON slowest.slowness = 1 AND slowest.trace = summed.trace
            AND slowest.backend IS NOT DISTINCT FROM summed.backend
        LEFT JOIN behind ON behind.trace = summed.trace AND behind.backend IS NOT DISTINCT FROM summed.backend
            AND excess_s > $notable * slowest.duration_s
        LEFT JOIN phases ON phases.trace = summed.trace
        ORDER BY summed.start_s, slowest.version, summed.backend""",
        notable=thresholds.NOTABLE_RUN_SHARE,
    )
    for of_backend in grouped(found, lambda version: version.backend).values():
        _unname_within_noise(model, of_backend)
    return found


def _unname_within_noise(model: TraceModel, of_backend: list[RefitVersion]) -> None:
    """Some rank is always the slowest. It keeps its name only if it stands out, is open, or is alone."""
    rows = model.db.tuples(
        """SELECT hex_trace(trace), rank, host, pid, greatest(duration_s - waited_s, 0) FROM cycles
        WHERE backend IS NOT DISTINCT FROM $backend AND duration_s IS NOT NULL ORDER BY duration_s""",
        backend=of_backend[0].backend,
    )
    by_trace = grouped(rows, lambda row: row[0])
    rounds = [{row[1:4]: row[4] for row in by_trace.get(each.trace_id, [])} for each in of_backend]
    lags = laggards(rounds, thresholds.LOOSE_RISK, spike_ratio=thresholds.PEER_RATIO)
    for index, version in enumerate(of_backend):
        slowest = version.slowest_rank, version.slowest_host, version.slowest_pid
        if version.ranks > 1 and not version.open and (index, slowest) not in lags:
            version.slowest_rank = version.slowest_host = version.slowest_pid = None


def cycles(model: TraceModel, version: RefitVersion, limit: int) -> list[RefitCycle]:
    """The cycles of one version, slowest first. What is open counts for as long as it has lasted."""
    return model.need("refits", "open_spans").fetch(
        RefitCycle,
        """FROM (
            SELECT rank, host, pid, attempt, outcome, coalesce(duration_s, until_s - start_s) AS duration_s,
                unattributed_s, wire_gb_per_s, waited_s,
                map_concat(coalesce(stages, MAP {}), coalesce(open_stages, MAP {})) AS stages
            FROM cycles LEFT JOIN (SELECT span, until_s FROM open_spans) USING (span) LEFT JOIN (
                SELECT span, map(list(stage), list(took_s)) AS open_stages FROM (
                    SELECT parent AS span, attr(attrs, 'rl.refit.stage') AS stage,
                        max(until_s - start_s) AS took_s
                    FROM open_spans WHERE subject = 'refit' AND stage NOT NULL GROUP BY ALL
                ) GROUP BY span
            ) USING (span)
            WHERE hex_trace(trace) = $trace AND backend IS NOT DISTINCT FROM $backend)
        ORDER BY duration_s - waited_s DESC NULLS FIRST, rank LIMIT $limit""",
        trace=version.trace_id,
        backend=version.backend,
        limit=limit,
    )


def refit_stages(model: TraceModel) -> list[RefitStage]:
    """Backends, and cold and warm cycles, are kept apart."""
    return model.need("refits").fetch(
        RefitStage,
        """SELECT backend, cold_warm, stage, count(*) AS cycles, count(*) FILTER (failed) AS failed,
            quantile_cont(s.duration_s, 0.5) AS p50_s, quantile_cont(s.duration_s, 0.95) AS p95_s,
            max(s.duration_s) AS max_s,
            median(wire_gb_per_s) FILTER (stage = 'wire_transfer') AS wire_gb_per_s
        FROM refit_stages s JOIN cycles ON s.cycle = cycles.span
        GROUP BY backend, cold_warm, stage ORDER BY backend, cold_warm, list_position($order, stage)""",
        order=list(REFIT_TIMING_STAGES),
    )
