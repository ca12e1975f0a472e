"""What held up each train step."""

from collections import defaultdict

from otel_rl_trace.analysis.ingest.database import Queries
from otel_rl_trace.analysis.model.critical_path import PathSpan, critical_path, time_by_stage
from otel_rl_trace.analysis.model.trace_model import TraceModel, once, subjects
from otel_rl_trace.analysis.results.steps import PathPiece, RefitOverlap, Step, Straggler

_ABORT_LEAD_S = 1.0  # requests are aborted just before a refit's first span
_StepKey = tuple[str | None, int]  # launch and number


@once
def steps(model: TraceModel) -> list[Step]:
    """The selected steps, launch by launch and in order."""
    db = model.need("steps")
    found = db.fetch(
        Step,
        """SELECT w.launch, w.train_step AS step, w.start_s, w.end_s, w.end_s - w.start_s AS duration_s,
            w.open, exposed_from_s - w.start_s AS overlap_s, coalesce(u.rollouts, 0) AS rollouts,
            coalesce(u.rollouts, 0) - coalesce(awaited, 0) AS outlived, tail_s, queued_s, generating_s
        FROM step_windows w
        LEFT JOIN stragglers s ON s.launch IS NOT DISTINCT FROM w.launch AND s.train_step = w.train_step
        LEFT JOIN (SELECT launch, train_step, count(*) AS rollouts FROM units GROUP BY ALL) u
            ON u.launch IS NOT DISTINCT FROM w.launch AND u.train_step = w.train_step
        ORDER BY min(w.start_s) OVER (PARTITION BY w.launch), w.train_step""",
    )
    last_rollouts = db.tuples("SELECT launch, train_step, ready_s, hex_trace(trace) FROM stragglers")
    stragglers = {(launch, step): rest for launch, step, *rest in last_rollouts}
    exposed = _exposed_by_rollouts(db)
    on_path = _path_spans(db)
    for step in found:
        key = step.launch, step.step
        step.critical_path = critical_path(on_path[key], step.start_s + step.overlap_s, step.end_s)
        step.path_totals = time_by_stage(step.critical_path)
        phases = [piece for piece in step.critical_path if piece.rollout is None]
        if its_spans := [span for span in on_path[key] if span.rollout is not None]:
            ready_s, trace_id = stragglers[key]
            step.straggler = _straggler(its_spans, step.critical_path, trace_id)
            first_s = min(span.start_s for span in its_spans)
            phases = [piece for piece in phases if piece.start_s < first_s or piece.end_s > ready_s]
        # The step's own phases run one after another, so what is not under its rollouts is all exposed.
        costs = time_by_stage(phases) | exposed[key]
        step.exposed = dict(sorted(costs.items(), key=lambda cost: -cost[1]))
    return found


def step_numbers(model: TraceModel) -> list[int]:
    return model.db.column("SELECT DISTINCT train_step FROM selected_events WHERE train_step NOT NULL")


def latest_step(model: TraceModel) -> int | None:
    """The step that began last, of those that have rollouts if any has."""
    step: int | None = model.db.value(
        """SELECT arg_max(train_step, (has_rollouts, began_s, train_step)) FROM (
            SELECT train_step, min(at_s) AS began_s, count(rollout) > 0 AS has_rollouts FROM selected_events
            WHERE train_step IS NOT NULL GROUP BY launch, train_step)"""
    )
    return step


