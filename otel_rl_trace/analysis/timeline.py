"""Rollouts as bars: all of one step on a shared axis, and the slowest with their spans."""

from itertools import groupby

from otel_rl_trace.analysis.database import Database, Row
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.path import depths

_MOST_BARS = 16384
_MOST_SPANS = 40  # of one rollout
_CURVE_POINTS = 300
_TICKS = 100_000  # a bar's times are whole parts of the step, which keeps the JSON small


def latest_step(frame: Frame) -> int | None:
    """The step that began last, of those that have rollouts if any has."""
    step: int | None = frame.db.value(
        """SELECT arg_max(train_step, (has_rollouts, began_s, train_step)) FROM (
            SELECT train_step, min(at_s) AS began_s, count(rollout) > 0 AS has_rollouts FROM chosen_events
            WHERE train_step IS NOT NULL GROUP BY launch, train_step)"""
    )
    return step


def timeline(frame: Frame, step: Row) -> Row:
    """`step` is a row of `step_rows`. Bars are in the order of their ends, so the long tail comes last."""
    db = _order_bars(frame, step)
    extent = db.row("SELECT min(start_s) AS start_s, max(end_s) AS end_s, count(*) AS rollouts FROM bars")
    start_s = min(step["start_s"], extent["start_s"] or step["start_s"])
    length_s = max(max(step["end_s"], extent["end_s"] or 0) - start_s, 1e-3)
    scale = {"start_s": start_s, "tick_s": length_s / _TICKS}
    # With too many to draw, take evenly spaced ones, counting back from the last.
    stride = extent["rollouts"] // _MOST_BARS + 1
    bars = db.execute(
        f"""SELECT name, [((at_s - $start_s) / $tick_s)::INTEGER
            FOR at_s IN [start_s, end_s, busy_from_s, busy_to_s]], open
        FROM bars WHERE ({extent["rollouts"]} - 1 - place) % {stride} = 0 ORDER BY place""",
        **scale,
    ).fetchall()
    stages = {name: number for number, name in enumerate(dict.fromkeys(bar[0] for bar in bars))}
    in_flight = db.execute(
        f"""WITH changes AS (
            SELECT ceil((at_s - $start_s) / $tick_s / {_TICKS // _CURVE_POINTS})::INTEGER AS point,
                sum(change) AS change
            FROM (
                SELECT start_s AS at_s, 1 AS change FROM bars
                UNION ALL SELECT end_s, -1 FROM bars WHERE NOT open
            ) GROUP BY point
        )
        SELECT point * {_TICKS // _CURVE_POINTS}, sum(change) OVER (ORDER BY point)
        FROM changes ORDER BY point""",
        **scale,
    ).fetchall()
    refits = db.rows(
        """SELECT min(attr(attrs, 'rl.refit.version')) AS version, min(start_s) AS start_s,
            max(coalesce(end_s, $end_s)) AS end_s
        FROM all_spans WHERE subject = 'refit' AND launch IS NOT DISTINCT FROM $launch
        GROUP BY trace HAVING min(start_s) < $end_s AND max(coalesce(end_s, $end_s)) > $start_s
        ORDER BY 2 LIMIT 50""",
        start_s=start_s,
        end_s=start_s + length_s,
        launch=step["launch"],
    )
    # Five numbers a bar: its stage (negative if it is open), start, length, and where it was busiest.
    packed = [
        number
        for name, (start, end, busy_from, busy_to), is_open in bars
        for number in (
            (stages[name] + 1) * (-1 if is_open else 1),
            start,
            end - start,
            busy_from - start,
            end - busy_to,
        )
    ]
    shape = {"length_s": length_s, "rollouts": extent["rollouts"], "stride": stride}
    return scale | shape | {"stages": list(stages), "bars": packed, "in_flight": in_flight, "refits": refits}


def bar_details(frame: Frame, step: Row, first: int, count: int) -> list[Row]:
    """The spans of the bars from place `first` on."""
    _order_bars(frame, step)
    chosen = f"SELECT place, trace FROM bars WHERE place BETWEEN {int(first)} AND {int(first + count - 1)}"
    return _with_spans(frame, chosen, step["end_s"])


def slowest_rollouts(frame: Frame, count: int) -> list[Row]:
    """By their own work, so that a slow sample's siblings do not fill the list."""
    frame.need("stuck", "children")
    chosen = f"""SELECT row_number() OVER (ORDER BY sum(coalesce(work_s, idle_s)) DESC, trace) AS place, trace
        FROM timed LEFT JOIN (SELECT span, idle_s FROM stuck WHERE blamed) USING (span)
        WHERE rollout IS NOT NULL GROUP BY trace ORDER BY place LIMIT {int(count)}"""
    return _with_spans(frame, chosen, frame.liveness.now_s)


def _order_bars(frame: Frame, step: Row) -> Database:
    db = frame.need("stuck", "children", "units")
    db.execute(
        """CREATE OR REPLACE TABLE bars AS
        WITH own AS (
            SELECT trace, start_s, open AND holds_up AS open,
                greatest(CASE WHEN open AND holds_up THEN $end_s ELSE own_end_s END, start_s) AS end_s
            FROM units WHERE train_step = $step AND launch IS NOT DISTINCT FROM $launch
        ), busiest AS (
            SELECT trace, unnest(arg_max(
                {name: name, from_s: start_s, to_s: CASE WHEN NOT open THEN end_s END}, coalesce(work_s, 0)))
            FROM unit_stages WHERE train_step = $step GROUP BY trace
        )
        SELECT own.*, name, least(from_s, end_s) AS busy_from_s, least(to_s, end_s) AS busy_to_s,
            row_number() OVER (ORDER BY end_s, start_s, trace) - 1 AS place
        FROM own JOIN busiest USING (trace)""",
        step=step["step"],
        launch=step["launch"],
        end_s=step["end_s"],
    )
    return db


def _with_spans(frame: Frame, chosen: str, now_s: float) -> list[Row]:
    rows = frame.db.rows(
        f"""SELECT place, rollout, span, coalesce("within", parent) AS parent, name, start_s,
            coalesce(end_s, greatest($now_s, start_s)) AS end_s, coalesce(outcome, 'open') AS outcome
        FROM chosen JOIN ({chosen}) USING (trace) WHERE rollout IS NOT NULL
        QUALIFY row_number() OVER (PARTITION BY place ORDER BY duration_s DESC NULLS FIRST) <= {_MOST_SPANS}
        ORDER BY place, start_s""",
        now_s=now_s,
    )
    found = []
    for place, group in groupby(rows, key=lambda row: row["place"]):
        spans = list(group)
        depth, start_s = depths(spans), spans[0]["start_s"]
        brief = [
            (
                s["name"],
                depth[s["span"]],
                round(s["start_s"] - start_s, 5),
                round(s["end_s"] - s["start_s"], 5),
                s["outcome"],
            )
            for s in spans
        ]
        length_s = max(span["end_s"] for span in spans) - start_s
        head = {"place": place, "rollout": spans[0]["rollout"], "start_s": start_s, "duration_s": length_s}
        found.append(head | {"spans": sorted(brief, key=lambda span: span[1])})
    return found
