"""What each view of the page shows. The figures and the findings are the commands' own."""

import math
import re
from collections import defaultdict
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import asdict, replace

from otel_rl_trace.analysis.diagnoses import diagnose, ongoing
from otel_rl_trace.analysis.graph import steps
from otel_rl_trace.analysis.graph.budget import stretches
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.questions import rollout, timeline
from otel_rl_trace.analysis.questions.history import history
from otel_rl_trace.analysis.questions.lanes import lanes
from otel_rl_trace.analysis.questions.refits import refit_report
from otel_rl_trace.analysis.questions.steps import steps_report
from otel_rl_trace.analysis.questions.stuck import stuck
from otel_rl_trace.analysis.questions.wait_chain import wait_chain
from otel_rl_trace.analysis.results.finding import Finding, by_importance
from otel_rl_trace.analysis.results.rollout import Match
from otel_rl_trace.analysis.results.steps import Step
from otel_rl_trace.analysis.results.stuck import Stuck
from otel_rl_trace.analysis.tables import jobs, refits, rollouts, stages
from otel_rl_trace.analysis.tables.health import health
from otel_rl_trace.analysis.tables.open_items import open_by_stage
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once
from otel_rl_trace.analysis.tables.waste import waste
from otel_rl_trace.viewer import results
from otel_rl_trace.viewer.leads import refit_name
from otel_rl_trace.viewer.request import Request, usual_run

BAR_ROWS = 120
_MOST_LISTED = 40
_MOST_MATCHES = 20
_MOST_COUNTED = 10_000
_MOST_SLOWEST = 10
_MOST_PIECES = 500
_MOST_SPANS = 300
_MOST_RANKS = 128
_MOST_STAGES = 100
_MOST_COLOURED = 200
_MAIN_STAGE_OF_EACH_ROLE = """SELECT arg_max(name, own_s), role::VARCHAR FROM (
    SELECT name, CASE WHEN subject = 'refit' THEN 'weight_sync' WHEN of_rollout THEN w.role
        WHEN parent NOT NULL OR subject <> 'step' THEN coalesce(w.role, n.role) END AS role,
        sum(coalesce(work_s, 0)) AS own_s
    FROM work w LEFT JOIN name_roles n USING (name) GROUP BY ALL
) GROUP BY role"""

_steps_report = once(steps_report)


def heading(request: Request, shown_run: str | None) -> results.Heading:
    sources = request.sources
    model = request.recent()
    order: dict[str, str | None] = sources.cache.get("stage order", dict, "viewer")
    new = [name for name in stages.stage_names(model) if name not in order]
    if new := new[: max(_MOST_COLOURED - len(order), 0)]:
        roles = dict(model.need("work").tuples(_MAIN_STAGE_OF_EACH_ROLE))
        order.update({name: roles.get(name) for name in new})
    last_s = model.db.value("SELECT max(at_s) FROM selected_events") or model.liveness.now_s
    lag_s = max((each.last_s - each.driver_s for each in sources.runs() if each.run == shown_run), default=0)
    patience_s = model.db.value("SELECT max(patience(beat_s)) FROM processes") or math.inf
    numbers = steps.step_numbers(model)
    return results.Heading(
        run=shown_run,
        usual_run=usual_run(sources.runs()),
        runs=len(sources.runs()),
        run_list=sources.runs(),
        latest_step=request._replace(scope="latest").one_step(),
        step_range=(min(numbers, default=None), max(numbers, default=None)),
        step_numbers=numbers,
        liveness=model.liveness,
        read_at_s=sources.live.read_at_s,
        no_spans_s=max(model.liveness.now_s - last_s, 0),
        no_driver_s=lag_s if lag_s > patience_s else None,
        skips_history=model.source.summary.skips_history,
        first_step_at_hand=(sources.at_hand(request.run).selection.steps or (None, None))[0],
        trouble=sources.live.unlisted,
        stage_order=list(order.items()),
    )


@once
def _open_now(model: TraceModel) -> Stuck:
    return stuck(model, limit=_MOST_LISTED)


def _all_diagnoses(request: Request) -> list[Finding]:
    """What is open is shown whatever the scope: the culprit may be an old step's."""
    return by_importance(_open_now(request.recent()).diagnoses + ongoing(request.diagnosed()))


def _now(request: Request) -> results.Now:
    model = request.recent()
    open_now = _open_now(model)
    diagnosed = request.diagnosed()
    notes = health(model, clocks=False).notes
    if not model.db.value(
        "SELECT 1 FROM selected_events WHERE rollout NOT NULL AND train_step NOT NULL LIMIT 1"
    ):
        request = request._replace(scope="all")  # no step has any to count
    return results.Now(
        findings=open_now.findings,
        diagnoses=_all_diagnoses(request),
        notes=notes,
        remarks=diagnose(diagnosed, "refit").findings + notes,
        totals=rollouts.totals(request.model()),
        earlier_totals=rollouts.totals_of_earlier_launches(request.model()),
        totals_at_hand=rollouts.totals(request.across()),
        step=request.step(),
        counts=open_now.counts,
        trials=jobs.trials(model),
        train_attempts=jobs.train_attempts(model),
        stages=open_by_stage(model),
        open=open_now.stuck,
    )


