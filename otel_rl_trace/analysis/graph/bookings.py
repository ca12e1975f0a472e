"""Cuts a run's wall time into stretches, and those into times that each have one owner."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from otel_rl_trace.analysis.graph.critical_path import UNTRACED, PathSpan, lineage, waits
from otel_rl_trace.analysis.graph.phases import phases
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

# The part of the budget for each role, and for a span that has none.
PART_OF = {
    "queue": "queued",
    "generation": "generating",
    "tool": "tools",
    "reward": "reward",
    "training": "training",
    "weight_sync": "weight_sync",
    "validation": "validation",
    "checkpoint": "checkpoint",
    "other": "other",
}
# Whatever happens inside a phase with one of these roles is a part of it.
_ENCLOSING = ("validation", "checkpoint", "weight_sync")
_WAIT_FOR_RANKS = "train.wait_for_ranks"
# A phase that is booked to one of these may be no more than a wait for rollouts.
_OF_ROLLOUTS = ("generating", "queued", "tools", "reward", "untraced")


@dataclass
class Window:
    """The time that one step added to the run, or with no `step` a time outside all steps."""

    launch: str | None
    job: int
    from_s: float
    to_s: float
    step: int | None = None
    after_step: int | None = None
    start_s: float = 0  # the step's, with the part under the step before
    end_s: float = 0
    open: bool = False
    ready_s: float | None = None  # when it had its rollouts
    runs_on: bool | None = None  # whether rollouts go on whatever the step does
    tail_from_s: float | None = None
    most_in_tail: float | None = None  # with more rollouts than this in flight, it is no tail


class Booking(NamedTuple):
    start_s: float
    end_s: float
    part: str
    lineage: list[PathSpan]  # the span, and those round it
    yields: bool  # what rollouts were doing meanwhile comes first

    @property
    def is_hidden(self) -> bool:
        """Whether it ran beside the rollouts, rather than waited for them."""
        return self.yields and self.part not in (*_OF_ROLLOUTS, "other", "other_ranks")


@once
def booked_windows(model: TraceModel) -> list[tuple[Window, list[Booking]]]:
    """Launch by launch, from its first span to its last, with no gap and no overlap."""
    return [(window, list(_bookings(model, window))) for window in _windows(model)]


def _windows(model: TraceModel) -> list[Window]:
    db = model.need("waits")
    of_job = defaultdict(list)
    for window in db.fetch(
        Window,
        f"""SELECT launch, job, exposed_from_s AS from_s, end_s AS to_s, train_step AS step, start_s, end_s,
            open, ready_s, runs_on, tail_from_s,
            -- It must be well below how many were in flight before.
            least(2 * slowest,
                {thresholds.MOSTLY} * (rollout_s - ready_s + tail_from_s)
                    / (tail_from_s - waits.from_s + 1e-9)) AS most_in_tail
        FROM step_windows LEFT JOIN waits USING (job, train_step)
        ORDER BY exposed_from_s, end_s, train_step""",
    ):
        of_job[window.job].append(window)
    spans = "SELECT job, exposed_from_s AS start_s, greatest(end_s, next_start_s) AS end_s FROM step_windows"
    if model.selection.steps is None:
        spans += """ UNION ALL SELECT job, start_s, end_s FROM finishes WHERE train_step IS NULL
            UNION ALL SELECT job, start_s, end_s FROM phases
            WHERE subject <> 'step' AND (subject <> 'other' OR role IN ('validation', 'checkpoint')
                OR job NOT IN (SELECT job FROM step_windows))"""
    extents = db.tuples(
        f"""SELECT launch, job, first_s, last_s
        FROM (SELECT job, min(start_s) AS first_s, max(end_s) AS last_s FROM ({spans}) GROUP BY job)
        LEFT JOIN job_names USING (job)
        ORDER BY first_s, job"""
    )
    return [window for launch, job, *extent in extents for window in _tile(launch, job, of_job[job], *extent)]


def _tile(launch: str | None, job: int, steps: list[Window], from_s: float, to_s: float) -> Iterator[Window]:
    for window, following in pairwise(steps):
        if window.open:  # the run went on without it
            window.to_s = min(window.to_s, following.from_s)
    last_step = None
    for window in steps:
        if window.from_s > from_s:
            yield Window(launch, job, from_s, window.from_s, after_step=last_step)
        window.from_s = max(window.from_s, from_s)
        window.to_s = max(window.to_s, window.from_s)
        yield window
        from_s = window.to_s
        last_step = window.step
    if to_s > from_s:
        yield Window(launch, job, from_s, to_s, after_step=last_step)


def _bookings(model: TraceModel, window: Window) -> Iterator[Booking]:
    """Fills a window by the phase or refit that was being waited for."""
    if window.step is None:
        spans = phases(model).during(window.launch, None, window.from_s, window.to_s)
    else:
        spans = phases(model).during(window.launch, window.step, window.start_s, window.end_s)
    by_id = {span.span: span for span in spans}
    parents = {span.parent for span in spans}
    for span, start_s, end_s in waits(spans, window.from_s, window.to_s):
        its_lineage = lineage(span, by_id)
        part = _part(its_lineage, span.span in parents)
        late_from_s = math.inf if span.late_from_s is None or part in _ENCLOSING else span.late_from_s
        cuts = [at for at in (late_from_s, window.tail_from_s, window.ready_s) if at and start_s < at < end_s]
        for from_s, to_s in pairwise(sorted({start_s, *cuts, end_s})):
            booked = "other_ranks" if from_s >= late_from_s else part
            yield Booking(from_s, to_s, booked, its_lineage, _yields(window, part, span, from_s))


def _part(its_lineage: list[PathSpan], has_children: bool) -> str:
    span = its_lineage[0]
    roles = [each.role for each in its_lineage if each.role is not None]
    for role in reversed(roles):
        if role in _ENCLOSING:
            return PART_OF[role]
    if span.name == _WAIT_FOR_RANKS:
        return "other_ranks"
    if "training" in roles and roles[0] == "queue":
        return "training"
    if roles:
        return PART_OF[roles[0]]
    is_step = span.subject == "step" and (span.parent is None or span.name == "train.step")
    if span.name is UNTRACED or is_step or has_children:
        return "untraced"
    return "other"


def _yields(window: Window, part: str, span: PathSpan, at_s: float) -> bool:
    """Whether the rollouts, and not this phase, are what the run was waiting for."""
    if part in ("weight_sync", "validation"):
        return False
    if part in (*_OF_ROLLOUTS, "other_ranks"):
        return True
    if part == "other":
        return window.ready_s is None or at_s < window.ready_s
    # The step went on to wait for its rollouts, so this was hidden under them.
    return window.ready_s is not None and not window.runs_on and span.end_s < window.ready_s
