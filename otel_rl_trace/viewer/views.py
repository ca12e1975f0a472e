"""What each view of the page shows. The figures and the findings come from the analysis package."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from otel_rl_trace.analysis.diagnoses import diagnose
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.ingest.storage import storage_at
from otel_rl_trace.analysis.model import budget, jobs, refits, rollouts, stages, steps
from otel_rl_trace.analysis.model.health import health
from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.analysis.questions import rollout, timeline
from otel_rl_trace.analysis.questions.refits import refit_report
from otel_rl_trace.analysis.questions.stuck import stuck
from otel_rl_trace.analysis.results import Data, as_data
from otel_rl_trace.analysis.results.finding import MOST_SHOWN, by_importance
from otel_rl_trace.analysis.results.steps import Step
from otel_rl_trace.analysis.xtuner import viewer_payload
from otel_rl_trace.viewer import results
from otel_rl_trace.viewer.cache import Cache
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.sources import Sources

BAR_ROWS = 120
_MOST_LISTED = 40
_MOST_SLOWEST = 10
_MOST_STEPS = 400
_MOST_PIECES = 500
_MOST_SPANS = 300
_MOST_VERSIONS = 100
_MOST_RANKS = 128
_MOST_STAGES = 100


class _Request(NamedTuple):
    sources: Sources
    settings: Settings
    scope: str  # "latest", "all" or a step's number
    argument: str

    def step(self) -> int | None:
        """The step in scope, or None for all."""
        return None if self.scope == "all" else self.one_step()

    def one_step(self) -> int | None:
        """The step in scope, or else the latest."""
        if self.scope in ("latest", "all"):
            return self.sources.heading().latest_step
        return int(self.scope)

    def model(self) -> TraceModel:
        if self.scope == "latest" and self.step() is None:
            return self.sources.recent()
        return self.sources.of_step(self.step())

    def wide_model(self) -> TraceModel:
        """As `model`, but for the latest step all that is at hand."""
        return self.sources.recent() if self.scope == "latest" else self.model()

    def link(self, trace_id: str | None) -> str | None:
        """Where the user's backend shows a trace."""
        url = self.settings.trace_url
        if url is None or trace_id is None:
            return None
        if "{trace_id}" in url:
            return url.replace("{trace_id}", trace_id)
        return f"{url.rstrip('/')}/trace/{trace_id}"


def _now(request: _Request) -> results.Now:
    # What is open is shown whatever the scope: the culprit may be an old step's.
    model = request.sources.recent()
    open_now = stuck(model, limit=_MOST_LISTED)
    of_refits = diagnose(model, "refit")
    diagnoses = open_now.diagnoses + diagnose(model, "failures").diagnoses + of_refits.diagnoses
    notes = health(model, clocks=False).notes
    return results.Now(
        findings=open_now.findings,
        diagnoses=by_importance(diagnoses)[:MOST_SHOWN],
        notes=notes,
        remarks=of_refits.findings + notes,
        totals=rollouts.totals(request.wide_model(), request.step()),
        step=request.step(),
        counts=open_now.counts,
        trials=jobs.trials(model)[:_MOST_LISTED],
        train_attempts=jobs.train_attempts(model)[:_MOST_LISTED],
        stages=rollouts.open_by_stage(model),
        open=open_now.stuck,
    )


def _steps(request: _Request) -> results.Steps:
    sources = request.sources
    source = sources.holding(None) if request.scope == "all" else sources.live
    known, booked = _steps_so_far(sources, source)
    across = TraceModel(source, sources.recent().selection)
    # So that the diagnoses do not work every step out again.
    across.answers[steps.steps] = known
    across.answers[budget.stretches] = booked
    found = diagnose(across, "steps", "budget")
    view = results.Steps(found.findings, found.diagnoses, _columns(known, source.summary.skipped_steps))
    if chosen := _one_step(sources, request.one_step()):
        view.step = replace(chosen, critical_path=chosen.critical_path[:_MOST_PIECES])
        view.step.budget = budget.step_budgets(across).get((chosen.launch, chosen.step))
        view.timeline = timeline.timeline(sources.of_step(chosen.step), chosen)
    return view


def _columns(known: list[Step], skipped: dict[int, float]) -> list[results.StepColumn]:
    columns = {number: results.StepColumn(number, length_s) for number, length_s in skipped.items()}
    for step in known:
        columns[step.step] = results.StepColumn(step.step, step.duration_s, step.open, step.path_totals)
    return [columns[number] for number in sorted(columns)][-_MOST_STEPS:]