def _steps(request: Request) -> results.Steps:
    across = request.across()
    found = _steps_report(request.diagnosed())
    known = _steps_report(across).steps
    budget = replace(_steps_report(across).budget, concurrency=[])
    view = results.Steps(found.findings, found.diagnoses, _columns(across, known), budget, notes=found.notes)
    view.refits = [refit for refit in found.refits if refit.in_flight]
    number = request.one_step()
    if number is None:
        return view
    of_step = request.sources.of_step(request.run, number)
    is_known = of_step.source is across.source and any(step.step == number for step in known)
    around = across if is_known else of_step
    if chosen := _of_launch(_steps_report(around).steps, number, request.argument):
        view.step = replace(chosen, critical_path=chosen.critical_path[:_MOST_PIECES])
        view.timeline = timeline.timeline(of_step, chosen)
        view.lanes = lanes(around, chosen)
    return view


def _columns(model: TraceModel, known: list[Step]) -> list[results.StepColumn]:
    """Launch by launch, after those that were skipped."""
    summary = model.source.summary
    skipped = summary.skipped_steps_of(model.selection) if summary.skips_history else {}
    unread = sorted(skipped.keys() - {step.step for step in known})
    columns = [results.StepColumn(number, skipped[number]) for number in unread]
    between = _between_steps(model)
    for step in known:
        column = results.StepColumn(step.step, step.duration_s, step.open, step.path_totals, step.launch)
        if step.budget is not None:
            more = between[step.launch, step.step]
            column.between_s = sum(more.values())
            column.parts = {
                part: round(took_s + more[part], 4)
                for part, took_s in step.budget.parts.items()
                if took_s or more[part]
            }
        columns.append(column)
    return columns


def _between_steps(model: TraceModel) -> dict[tuple[str | None, int | None], dict[str, float]]:
    """The parts of the time outside steps, by the step before it, or else by its launch's first."""
    first = {each.launch: each.step for each in reversed(stretches(model)) if each.step is not None}
    found: dict[tuple[str | None, int | None], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for each in stretches(model):
        if each.step is None:
            step = first.get(each.launch) if each.after_step is None else each.after_step
            for part, took_s in each.budget.parts.items():
                found[each.launch, step][part] += took_s
    return found


def _of_launch(found: list[Step], number: int | None, launch: str) -> Step | None:
    """A step as one launch or trial ran it, by default the last."""
    runs_of_it = [step for step in found if step.step == number]
    if launch:
        return next((step for step in runs_of_it if step.launch == launch), None)
    return next(reversed(runs_of_it), None)


def _bars(request: Request) -> results.Bars:
    """The argument is the first bar's place, and after a space any launch."""
    place, _, launch = request.argument.partition(" ")
    number = request.one_step()
    if number is None:
        return results.Bars([])
    model = request.sources.of_step(request.run, number)
    step = _of_launch(steps.steps(model), number, launch)
    first = int(place) if re.fullmatch(r"[0-9]{1,9}", place) else 0
    return results.Bars([] if step is None else timeline.bar_details(model, step, first, BAR_ROWS))


def _hotspots(request: Request) -> results.Hotspots:
    model = request.diagnosed()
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
        waste=waste(model),
        stages_left_out=len(stages.stages(model)) - len(table),
        step_range=model.db.tuples("SELECT min(train_step), max(train_step) FROM selected_events")[0],
    )


def _timeline(request: Request) -> results.OverTime:
    found = _all_diagnoses(request)
    return results.OverTime([each.text for each in found], found, history(request.diagnosed()))


def _rollout(request: Request) -> results.Suggestions | results.Matches | results.OneRollout:
    if not request.argument:
        return results.Suggestions(timeline.slowest_rollouts(request.model(), _MOST_SLOWEST))
    # The narrowest place that has it. A link gives the scope in which its rollout was seen.
    for where in (request.model, request.recent, lambda: request.sources.whole(request.run)):
        model = request.sources.model(where().source, Selection(request.run))
        matches = rollout.find(model, request.argument, _MOST_COUNTED)
        if matches and matches[0].exact:
            break
    else:
        if request.run is not None:
            every_run = request.sources.model(request.sources.whole(None).source, Selection())
            others = rollout.find(every_run, request.argument, _MOST_COUNTED)
            if others and (others[0].exact or not matches):
                return _listed(others, are_elsewhere=True)
    if len(matches) != 1:
        return _listed(matches)
    found = rollout.details(model, matches[0], _MOST_SPANS)
    waits = None
    if found.state in ("running", "lost"):
        waits = wait_chain(request.recent(), found.rollout, found.trace_id)
    return results.OneRollout(found, request.link(found.trace_id), matches[0].exact, waits)


def _listed(matches: list[Match], *, are_elsewhere: bool = False) -> results.Matches:
    count = len(matches)
    return results.Matches(matches[:_MOST_MATCHES], count, count == _MOST_COUNTED, are_elsewhere)


def _refit(request: Request) -> results.Refit:
    model = request.diagnosed()  # the latest step has not had its refit yet
    report = refit_report(model)
    versions = [
        results.KeyedVersion(**asdict(version), key=f"{version.trace_id[:12]}-{version.backend}")
        for version in report.versions
    ]
    view = results.Refit(report.findings, report.diagnoses, list(versions), report.stages, report.notes)
    named = [
        each
        for each in versions
        if request.argument in (each.key, each.version, refit_name(each.version, each.backend))
    ]
    named.sort(key=lambda each: bool(each.open or each.failed))  # a link is to what went wrong
    if request.argument and not named:
        view.missing = request.argument
    if versions:
        view.chosen = (named or versions)[-1]
        view.ranks = refits.cycles(model, view.chosen, _MOST_RANKS)
        view.link = request.link(view.chosen.trace_id)
    return view


VIEWS: dict[str, Callable[[Request], Struct]] = {
    "now": _now,
    "steps": _steps,
    "bars": _bars,
    "hotspots": _hotspots,
    "rollout": _rollout,
    "refit": _refit,
    "timeline": _timeline,
}
