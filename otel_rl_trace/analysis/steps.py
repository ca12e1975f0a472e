"""What held up each train step."""

from collections import defaultdict
from typing import Any

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.path import critical_path, totals
from otel_rl_trace.analysis.words import counted, percent, seconds

_ABORT_LEAD_S = 1.0  # requests are aborted just before a refit's first span


def steps(frame: Frame) -> Row:
    found = step_rows(frame)
    notes = []
    if not found:
        notes.append("No span has a train step. Use trace_step(n), or pass train_step=n.")
    elif frame.db.value("SELECT bool_and(trace IS NULL) FROM step_windows"):
        notes.append(
            "There are no trace_step spans, so a step here lasts from its first rollout to its last."
        )
    refits = refit_overlaps(frame)
    return {"findings": step_findings(found, refits), "steps": found, "refits": refits, "notes": notes}


def step_rows(frame: Frame) -> list[Row]:
    db = frame.need("stuck", "children", "units")
    db.execute(
        """CREATE OR REPLACE TABLE stragglers AS
        SELECT launch, train_step, count(*) AS awaited, max(own_end_s) AS ready_s,
            arg_max(trace, (own_end_s, open, generating_s, -start_s, trace)) AS trace,
            greatest(max(own_end_s), any_value(exposed_from_s))
                - greatest(quantile_disc(own_end_s, 0.95), any_value(exposed_from_s)) AS tail_s,
            avg(queued_s) AS queued_s, avg(generating_s) AS generating_s
        FROM awaited GROUP BY launch, train_step"""
    )
    rows = db.rows(
        """SELECT w.launch, w.train_step AS step, w.start_s, w.end_s, w.end_s - w.start_s AS duration_s,
            w.open, exposed_from_s - w.start_s AS overlap_s, coalesce(u.rollouts, 0) AS rollouts,
            coalesce(u.rollouts, 0) - coalesce(awaited, 0) AS outlived,
            tail_s, queued_s, generating_s, ready_s, hex_trace(s.trace) AS straggler_trace_id
        FROM step_windows w
        LEFT JOIN stragglers s ON s.launch IS NOT DISTINCT FROM w.launch AND s.train_step = w.train_step
        LEFT JOIN (SELECT launch, train_step, count(*) AS rollouts FROM units GROUP BY ALL) u
            ON u.launch IS NOT DISTINCT FROM w.launch AND u.train_step = w.train_step
        ORDER BY min(w.start_s) OVER (PARTITION BY w.launch), w.train_step"""
    )
    exposed, on_path = _by_step(_exposure(frame)), _by_step(_path_spans(frame))
    for row in rows:
        key, ready_s = (row["launch"], row["step"]), row.pop("ready_s")
        path = critical_path(on_path[key], row["start_s"] + row["overlap_s"], row["end_s"])
        own = [span for span in on_path[key] if span["rollout"] is not None]
        by_stage = totals(piece for piece in path if piece["rollout"] is not None)
        stage = max(by_stage, key=lambda name: by_stage[name], default=None)
        row["straggler"] = {
            "rollout": own[0]["rollout"],
            "group": next((span["grp"] for span in own if span["grp"] is not None), None),
            "stage": stage,
            "stage_s": by_stage.get(stage or ""),
            "trace_id": row["straggler_trace_id"],
        } if own else None  # fmt: skip
        del row["straggler_trace_id"]
        # The step's own phases run one after another, so what is not under its rollouts is all exposed.
        first_s = min((span["start_s"] for span in own), default=0.0)
        outside = (
            piece
            for piece in path
            if piece["rollout"] is None
            and not (own and first_s <= piece["start_s"] and piece["end_s"] <= ready_s)
        )
        costs = totals(outside) | {found["name"]: found["exposed_s"] for found in exposed[key]}
        row["exposed"] = dict(sorted(costs.items(), key=lambda cost: -cost[1]))
        row["path_totals"], row["critical_path"] = totals(path), path
    return rows


