"""The time budget: each moment of the run, booked once."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import asdict

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.graph.activity import Activity, activity
from otel_rl_trace.analysis.graph.bookings import Booking, Window, booked_windows
from otel_rl_trace.analysis.results.budget import PARTS, Budget, Concurrency, RunBudget
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.pauses import paused_s
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

_SLICES = 60  # of the run, for its concurrency over time


class Stretch(NamedTuple):
    """One step, or a time outside all steps."""

    launch: str | None
    step: int | None
    after_step: int | None
    open: bool
    budget: Budget
    late: dict[tuple[int, str], float]  # the time that ranks waited, by the late one's span and its name
    saves: int  # checkpoints that began in it


class _Workforce(NamedTuple):
    """What the trace shows at all, since only that can be called idle."""

    generates: bool
    engines: int  # 0 if its spans name none
    trains: bool


@dataclass
class _Ledger:
    """Sums the bookings of a stretch or of the run."""

    wall_s: float = 0
    parts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    stages: dict[str, dict[str, float]] = field(default_factory=dict)
    late: dict[tuple[int, str], float] = field(default_factory=lambda: defaultdict(float))
    rollout_s: float = 0
    request_s: float = 0
    engine_s: float = 0
    generating_s: float = 0
    training_s: float = 0
    training_alone_s: float = 0
    peak: int = 0

    def book(self, window: Window, booking: Booking, rollouts: Activity) -> None:
        length_s = booking.end_s - booking.start_s
        self.wall_s += length_s
        left_s = length_s
        if booking.yields:
            in_tail = _is_tail(window, booking, rollouts)
            for part, part_s in rollouts.parts.items():
                self.parts["tail" if in_tail else part] += part_s
                left_s -= part_s
        if left_s > 1e-9:
            self._book_phase(booking, left_s)
        self.rollout_s += rollouts.rollout_s
        self.request_s += rollouts.request_s
        self.engine_s += rollouts.engine_s
        self.generating_s += rollouts.generating_s + (left_s if booking.part == "generating" else 0)
        training_s = length_s if booking.part == "training" else rollouts.training_s
        self.training_s += training_s
        self.training_alone_s += max(training_s - rollouts.generating_s, 0)
        self.peak = max(self.peak, rollouts.peak)

    def _book_phase(self, booking: Booking, length_s: float) -> None:
        span = booking.lineage[0]
        self.parts[booking.part] += length_s
        stages = self.stages.setdefault(booking.part, {})
        stages[span.name] = stages.get(span.name, 0) + length_s
        if booking.part == "other_ranks":
            self.late[span.span, span.name] += length_s

    def budget(self, tokens: int | None, workforce: _Workforce) -> Budget:
        found = Budget(
            wall_s=self.wall_s,
            parts=self.parts,
            stages=self.stages,
            output_tokens=tokens,
            tokens_per_s=None,
            mean_concurrency=None,
            peak_concurrency=self.peak,
            generator_idle_share=None,
            trainer_idle_share=None,
            training_alone_s=self.training_alone_s,
            pauses={},
        )
        if not self.wall_s:
            return found
        found.mean_concurrency = self.rollout_s / self.wall_s
        if tokens is not None:
            found.tokens_per_s = tokens / self.wall_s
        if workforce.engines:
            found.generator_idle_share = self._idle(self.engine_s / workforce.engines)
        elif workforce.generates:
            found.generator_idle_share = self._idle(self.generating_s)
        if workforce.trains:
            found.trainer_idle_share = self._idle(self.training_s)
        return found

    def _idle(self, busy_s: float) -> float:
        return max(1 - busy_s / self.wall_s, 0)


def _is_tail(window: Window, booking: Booking, rollouts: Activity) -> bool:
    """The wait for the last rollouts is a tail only if it leaves the generators with little to do."""
    if window.tail_from_s is None or window.ready_s is None or window.most_in_tail is None:
        return False
    if not window.tail_from_s <= booking.start_s < window.ready_s:
        return False
    return rollouts.rollout_s <= window.most_in_tail * (booking.end_s - booking.start_s)


@once
def stretches(model: TraceModel) -> list[Stretch]:
    """Each step and each time outside the steps, launch by launch and in order."""
    return _budgets(model)[0]


def step_budgets(model: TraceModel) -> dict[tuple[str | None, int | None], Budget]:
    """By launch and step. A step's is the same whichever steps are selected."""
    if model.selection.steps is not None and _has_rollouts_of_other_steps(model):
        model = model.of_any_step()
    return {(each.launch, each.step): each.budget for each in stretches(model) if each.step is not None}


