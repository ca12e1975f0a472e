"""`steps`."""

from otel_rl_trace.analysis.questions.steps import steps_report
from otel_rl_trace.analysis.results.phrases import joined, labelled, seconds, whole
from otel_rl_trace.analysis.results.steps import Step
from otel_rl_trace.cli.options import DEFAULT_LOCATION, AsJson, Limit, Location, RunId, Steps, Task, opened
from otel_rl_trace.cli.output import (
    Column,
    left_out,
    print_diagnoses,
    print_json,
    print_notes,
    print_table,
    say,
)

_VISIBLE_S = 0.0005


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
    print_notes(result.notes + left_out(result.steps, limit))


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