@once
def refit_overlaps(model: TraceModel) -> list[RefitOverlap]:
    """For each refit, what became of the rollouts around it."""
    if "refit" not in subjects(model):
        return []
    return model.db.fetch(
        RefitOverlap,
        f"""WITH windows AS MATERIALIZED (
            SELECT trace AS refit, min(attr(attrs, 'rl.refit.version')) AS version,
                any_value(launch) AS launch, max(train_step) AS train_step,
                min(start_s) AS from_s, max(coalesce(end_s, start_s)) AS to_s
            FROM selected_spans WHERE subject = 'refit' GROUP BY trace
        ), touched AS MATERIALIZED (
            SELECT refit, s.trace, any_value(to_s) AS to_s,
                min(end_s) FILTER (end_s <= to_s AND (status = 'aborted' OR outcome = 'cancelled'))
                    AS aborted_s,
                bool_or(start_s < from_s AND coalesce(end_s, 1e18) > from_s) AS in_flight
            FROM windows w JOIN spans_of_any_step s ON s.start_s < to_s
                AND coalesce(s.end_s, 1e18) > from_s - {_ABORT_LEAD_S}
            WHERE s.rollout IS NOT NULL AND s.launch IS NOT DISTINCT FROM w.launch
            GROUP BY refit, s.trace HAVING in_flight OR aborted_s IS NOT NULL
        ), by_stage AS (
            SELECT refit, trace, name, any_value(aborted_s) IS NOT NULL AS aborted,
                bool_or(start_s > aborted_s AND status IS DISTINCT FROM 'aborted'
                    OR start_s > to_s AND aborted_s IS NOT NULL) AS resumed,
                sum(number(attrs, 'gen_ai.usage.output_tokens'))
                    FILTER (start_s < coalesce(aborted_s, to_s)) AS tokens
            FROM touched JOIN all_spans USING (trace) GROUP BY refit, trace, name
        ), by_rollout AS (
            -- Nested spans may each report the same tokens, so take the stage that has most.
            SELECT refit, bool_or(aborted) AS aborted, bool_or(resumed) AS resumed, max(tokens) AS tokens
            FROM by_stage GROUP BY refit, trace
        )
        SELECT version, train_step AS step, from_s AS start_s, to_s - from_s AS duration_s,
            count(aborted) AS in_flight,
            count(*) FILTER (aborted) AS aborted, count(*) FILTER (resumed) AS resumed,
            sum(tokens)::BIGINT AS in_flight_tokens, sum(tokens) FILTER (aborted)::BIGINT AS aborted_tokens,
            sum(tokens) FILTER (resumed)::BIGINT AS resumed_tokens
        FROM windows LEFT JOIN by_rollout USING (refit) GROUP BY ALL ORDER BY start_s""",
    )


def _straggler(spans: list[PathSpan], path: list[PathPiece], trace_id: str) -> Straggler:
    by_stage = time_by_stage(piece for piece in path if piece.rollout is not None)
    stage, stage_s = max(by_stage.items(), key=lambda pair: pair[1], default=(None, None))
    group = next((span.group for span in spans if span.group is not None), None)
    return Straggler(str(spans[0].rollout), group, stage, stage_s, trace_id)


def _exposed_by_rollouts(db: Queries) -> dict[_StepKey, dict[str, float]]:
    """How much sooner the last rollout would have been done, had each stage taken no time."""
    rows = db.tuples(
        """WITH names AS (SELECT DISTINCT launch, train_step, name FROM unit_stages)
        SELECT a.launch, a.train_step, n.name,
            greatest(max(own_end_s), any_value(exposed_from_s))
                - greatest(max(own_end_s - coalesce(work_s, 0)), any_value(exposed_from_s))
        FROM awaited a JOIN names n ON a.launch IS NOT DISTINCT FROM n.launch AND a.train_step = n.train_step
        LEFT JOIN unit_stages s ON s.trace = a.trace AND s.train_step = a.train_step AND s.name = n.name
        GROUP BY a.launch, a.train_step, n.name ORDER BY n.name"""
    )
    found: dict[_StepKey, dict[str, float]] = defaultdict(dict)
    for launch, step, stage, exposed_s in rows:
        found[launch, step][stage] = exposed_s
    return found


def _path_spans(db: Queries) -> dict[_StepKey, list[PathSpan]]:
    """What a step's path may run through: its straggler, its phases, and the slowest rank of any refit."""
    rows = db.tuples(
        """WITH slowest AS (
            SELECT arg_max(span, coalesce(end_s, 1e18)) AS span FROM spans_of_any_step
            WHERE subject = 'refit' AND name = 'refit.cycle' GROUP BY trace, attr(attrs, 'rl.refit.backend')
        ), on_path AS (
            FROM stage_spans SEMI JOIN stragglers USING (trace, train_step)
            UNION ALL BY NAME FROM stage_spans WHERE subject = 'step'
            UNION ALL BY NAME SELECT s.* REPLACE (w.train_step AS train_step) FROM spans_of_any_step s
            JOIN step_windows w ON s.launch IS NOT DISTINCT FROM w.launch
                AND s.start_s < w.end_s AND coalesce(s.end_s, 1e18) > w.start_s
            WHERE subject = 'refit' AND (attr(attrs, 'rl.refit.phase') IS NOT NULL
                OR s.span IN (FROM slowest) OR coalesce("within", parent) IN (FROM slowest))
        )
        SELECT launch, train_step, span, coalesce("within", parent), name, subject, rollout,
            coalesce(grp, hex_id(call)), start_s, coalesce(end_s, 'infinity')
        FROM on_path"""
    )
    found = defaultdict(list)
    for launch, step, *span in rows:
        found[launch, step].append(PathSpan(*span))
    return found