def _has_rollouts_of_other_steps(model: TraceModel) -> bool:
    """Whether any were in flight during the selected steps."""
    found = model.need("step_windows").value(
        """SELECT 1 FROM spans_of_any_step,
            (SELECT min(start_s) AS from_s, max(end_s) AS to_s FROM step_windows)
        WHERE rollout IS NOT NULL AND NOT is_selected_step(train_step)
            AND start_s < to_s AND coalesce(end_s, to_s) > from_s LIMIT 1"""
    )
    return found is not None


def finished_steps(model: TraceModel) -> list[Stretch]:
    """Those that will get no more."""
    query = "SELECT launch, train_step FROM finished_steps($over)"
    keys = set(model.need("step_windows").tuples(query, over=model.liveness.over))
    return [each for each in stretches(model) if (each.launch, each.step) in keys]


def ended_stretches(model: TraceModel) -> tuple[list[Stretch], float]:
    """Those that have ended, and their wall time. An open one may have hung."""
    ended = [stretch for stretch in stretches(model) if not stretch.open]
    return ended, sum(stretch.budget.wall_s for stretch in ended)


def run_budget(model: TraceModel, gpus: float | None = None) -> RunBudget:
    """The whole selection's. `gpus` overrules the count that the trace has from Ray."""
    _, whole, elapsed_s = _budgets(model)
    found = RunBudget(**asdict(whole))
    found.gpus = gpu_count(model, gpus)
    if found.gpus is not None:
        # Launches that ran side by side shared the GPUs.
        found.gpu_hours = found.gpus * elapsed_s / 3600
        found.gpu_hours_by_part = {part: found.gpu_hours_of(found.parts[part]) or 0 for part in PARTS}
    return found


def gpu_count(model: TraceModel, given: float | None = None) -> float | None:
    """The number that was given, or else the most that a driver saw in its Ray cluster."""
    if given is None:
        seen: float | None = model.db.value(
            "SELECT max(gpus) FROM (SELECT number(attrs, 'rl.cluster.gpus') AS gpus FROM selected_writers)"
            " WHERE gpus > 0"
        )
        return seen
    if not 0 < given < math.inf:
        raise InputError(f"the number of GPUs must be above 0, not {given:g}")
    return given


