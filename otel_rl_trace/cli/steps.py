"""`steps` and `refit`."""

from collections.abc import Sized
from typing import Annotated

import typer

from otel_rl_trace.analysis.questions.refits import refit_report
from otel_rl_trace.analysis.questions.steps import steps_report
from otel_rl_trace.analysis.results.phrases import joined, labelled, percent, seconds, size, whole
from otel_rl_trace.analysis.results.refits import RefitVersion
from otel_rl_trace.analysis.results.steps import Step
from otel_rl_trace.cli.options import DEFAULT_LOCATION, AsJson, Location, RunId, Steps, Task, opened
from otel_rl_trace.cli.output import Column, print_diagnoses, print_json, print_notes, print_table, say

Limit = Annotated[int, typer.Option(min=1, help="How many of the latest to list. --json lists all.")]

_VISIBLE_S = 0.0005
_RATE = Column("GB/s", "wire_gb_per_s", "{:.2f}".format)


def steps(
    path: Location = DEFAULT_LOCATION,
    limit: Limit = 30,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """What held up each train step."""
    with opened(path, run, steps, task) as found:
        result = steps_report(found.model)
    if as_json:
        return print_json(result)
    print_diagnoses(result.diagnoses)
    if listed := result.steps[-limit:]:
        columns = [
            Column("step", lambda step: f"{step.step} (open)" if step.open else step.step, str),
            Column("took", "duration_s", seconds),
            Column("rollouts", "rollouts", whole),
            Column("most exposed", _most_exposed),
            Column("slowest 5%", "tail_s", seconds),
            Column("queued", "queued_s", seconds),
            Column("generating", "generating_s", seconds),
            Column("straggler", lambda step: step.straggler and step.straggler.rollout),
        ]
        print_table("Steps (queued and generating are means for one rollout)", columns, listed)
        _print_path(max(listed, key=lambda step: step.own_s))
    if touched := [refit for refit in result.refits if refit.in_flight]:
        columns = [Column("version", "version"), Column("took", "duration_s", seconds)]
        for key in ("in_flight", "aborted", "resumed"):
            columns += [Column(key.replace("_", " "), key, whole), Column("tokens", f"{key}_tokens", whole)]
        print_table("Rollouts around refits", columns, touched[-limit:])
    print_notes(result.notes + _left_out(result.steps, limit))


def _most_exposed(step: Step) -> str | None:
    return next((f"{stage} {seconds(cost_s)}" for stage, cost_s in step.exposed.items()), None)


def _print_path(step: Step) -> None:
    exposed = {stage: cost_s for stage, cost_s in step.exposed.items() if cost_s > _VISIBLE_S}
    columns = [
        Column("stage", str),
        Column("on the path", step.path_totals.get, seconds),
        Column("exposed", step.exposed.get, seconds),
    ]
    print_table(f"Critical path of step {step.step}", columns, step.path_totals | exposed)
    if straggler := step.straggler:
        who = joined(" ", straggler.rollout, labelled("of group", straggler.group))
        say(joined(", ", f"The straggler was {who}", labelled("mostly in", straggler.stage)) + ".")
    if step.overlap_s > 0.001:
        say(f"Its first {seconds(step.overlap_s)} ran under the step before, and is not counted.")


def refit(
    path: Location = DEFAULT_LOCATION,
    limit: Limit = 30,
    run: RunId = None,
    steps: Steps = None,
    as_json: AsJson = False,
) -> None:
    """Which rank and which stage cost each weight refit its time."""
    with opened(path, run, steps) as found:
        result = refit_report(found.model)
    if as_json:
        return print_json(result)
    print_diagnoses(result.diagnoses)
    if result.versions:
        columns = [
            Column("version", "version"),
            Column("backend", "backend"),
            Column("ranks", "ranks", whole),
            Column("state", _state),
            Column("slowest", "slowest_s", seconds),
            Column("who", _slowest),
            Column("mostly in", "slowest_stage"),
            Column("bytes", "bytes", size),
            _RATE,
            Column("attributed", "attributed_share", percent),
        ]
        if any(version.phases for version in result.versions):
            columns.append(Column("phases", _phases))
        print_table("Versions", columns, result.versions[-limit:])
        columns = [
            Column("backend", "backend"),
            Column("start", "cold_warm"),
            Column("stage", "stage"),
            Column("cycles", "cycles", whole),
            *(Column(name, f"{name}_s", seconds) for name in ("p50", "p95", "max")),
            _RATE,
        ]
        print_table("Stages, over the cycles that measured them", columns, result.stages)
    print_notes(result.notes + _left_out(result.versions, limit))


def _state(version: RefitVersion) -> str:
    trouble = {"failed": version.failed, "dropped": version.dropped, "open": version.open}
    return joined(", ", version.cold_warm, *(f"{count} {what}" for what, count in trouble.items() if count))


def _slowest(version: RefitVersion) -> str | None:
    where = version.slowest_host or labelled("pid", version.slowest_pid)
    return joined(", ", labelled("rank", version.slowest_rank), where) or None


def _phases(version: RefitVersion) -> str | None:
    return ", ".join(f"{phase} {seconds(took_s)}" for phase, took_s in version.phases.items()) or None


def _left_out(rows: Sized, limit: int) -> list[str]:
    if len(rows) <= limit:
        return []
    return [f"{len(rows) - limit:,} earlier ones are left out; use --limit, --step or --json."]
