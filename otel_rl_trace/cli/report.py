"""`report`, `compare` and `sql`."""

import re
from collections.abc import Sized
from operator import itemgetter
from typing import Annotated

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.questions.compare import compare as compare_models
from otel_rl_trace.analysis.questions.report import report as report_on
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import (
    brief,
    count_of,
    hours,
    joined,
    listed,
    percent,
    process_name,
    seconds,
    times,
    whole,
)
from otel_rl_trace.analysis.results.report import Report
from otel_rl_trace.cli.budget import print_budget
from otel_rl_trace.cli.engines import print_engines_and_gpus
from otel_rl_trace.cli.importance import most_important
from otel_rl_trace.cli.options import (
    DEFAULT_LOCATION,
    AsJson,
    Full,
    Gpus,
    Location,
    RunId,
    Steps,
    Task,
    exists,
    opened,
    path_first,
)
from otel_rl_trace.cli.output import (
    Column,
    percentile_columns,
    print_diagnoses,
    print_json,
    print_legend,
    print_notes,
    print_run_state,
    print_table,
    rollout_cell,
    say,
)
from otel_rl_trace.cli.shortening import print_answer

STAGE_COLUMNS = [
    Column("stage", "stage"),
    Column("count", "count", whole),
    *percentile_columns("calls"),
    Column("total", "total_s", seconds),
    Column("self", "self_s", seconds, "the total, without the time of the stages inside it"),
    Column("errors", "errors", whole),
    Column("open", "open", whole, "calls that began and have not ended"),
]
_ERROR_COLUMNS = [
    Column("count", "count", whole),
    Column("stage", "stage"),
    Column("message", lambda error: brief(error.message)),
    Column("first rollout", lambda error: rollout_cell(error.example)),
]
_WORKER_COLUMNS = [
    Column("stage", "stage"),
    Column("workers", "workers", whole),
    Column(
        "slowest",
        lambda worker: process_name(worker.actor, worker.host, worker.pid, worker.process_rank) or None,
    ),
    Column("rank", "rank", str),
    Column("its median", "p50_s", seconds),
    Column("others' median", "others_p50_s", seconds),
    Column("ratio", "ratio", times),
]
_WASTE_COLUMNS = [
    Column("task", "task"),
    Column("why", lambda waste: waste.reason.replace("_", " ")),
    Column("rollouts", "rollouts", whole),
    Column("tokens", "tokens", whole),
    Column(
        "of the task", "share_of_task", percent, "their share of its tokens, or of its time if it has none"
    ),
    Column("of the run", "share_of_run", percent),
    Column("wall time", "seconds", seconds, "their share of the time that steps spent on rollouts"),
]
_MOST_LISTED = 10
_MAX_STAGES = 60
_MOST_SQL_ROWS = 1000