def refit_overlaps(frame: Frame) -> list[Row]:
    """For each refit, the rollouts that were in flight, and those of them that were aborted and resumed."""
    return frame.db.rows(
        f"""WITH windows AS MATERIALIZED (
            SELECT trace AS refit, min(attr(attrs, 'rl.refit.version')) AS version,
                any_value(launch) AS launch, max(train_step) AS train_step,
                min(start_s) AS from_s, max(coalesce(end_s, start_s)) AS to_s
            FROM chosen WHERE subject = 'refit' GROUP BY trace
        ), touched AS MATERIALIZED (
            SELECT refit, s.trace, any_value(to_s) AS to_s,
                min(end_s) FILTER (end_s <= to_s AND (status = 'aborted' OR outcome = 'cancelled'))
                    AS aborted_s,
                bool_or(start_s < from_s AND coalesce(end_s, 1e18) > from_s) AS in_flight
            FROM windows w JOIN all_spans s ON s.start_s < to_s
                AND coalesce(s.end_s, 1e18) > from_s - {_ABORT_LEAD_S}
            WHERE s.rollout IS NOT NULL AND s.launch IS NOT DISTINCT FROM w.launch
                AND {frame.selection.in_task()}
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
        FROM windows LEFT JOIN by_rollout USING (refit) GROUP BY ALL ORDER BY start_s"""
    )


def _exposure(frame: Frame) -> list[Row]:
    """How much sooner the last rollout would have been done, had each stage taken no time."""
    return frame.db.rows(
        """WITH names AS (SELECT DISTINCT launch, train_step, name FROM unit_stages)
        SELECT a.launch, a.train_step, n.name,
            greatest(max(own_end_s), any_value(exposed_from_s))
                - greatest(max(own_end_s - coalesce(work_s, 0)), any_value(exposed_from_s)) AS exposed_s
        FROM awaited a JOIN names n ON a.launch IS NOT DISTINCT FROM n.launch AND a.train_step = n.train_step
        LEFT JOIN unit_stages s ON s.trace = a.trace AND s.train_step = a.train_step AND s.name = n.name
        GROUP BY a.launch, a.train_step, n.name"""
    )


def _path_spans(frame: Frame) -> list[Row]:
    """What a step's path may run through: its straggler, its phases, and its slowest refit rank."""
    return frame.db.rows(
        """WITH slowest AS (
            SELECT arg_max(span, coalesce(end_s, 1e18)) AS span FROM cycles GROUP BY trace, backend
        ), wanted AS NOT MATERIALIZED (
            SELECT launch, train_step, name, start_s, end_s, span, coalesce("within", parent) AS parent,
                rollout, subject, grp, call, trace, attrs
            FROM counted
        )
        SELECT s.* EXCLUDE (attrs, trace, call, grp), coalesce(grp, hex_id(call)) AS grp
        FROM wanted s SEMI JOIN stragglers USING (trace, train_step)
        UNION ALL BY NAME SELECT * EXCLUDE (attrs, trace, call) FROM wanted WHERE subject = 'step'
        UNION ALL BY NAME
        SELECT s.* EXCLUDE (attrs, trace, call) REPLACE (w.train_step AS train_step) FROM wanted s
        JOIN step_windows w ON s.launch IS NOT DISTINCT FROM w.launch
            AND s.start_s < w.end_s AND coalesce(s.end_s, 1e18) > w.start_s
        WHERE subject = 'refit' AND (s.span IN (FROM slowest) OR s.parent IN (FROM slowest)
            OR attr(attrs, 'rl.refit.phase') IS NOT NULL)"""
    )


def _by_step(rows: list[Row]) -> dict[tuple[Any, Any], list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["launch"], row["train_step"]].append(row)
    return found


def step_findings(rows: list[Row], refits: list[Row]) -> list[str]:
    found = []
    ended = [row for row in rows if not row["open"]]
    all_s = sum(row["duration_s"] - row["overlap_s"] for row in ended)
    if all_s > 0:
        costs: dict[str, float] = defaultdict(float)
        for row in ended:
            for stage, cost_s in row["exposed"].items():
                costs[stage] += cost_s
        if costs:
            top = max(costs, key=lambda stage: costs[stage])
            found.append(
                f"{top} held the steps up most: {seconds(costs[top])} exposed, "
                f"{percent(costs[top] / all_s)} of step time."
            )
        if (tail_s := sum(row["tail_s"] or 0 for row in ended)) >= 0.1 * all_s:
            found.append(
                f"Steps spent {percent(tail_s / all_s)} of their time waiting for their slowest 5% of "
                f"rollouts."
            )
        slowest = max(ended, key=lambda row: row["duration_s"] - row["overlap_s"])
        if (straggler := slowest["straggler"]) and straggler["stage"]:
            found.append(
                f"The slowest step, {slowest['step']}, took {seconds(slowest['duration_s'])}. "
                f"Its last rollout was {straggler['rollout']}, "
                f"with {seconds(straggler['stage_s'])} in {straggler['stage']}."
            )
    if aborted := sum(row["aborted"] for row in refits):
        found.append(
            f"Refits aborted {counted(aborted, 'rollout')}, of which "
            f"{sum(row['resumed'] for row in refits):,} resumed."
        )
    return found