def _steps_so_far(sources: Sources, source: Source) -> tuple[list[Step], list[budget.Stretch]]:
    """Each step that has been read, and the budgets of those that have ended, which are worked out once."""
    heading = sources.heading()
    known: dict[int, Step] = sources.cache.get(("steps", heading.run), dict, "viewer")
    booked: dict[int, list[budget.Stretch]] = sources.cache.get(("budgets", heading.run), dict, "viewer")
    missing = {
        step
        for step in steps.step_numbers(sources.model(source, None))
        if step not in source.summary.skipped_steps and (step not in known or known[step].open)
    }
    # The latest is never kept: with no trace_step, more of its rollouts may yet come.
    missing -= {heading.latest_step}
    if missing:
        model = sources.model(source, (min(missing), max(missing)))
        for step in steps.steps(model):
            if step.step in missing:
                known[step.step] = replace(step, critical_path=[])
        if not all(step.open for step in steps.steps(model) if step.step in missing):
            booked.update((step, its) for step, its in budget.by_step(model).items() if step in missing)
    if latest := _one_step(sources, heading.latest_step):
        known = known | {latest.step: latest}
        kept = booked.get(latest.step)
        if not latest.open and (kept is None or abs(kept[0].budget.wall_s - latest.own_s) > 1e-3):
            booked.update(budget.by_step(sources.of_step(latest.step)))
    listed = [known[number] for number in sorted(known)][-_MOST_STEPS:]
    return listed, [each for step in listed if not step.open for each in booked.get(step.step, [])]


def _one_step(sources: Sources, number: int | None) -> Step | None:
    """As its last launch ran it."""
    found = [] if number is None else steps.steps(sources.of_step(number))
    return found[-1] if found else None


def _bars(request: _Request) -> results.Bars:
    step = _one_step(request.sources, request.one_step())
    if step is None:
        return results.Bars([])
    first = int(request.argument) if re.fullmatch(r"[0-9]{1,9}", request.argument) else 0
    return results.Bars(timeline.bar_details(request.sources.of_step(step.step), step, first, BAR_ROWS))


def _hotspots(request: _Request) -> results.Hotspots:
    model = request.model()
    found = diagnose(model, "stages")
    bins = stages.distributions(model)
    table = [
        results.BinnedStage(**asdict(stage), bins=sorted(bins.get(stage.stage, {}).items()))
        for stage in stages.stages(model)[:_MOST_STAGES]
    ]
    return results.Hotspots(
        found.findings,
        found.diagnoses,
        stages=table,
        errors=stages.errors(model),
        workers=stages.slowest_workers(model)[:_MOST_SLOWEST],
        slowest=timeline.slowest_rollouts(model, _MOST_SLOWEST),
    )


def _rollout(request: _Request) -> results.Suggestions | results.Matches | results.OneRollout:
    if not request.argument:
        return results.Suggestions(timeline.slowest_rollouts(request.model(), _MOST_SLOWEST))
    model = request.sources.recent()
    matches = rollout.find(model, request.argument)
    if not matches and request.scope != "latest":
        model = request.model()
        matches = rollout.find(model, request.argument)
    if len(matches) != 1:
        return results.Matches(matches)
    found = rollout.details(model, matches[0], _MOST_SPANS)
    return results.OneRollout(found, request.link(found.trace_id))


def _refit(request: _Request) -> results.Refit:
    model = request.wide_model()  # the latest step has not had its refit yet
    report = refit_report(model)
    versions = [
        results.KeyedVersion(**asdict(version), key=f"{version.trace_id[:12]}-{version.backend}")
        for version in report.versions[-_MOST_VERSIONS:]
    ]
    view = results.Refit(report.findings, report.diagnoses, list(versions), report.stages, report.notes)
    if versions:
        view.chosen = next((version for version in versions if version.key == request.argument), versions[-1])
        view.ranks = refits.cycles(model, view.chosen, _MOST_RANKS)
        view.link = request.link(view.chosen.trace_id)
    return view


_VIEWS: dict[str, Callable[[_Request], Struct]] = {
    "now": _now,
    "steps": _steps,
    "bars": _bars,
    "hotspots": _hotspots,
    "rollout": _rollout,
    "refit": _refit,
}


class Views:
    """Answers a page's questions about one run, one question at a time."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache = Cache(settings.refresh_interval_s)
        self._sources = Sources(storage_at(settings.path), settings.run, self.cache)
        self._lock = threading.Lock()

    def get(self, name: str, scope: str = "latest", argument: str = "", *, refresh: bool = True) -> Data:
        """The heading, with the view under `view`; or under `empty`, why there is nothing to show."""
        if name not in _VIEWS:
            raise InputError(f"there is no view {name!r}")
        if not re.fullmatch(r"latest|all|-?[0-9]{1,18}", scope):
            raise InputError("the scope must be latest, all or a step's number")
        with self._lock:
            if refresh:
                self._sources.refresh()
            try:
                self._sources.live.require_lines()
            except InputError as error:
                return {"empty": str(error)}
            view = _VIEWS[name](_Request(self._sources, self.settings, scope, argument))
            return as_data(self._sources.heading()) | {"view": as_data(view)}

    def xtuner(self) -> Data:
        """XTuner's payload, which takes in every run of the folder."""
        with self._lock:
            self._sources.refresh()
            source = self._sources.holding(None) if self.settings.scope == "all" else self._sources.live
            return viewer_payload(TraceModel(source, Selection()), self.settings.path, self.settings.scope)

    def load(self) -> None:
        """Read the files before the first question."""
        with self._lock, suppress(InputError):
            self._sources.live.require_lines()

    def close(self) -> None:
        with self._lock:
            self._sources.close()
