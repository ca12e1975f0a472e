"""A run over time: its steps, its engines, its GPUs and what it learns, on one axis."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.hangs.crashes import headline
from otel_rl_trace.analysis.ingest.database import script
from otel_rl_trace.analysis.results.timeline import Chart, History, Mark, Series, StepWindow, Unit
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.cascades import cascades
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.trace_model import TraceModel

_MAX_SERIES = 6  # in a chart
_SLICES = 400
_MAX_MARKS = 2000  # of a kind


class _Kind(NamedTuple):
    group: str
    title: str
    unit: Unit = "number"


_STEP_FIGURES = {
    "loss": _Kind("Learning", "loss"),
    "grad_norm": _Kind("Learning", "gradient norm"),
    "entropy": _Kind("Learning", "entropy"),
    "kl": _Kind("Learning", "KL"),
    "clip_share": _Kind("Learning", "clipped tokens", "share"),
    "logprob_gap": _Kind("Learning", "log-probability gap"),
}
_CHARTS = {
    "in_flight": _Kind("Rollouts", "rollouts in flight"),
    "waiting": _Kind("Engines", "requests in the queue"),
    "running": _Kind("Engines", "requests running"),
    "kv_usage": _Kind("Engines", "KV cache in use", "share"),
    "gpu_busy": _Kind("GPUs", "GPU use", "share"),
    "gpu_memory": _Kind("GPUs", "GPU memory in use", "bytes"),
    "memory": _Kind("Processes", "host memory", "bytes"),
    "reward": _Kind("Learning", "mean reward"),
    "tokens": _Kind("Learning", "tokens per response"),
    "truncated": _Kind("Learning", "truncated responses", "share"),
    **_STEP_FIGURES,
}


class _Point(NamedTuple):
    figure: str
    member: str
    slice: int
    at_s: float
    value: float | None  # None where an engine gave no answer


def history(model: TraceModel) -> History:
    """Of the selected steps; with none selected, up to the present."""
    steps = model.need("step_windows").fetch(
        StepWindow,
        "SELECT train_step AS step, launch, start_s, end_s, open FROM step_windows ORDER BY start_s",
    )
    ((start_s, end_s),) = model.db.tuples(
        "SELECT coalesce(min(at_s), 0), coalesce(max(at_s), 0) FROM selected_events"
    )
    start_s = min([start_s, *(step.start_s for step in steps)])
    end_s = max([end_s, start_s + 1e-3, *(step.end_s for step in steps)])
    if (model.selection.steps or (None, None))[1] is None:
        end_s = max(end_s, model.liveness.now_s)
    points = model.need("gpu_samples", "learning", "waits").tuples(
        script(__package__, "signals"),
        start_s=start_s,
        end_s=end_s,
        slice_s=(end_s - start_s) / _SLICES,
        figures=list(_STEP_FIGURES),
    )
    by_figure = grouped(map(_Point._make, points), lambda point: point.figure)
    charts = [_chart(kind, by_figure.get(figure, [])) for figure, kind in _CHARTS.items()]
    charts = [chart for chart in charts if chart.series or chart.not_finite_s]
    marks = [mark for mark in _marks(model) if start_s <= mark.at_s <= end_s]
    return History(start_s, end_s, steps, charts, marks)


def _chart(kind: _Kind, points: list[_Point]) -> Chart:
    chart = Chart(*kind, [])
    bad = [point for point in points if point.value is not None and not math.isfinite(point.value)]
    chart.not_finite_s = sorted({point.slice: point.at_s for point in bad}.values())
    points = [
        point._replace(value=None) if not math.isfinite(point.value or 0) else point for point in points
    ]
    members = grouped(points, lambda point: point.member)
    members = {name: its for name, its in members.items() if any(each.value is not None for each in its)}
    if len(members) <= _MAX_SERIES:
        chart.series = [Series(name, [(p.at_s, p.value) for p in its]) for name, its in members.items()]
        return chart
    known = sorted((point for point in points if point.value is not None), key=lambda point: point.slice)
    slices = list(grouped(known, lambda point: point.slice).values())
    for name, of in (("highest", max), ("mean", fmean), ("lowest", min)):
        line = [(its[0].at_s, of([each.value or 0 for each in its])) for its in slices]
        chart.series.append(Series(f"{name} of {len(members):,}", list(line)))
    return chart


def _marks(model: TraceModel) -> Iterator[Mark]:
    crashes = cascades(model)
    for cascade in crashes[-_MAX_MARKS:]:
        yield Mark("death", cascade.first.at_s, cascade.first.at_s, headline(model, cascade))
    told = {writer for cascade in crashes for writer in cascade.writers}
    silent = model.need("open_spans").tuples(
        f"""SELECT DISTINCT writer, heard_s FROM open_spans WHERE lost AND life <> 'closed' AND NOT abandoned
            AND (life = 'earlier launch' OR NOT dismissed) ORDER BY heard_s LIMIT {_MAX_MARKS}"""
    )
    for writer, at_s in silent:
        if writer not in told and (process := processes(model).get(writer)):
            yield Mark("death", at_s, at_s, f"Last heard from, with spans open: {process.name}")
    restarts = model.db.column(
        """SELECT min(first_s) AS began_s FROM processes WHERE launch <> 'imported' GROUP BY run, launch
        QUALIFY began_s > max(max(last_s) FILTER (life = 'earlier launch')) OVER (
            PARTITION BY run ORDER BY began_s ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
        ORDER BY began_s"""
    )
    for at_s in restarts[-_MAX_MARKS:]:
        yield Mark("restart", at_s, at_s, "The job was launched again")
    refits = model.need("open_spans").tuples(
        f"""SELECT min(s.start_s) AS began_s, max(coalesce(end_s, until_s)),
            min(attr(attrs, 'rl.refit.version'))
        FROM selected_spans s LEFT JOIN (SELECT span, until_s FROM open_spans) USING (span)
        WHERE subject = 'refit' GROUP BY trace ORDER BY began_s DESC LIMIT {_MAX_MARKS}"""
    )
    for start_s, end_s, version in refits:
        yield Mark("refit", start_s, end_s, f"Refit {version}")
