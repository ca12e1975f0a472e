"""Rollouts as bars: all of one step on a shared axis, and the slowest with their spans."""

from itertools import groupby
from typing import NamedTuple

from otel_rl_trace.analysis.graph.critical_path import depths
from otel_rl_trace.analysis.ingest.database import Queries
from otel_rl_trace.analysis.results.steps import Step
from otel_rl_trace.analysis.results.timeline import RefitWindow, RolloutBar, Timeline
from otel_rl_trace.analysis.tables.trace_model import TraceModel

_MOST_BARS = 16384
_MOST_SPANS = 40  # of one rollout
_TICKS = 100_000  # a bar's times are whole parts of the step, which keeps the JSON small
_TICKS_BETWEEN_POINTS = _TICKS // 300  # of the curve of rollouts in flight


class _BarSpan(NamedTuple):
    position: int
    rollout: str
    span: int
    parent: int | None
    name: str
    start_s: float
    end_s: float
    outcome: str


def timeline(model: TraceModel, step: Step) -> Timeline:
    """A bar for each of the step's rollouts, so ordered that the long tail comes last."""
    db = _order_bars(model, step)
    ((start_s, end_s, rollouts),) = db.tuples(
        "SELECT least(min(start_s), $start_s), greatest(max(end_s), $end_s), count(*) FROM bars",
        start_s=step.start_s,
        end_s=step.end_s,
    )
    length_s = max(end_s - start_s, 1e-3)
    tick_s = length_s / _TICKS
    # With too many to draw, take evenly spaced ones, counting back from the last.
    stride = rollouts // _MOST_BARS + 1
    bars = db.tuples(
        f"""SELECT name, [((at_s - $start_s) / $tick_s)::INTEGER
            FOR at_s IN [start_s, end_s, busy_from_s, busy_to_s]], open, ending
        FROM bars WHERE ({rollouts} - 1 - position) % {stride} = 0 ORDER BY position""",
        start_s=start_s,
        tick_s=tick_s,
    )
    stages: dict[str, int] = {}
    packed = []
    endings: dict[str, list[int]] = {}
    for row, (name, (start, end, busy_from, busy_to), is_open, ending) in enumerate(bars):
        if ending is not None and not is_open:
            endings.setdefault(ending, []).append(row)
        number = stages.setdefault(name, len(stages) + 1)
        packed += [-number if is_open else number, start, end - start, busy_from - start, end - busy_to]
    in_flight = db.tuples(
        f"""WITH changes AS (
            SELECT ceil((at_s - $start_s) / $tick_s / {_TICKS_BETWEEN_POINTS})::INTEGER AS point,
                sum(change) AS change
            FROM (
                SELECT start_s AS at_s, 1 AS change FROM bars
                UNION ALL SELECT end_s, -1 FROM bars WHERE NOT open
            ) GROUP BY point
        )
        SELECT point * {_TICKS_BETWEEN_POINTS}, sum(change) OVER (ORDER BY point)
        FROM changes ORDER BY point""",
        start_s=start_s,
        tick_s=tick_s,
    )
    refits = db.fetch(
        RefitWindow,
        """SELECT min(attr(attrs, 'rl.refit.version')) AS version, min(start_s) AS start_s,
            max(coalesce(end_s, $end_s)) AS end_s
        FROM all_spans WHERE subject = 'refit' AND launch IS NOT DISTINCT FROM $launch
        GROUP BY trace HAVING min(start_s) < $end_s AND max(coalesce(end_s, $end_s)) > $start_s
        ORDER BY 2 LIMIT 50""",
        start_s=start_s,
        end_s=start_s + length_s,
        launch=step.launch,
    )
    return Timeline(
        start_s, tick_s, length_s, rollouts, stride, list(stages), packed, in_flight, refits, endings
    )