@once
def _budgets(model: TraceModel) -> tuple[list[Stretch], RunBudget, float]:
    tiles = [tile for tile, _ in booked_windows(model)]
    edges = _slice_edges(tiles)
    booked = [[part for whole in its for part in _cut(whole, edges)] for _, its in booked_windows(model)]
    cuts = []
    for tile, its_bookings in zip(tiles, booked, strict=True):
        cuts += [(tile.job, booking.start_s) for booking in its_bookings]
        cuts.append((tile.job, tile.to_s))
    activities = iter(activity(model, cuts))
    run = _Ledger()
    slices = [_Ledger() for _ in edges[1:]]
    ledgers = [_Ledger() for _ in tiles]
    for tile, its_bookings, ledger in zip(tiles, booked, ledgers, strict=True):
        for booking in its_bookings:
            rollouts = next(activities)
            for each in (run, ledger, slices[bisect_right(edges, booking.start_s) - 1]):
                each.book(tile, booking, rollouts)
        next(activities)  # what follows the window's end

    engines = model.db.value(
        """SELECT count(DISTINCT worker_rank) FROM doing WHERE role = 'generation'
        HAVING count(worker_rank) >= 0.5 * count(*)"""
    )
    workforce = _Workforce(run.generating_s > 0, engines or 0, run.training_s > 0)
    tokens = _tokens(model)
    found = []
    for tile, ledger, saves in zip(tiles, ledgers, _saves(model), strict=True):
        its_tokens = None if tile.step is None else tokens.get((tile.job, tile.step))
        budget = ledger.budget(its_tokens, workforce)
        budget.pauses = paused_s(model, tile.from_s, tile.to_s)
        found.append(Stretch(tile.launch, tile.step, tile.after_step, tile.open, budget, ledger.late, saves))
    concurrency = [
        Concurrency(start_s, end_s, each.rollout_s / (end_s - start_s), each.request_s / (end_s - start_s))
        for each, (start_s, end_s) in zip(slices, pairwise(edges), strict=True)
    ]
    whole = run.budget(sum(tokens.values()) if tokens else None, workforce)
    if tiles:
        whole.pauses = paused_s(model, edges[0], edges[-1])
    launches = len({tile.job for tile in tiles})
    return found, RunBudget(**asdict(whole), concurrency=concurrency, launches=launches), _elapsed_s(tiles)


def _saves(model: TraceModel) -> Iterator[int]:
    """How many checkpoints began in each window. Spans with no other work between them are one save."""
    is_saving = False
    for _, bookings in booked_windows(model):
        saves = 0
        for booking in bookings:
            is_save = booking.part == "checkpoint"
            saves += is_save and not is_saving
            is_pause = (
                booking.part == "untraced" and booking.end_s - booking.start_s < thresholds.CLOCK_SKEW_S
            )
            is_saving = is_save or (is_saving and is_pause)
        yield saves


def _slice_edges(tiles: list[Window]) -> list[float]:
    if not tiles:
        return []
    start_s = min(tile.from_s for tile in tiles)
    end_s = max(tile.to_s for tile in tiles)
    return sorted({start_s + (end_s - start_s) * number / _SLICES for number in range(_SLICES)} | {end_s})


def _cut(booking: Booking, edges: list[float]) -> Iterator[Booking]:
    inside = edges[bisect_right(edges, booking.start_s) : bisect_left(edges, booking.end_s)]
    if not inside:
        yield booking
        return
    for start_s, end_s in pairwise([booking.start_s, *inside, booking.end_s]):
        yield booking._replace(start_s=start_s, end_s=end_s)


def _elapsed_s(tiles: Iterable[Window]) -> float:
    """The time during which any launch ran."""
    elapsed_s = 0.0
    reached_s = -math.inf
    for tile in sorted(tiles, key=lambda tile: tile.from_s):
        elapsed_s += max(tile.to_s - max(tile.from_s, reached_s), 0)
        reached_s = max(reached_s, tile.to_s)
    return elapsed_s


def _tokens(model: TraceModel) -> dict[tuple[int, int | None], int]:
    """By job and step. Each span of a call over a list repeats the call's, which count if none else do."""
    rows = model.db.tuples(
        """WITH of_calls AS (
            SELECT job, train_step, CASE WHEN min(tokens) = max(tokens) THEN max(tokens) ELSE sum(tokens) END
                AS tokens
            FROM rollout_work WHERE call NOT NULL AND tokens NOT NULL GROUP BY job, train_step, call
        )
        SELECT job, train_step, coalesce(sum(tokens) FILTER (is_own), sum(tokens))
        FROM (
            SELECT job, train_step, tokens, true AS is_own FROM finishes
            UNION ALL SELECT *, false FROM of_calls
        ) WHERE tokens BETWEEN 0 AND 1e15 GROUP BY ALL"""
    )
    return {(job, step): round(tokens) for job, step, tokens in rows}
