"""`steps`."""

import heapq
from collections.abc import Callable
from operator import attrgetter, itemgetter

from otel_rl_trace.analysis.graph.steps import slowest
from otel_rl_trace.analysis.questions.steps import steps_report
from otel_rl_trace.analysis.results.budget import Budget, RunBudget
from otel_rl_trace.analysis.results.phrases import joined, labelled, rollout_name, seconds, stage_name, whole
from otel_rl_trace.analysis.results.steps import Step
from otel_rl_trace.cli.budget import print_budget, visible_parts
from otel_rl_trace.cli.options import (
    DEFAULT_LOCATION,
    AsJson,
    Full,
    Gpus,
    Limit,
    Location,
    RunId,
    Steps,
    Task,
    opened,
)
from otel_rl_trace.cli.output import (
    Column,
    left_out,
    print_diagnoses,
    print_notes,
    print_table,
    rollout_cell,
    say,
)
from otel_rl_trace.cli.shortening import print_answer

_VISIBLE_S = 0.0005
_MAX_STAGES = 30


def steps(
    path: Location = DEFAULT_LOCATION,
    limit: Limit = 30,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    gpus: Gpus = None,
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """Where the time went, and what held up each train step."""
    with opened(path, run, steps, task) as found:
        result = steps_report(found.model, gpus)
    if as_json or full:
        return print_answer(result, full=full)
    print_diagnoses(result.diagnoses)
    print_budget(result.budget)
    if listed := result.steps[-limit:]:
        columns = [
            Column("step", lambda step: f"{step.step} (open)" if step.open else step.step, str),
            Column("took", "duration_s", seconds),
            Column("rollouts", "rollouts", whole),
            Column(
                "most exposed", _most_exposed, means="the stage that delayed the step most, and by how much"
            ),
            Column("slowest 5%", "tail_s", seconds, "how long the step waited for its last 5% of rollouts"),
            Column("queued", "queued_s", seconds),
            Column("generating", "generating_s", seconds),
            Column("straggler", _straggler, means="the rollout that finished last"),
        ]
        print_table("Steps", columns, listed, {"queued, generating": "the mean for one rollout"})
        _print_budgets(listed, result.budget)
        _print_path(slowest(listed)[0])
    if touched := [refit for refit in result.refits if refit.in_flight]:
        columns = [Column("version", "version"), Column("took", "duration_s", seconds)]
        for key in ("in_flight", "aborted", "resumed"):
            columns += [Column(key.replace("_", " "), key, whole), Column("tokens", f"{key}_tokens", whole)]
        legend = {"in flight": "running when it began", "tokens": "the output tokens of those to the left"}
        print_table("Rollouts during each refit (weight sync)", columns, touched[-limit:], legend)
    print_notes(result.notes + left_out(result.steps, limit))


def _straggler(step: Step) -> str | None:
    last = step.straggler
    if last is None:
        return None
    return rollout_cell(last.rollout) or f"one call of {last.stage} for {last.tied:,} rollouts"


def _most_exposed(step: Step) -> str | None:
    return next((f"{stage} {seconds(cost_s)}" for stage, cost_s in step.exposed.items()), None)


def _print_budgets(listed: list[Step], run: RunBudget) -> None:
    """Each step's budget, with the parts that the run has."""
    budgets = {(step.launch, step.step): step.budget for step in listed if step.budget}
    if len(budgets) < 2:
        return

    def column(title: str, value: Callable[[Budget], object], number: Callable[[float], str]) -> Column:
        return Column(title, lambda key: value(budgets[key]), number)

    def part_column(part: str) -> Column:
        return column(part.replace("_", " "), lambda budget: budget.parts[part], seconds)

    columns = [Column("step", itemgetter(1), str), column("added", attrgetter("wall_s"), seconds)]
    columns += map(part_column, visible_parts(run))
    if run.tokens_per_s is not None:
        columns.append(column("tokens/s", attrgetter("tokens_per_s"), whole))
    legend = {"added": "what the step added to the run's time. The parts beside it add up to this"}
    print_table("Time budget of each step", columns, budgets, legend)


def _print_path(step: Step) -> None:
    exposed = {stage: cost_s for stage, cost_s in step.exposed.items() if cost_s > _VISIBLE_S}
    columns = [
        Column("stage", str),
        Column(
            "on the path",
            step.path_totals.get,
            seconds,
            "its time in the chain of work that the step waited for",
        ),
        Column(
            "exposed",
            step.exposed.get,
            seconds,
            "how much sooner the step would end if this stage took no time",
        ),
    ]
    stages = step.path_totals | exposed
    longest = set(heapq.nlargest(_MAX_STAGES, stages, key=stages.__getitem__))
    title = f"Critical path of step {step.step}, the slowest of these"
    if len(stages) > _MAX_STAGES:
        title += f" ({_MAX_STAGES} of {len(stages):,} stages)"
    print_table(title, columns, [stage for stage in stages if stage in longest])
    straggler = step.straggler
    if straggler and straggler.rollout is None:
        say(f"It waited for {_straggler(step)}.")
    elif straggler and straggler.rollout:
        who = joined(" ", rollout_name(straggler.rollout), labelled("of group", straggler.group))
        where = straggler.stage and f"mostly in {stage_name(straggler.stage)}"
        say(joined(", ", f"The straggler was {who}", where) + ".")
    if step.overlap_s > 0.001:
        say(f"Its first {seconds(step.overlap_s)} overlapped the step before, and is not counted.")