def bar_details(model: TraceModel, step: Step, first: int, count: int) -> list[RolloutBar]:
    """The spans of the timeline's bars, from the `first` on."""
    wanted = f"SELECT position, trace FROM bars WHERE position BETWEEN {first} AND {first + count - 1}"
    return _with_spans(_order_bars(model, step), wanted, step.end_s)


def slowest_rollouts(model: TraceModel, count: int) -> list[RolloutBar]:
    """By their own work, so that a slow sample's siblings do not fill the list."""
    wanted = f"""SELECT trace,
            row_number() OVER (ORDER BY sum(coalesce(work_s, idle_s)) DESC, trace) AS position
        FROM timed LEFT JOIN (
            SELECT span, least(idle_s, until_s - start_s) AS idle_s FROM stuck WHERE blamed) USING (span)
        WHERE rollout IS NOT NULL GROUP BY trace ORDER BY position LIMIT {count}"""
    return _with_spans(model.need("stuck", "children"), wanted, model.liveness.now_s)


def _order_bars(model: TraceModel, step: Step) -> Queries:
    db = model.need("steps")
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
        ), unfinished AS (
            SELECT trace, any_value(r.state) AS state FROM selected_spans
            JOIN (FROM rollouts WHERE state IN ('failed', 'lost', 'cancelled') AND train_step = $step) r
                USING (rollout_key)
            GROUP BY trace
        ), interrupted AS (
            -- It was resumed if the last try of each stage was let finish.
            SELECT trace, CASE WHEN bool_or(at_last) THEN 'aborted' ELSE 'resumed' END AS ending FROM (
                SELECT trace, arg_max(aborted, (start_s, NOT aborted)) AS at_last FROM rollout_work
                WHERE train_step = $step AND trace IN (
                    SELECT trace FROM finishes WHERE aborted AND train_step = $step)
                GROUP BY trace, name
            ) GROUP BY trace
        )
        SELECT own.*, name, least(from_s, end_s) AS busy_from_s, least(to_s, end_s) AS busy_to_s,
            coalesce(state, interrupted.ending) AS ending,
            row_number() OVER (ORDER BY end_s, start_s, trace) - 1 AS position
        FROM own JOIN busiest USING (trace) LEFT JOIN unfinished USING (trace)
        LEFT JOIN interrupted USING (trace)""",
        step=step.step,
        launch=step.launch,
        end_s=step.end_s,
    )
    return db


def _with_spans(db: Queries, wanted: str, now_s: float) -> list[RolloutBar]:
    """`wanted` is a query that gives each rollout's `trace` and `position`. Open spans run to `now_s`.

    One whose process is dead runs to that death.
    """
    rows = db.fetch(
        _BarSpan,
        f"""SELECT position, rollout, span, coalesce("within", parent) AS parent, name, start_s,
            coalesce(end_s, greatest(least($now_s, until_s), start_s)) AS end_s,
            coalesce(ending_of(outcome, status), CASE WHEN lost THEN 'lost' ELSE 'open' END) AS outcome
        FROM selected_spans JOIN ({wanted}) USING (trace)
        LEFT JOIN (SELECT span, lost, until_s FROM open_spans) USING (span) WHERE rollout IS NOT NULL
        QUALIFY row_number() OVER (PARTITION BY position ORDER BY duration_s DESC NULLS FIRST)
            <= {_MOST_SPANS}
        ORDER BY position, start_s""",
        now_s=now_s,
    )
    return [_bar(list(spans)) for _, spans in groupby(rows, key=lambda span: span.position)]


def _bar(spans: list[_BarSpan]) -> RolloutBar:
    first = spans[0]
    depth = depths({span.span: span.parent for span in spans})
    drawn = []
    for span in sorted(spans, key=lambda span: depth[span.span]):
        at_s = round(span.start_s - first.start_s, 5)
        drawn.append((span.name, depth[span.span], at_s, round(span.end_s - span.start_s, 5), span.outcome))
    length_s = max(span.end_s for span in spans) - first.start_s
    return RolloutBar(first.position, first.rollout, first.start_s, length_s, drawn)