def report(
    path: Location = DEFAULT_LOCATION,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    gpus: Gpus = None,
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """What is worth fixing, the time budget, waste, stage times, errors and the trace's own health."""
    with opened(path, run, steps, task) as found:
        result = report_on(found.model, gpus)
    if as_json or full:
        return print_answer(result, full=full)
    _print_findings(result)
    say()
    _print_totals(result)
    print_budget(result.budget)
    print_engines_and_gpus(result)
    if result.waste:
        title = _title("Rollouts that taught nothing", result.waste, _MOST_LISTED)
        print_table(title, _WASTE_COLUMNS, result.waste[:_MOST_LISTED])
    if result.trials:
        print_table("Tune trials", _job_columns("results", "checkpoints", "pauses", "retries"), result.trials)
    if result.train_attempts:
        print_table("Train attempts", _job_columns("attempt", "workers"), result.train_attempts)
    if result.stages:
        stages = most_important(result.stages, _MAX_STAGES, result.diagnoses)
        print_table(_title("Stages", result.stages, _MAX_STAGES), STAGE_COLUMNS, stages)
    if result.errors:
        print_table("Errors, by the stage that raised them", _ERROR_COLUMNS, result.errors)
    if result.workers:
        title = _title("The slowest worker of each stage", result.workers, _MOST_LISTED)
        legend = {"slowest": "a worker is named only if it is clearly slower than the others"}
        print_table(title, _WORKER_COLUMNS, result.workers[:_MOST_LISTED], legend)
    notes = result.health.notes or ["No event was dropped and no line was skipped."]
    if len(result.runs) > 1:
        runs = ", ".join(each.run for each in result.runs[-_MOST_LISTED:])
        notes = [f"These figures mix {len(result.runs)} runs. Choose one with --run: {runs}", *notes]
    print_notes(notes)


def _title(title: str, rows: Sized, limit: int) -> str:
    return title if len(rows) <= limit else f"{title} ({limit} of {len(rows):,}; --json --full has all)"


def _print_findings(result: Report) -> None:
    """What is worth fixing, with its cost, and apart from that what is only good to know."""

    def cost(finding: Finding) -> str:
        if not finding.seconds:
            return ""
        wall_s = result.budget.wall_s
        share = f"{percent(finding.seconds / wall_s)} of the run" if finding.seconds <= wall_s else None
        gpu_hours = None if finding.gpu_hours is None else f"{hours(finding.gpu_hours)} GPU-hours"
        return joined(", ", f"Cost: {seconds(finding.seconds)}", share, gpu_hours) + "."

    # Info that costs more than a warning stands above it.
    warnings = [place for place, each in enumerate(result.diagnoses, 1) if each.severity != "info"]
    worth_fixing = result.diagnoses[: max(warnings, default=0)]
    print_diagnoses(worth_fixing, cost)
    if not worth_fixing:
        say("Found nothing worth fixing.", "bold")
        for title, checks in (("Checked", result.checked), ("The trace cannot show", result.not_checked)):
            if checks:
                say(f"{title}: {', '.join(checks)}.")
    if others := result.diagnoses[len(worth_fixing) :]:
        say()
        say("Good to know", "bold")
        print_diagnoses(others, style="")


def _print_totals(result: Report) -> None:
    extent = seconds((result.end_s or 0) - (result.start_s or 0))
    if result.first_step is not None:
        extent += f", steps {result.first_step} to {result.last_step}"
    say(f"{count_of(result.events, 'event')} over {extent}.")
    print_run_state(result.run, result.diagnoses)
    states = ", ".join(f"{count:,} {state}" for state, count in result.totals.items() if count)
    say(joined(": ", count_of(result.rollouts, "rollout"), states) + ".")
    if result.totals.get("lost"):
        print_legend({"lost": "its process ended before it did"})
    if result.staleness:
        counts = ", ".join(f"{each.rollouts:,} at {each.staleness:g}" for each in result.staleness)
        say(f"Rollouts by staleness (how many steps old their weights were): {counts}.")


def _job_columns(*counts: str) -> list[Column]:
    return [
        Column("name", "name"),
        Column("status", "status"),
        Column("took", "duration_s", seconds),
        *(Column(count, count, whole) for count in counts),
        Column("error", lambda job: job.error and brief(job.error)),
    ]


def compare(
    a: Annotated[str, typer.Argument(help="PATH, or PATH@STEPS such as traces@0:9.")],
    b: Annotated[str, typer.Argument(help="The same, for what to compare with A.")],
    run_a: Annotated[str | None, typer.Option(help="Only this run id of A.")] = None,
    run_b: Annotated[str | None, typer.Option(help="Only this run id of B.")] = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
    full: Full = False,
) -> None:
    """How the step time and each stage changed between two runs, or two ranges of steps."""
    path_a, steps_a = _split(a)
    path_b, steps_b = _split(b)
    with (
        opened(path_a, run_a, steps_a or steps, task) as before,
        opened(path_b, run_b, steps_b or steps, task) as after,
    ):
        result = compare_models(before.model, after.model)
    if as_json or full:
        return print_answer(result, full=full)
    for finding in result.findings:
        say(f"* {finding}", "bold")
    for side, commits in (("A", result.commits_a), ("B", result.commits_b)):
        if names := [each.commit[:12] + " with uncommitted changes" * each.dirty for each in commits]:
            say(f"{side} ran commit {listed(names)}.")
    columns = [Column("stage", "stage"), Column("change", "change"), Column("ratio", "ratio", times)]
    columns.append(Column("adds to a step", "adds_s", seconds))
    legend = {
        "ratio": "self B divided by self A",
        "adds to a step": "how much longer a step of B is because of this stage",
        "self": "the mean time of a call, without the stages inside it",
        "p95": "95% of the calls took no longer than this",
    }
    if any(stage.change == "too few" for stage in result.stages):
        legend["too few"] = "there are too few calls or steps to rule out chance"
    for title, key, number in (
        ("self", "self_{}_s", seconds),
        ("median", "p50_{}_s", seconds),
        ("p95", "p95_{}_s", seconds),
        ("count", "count_{}", whole),
    ):
        columns += [Column(f"{title} {side.upper()}", key.format(side), number) for side in "ab"]
    title = _title(f"Stages in A ({a}) and B ({b})", result.stages, _MAX_STAGES)
    print_table(title, columns, result.stages[:_MAX_STAGES], legend)


def sql(
    path: Annotated[str, typer.Argument(help="A trace file or folder.")],
    query: Annotated[str, typer.Argument(help="SQL over the views events, spans and refits.")],
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """Query the trace with DuckDB's SQL."""
    path, query = path_first(path, query)
    if not query.strip():
        raise InputError("the query is empty")
    with opened(path, run, steps, task) as found:
        rows = found.sql(query)
    if as_json:
        return print_json(rows)
    if rows:
        print_table("", [Column(key, itemgetter(key)) for key in rows[0]], rows[:_MOST_SQL_ROWS])
    summary = count_of(len(rows), "row")
    if len(rows) > _MOST_SQL_ROWS:
        summary += f"; the first {_MOST_SQL_ROWS} are shown, and --json has all"
    say(summary)


def _split(text: str) -> tuple[str, str | None]:
    """`PATH@STEPS` as its two parts, unless that is a path's own name."""
    match = re.fullmatch(r"(.+)@([\d:.-]+)", text)
    if match and not exists(text):
        return match[1], match[2]
    return text, None
