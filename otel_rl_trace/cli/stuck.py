"""`stuck` and `show`."""

from pathlib import Path
from typing import Annotated

import typer

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.words import counted, place, seconds, times
from otel_rl_trace.cli.options import (
    DEFAULT_FOLDER,
    FINDING,
    AsJson,
    RunId,
    Steps,
    Task,
    TracePath,
    amount,
    opened,
    path_first,
)
from otel_rl_trace.cli.output import Column, print_findings, print_json, print_notes, print_table, say

_BAR_CELLS = 30


def stuck(
    path: TracePath = DEFAULT_FOLDER,
    fail_after: Annotated[
        float | None, amount("Exit 1 if something is stuck, or no data has come, for this many seconds.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list. --json lists all.")] = 15,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """What is open, where, and why."""
    with opened(path, run, steps, task, recent=True) as found:
        result = found.stuck(fail_after_s=fail_after, limit=None if as_json else max(limit, 500))
    if as_json:
        print_json(result)
    else:
        _print_stuck(result, limit)
    if result["failures"]:
        raise typer.Exit(FINDING)


def _print_stuck(result: Row, limit: int) -> None:
    counts = result["counts"]
    print_findings(result["findings"])
    say(result["run"]["description"])
    if counts["open"]:
        say(
            f"{counts['open']:,} open: {counts['overdue']:,} overdue, {counts['waiting']:,} only waiting "
            f"for their group, {counts['lost']:,} lost."
        )
    else:
        say("Nothing is open.")
    for row in result["stuck"][:limit]:
        usual = (
            "no baseline"
            if row["times_usual"] is None
            else f"{times(row['times_usual'])} the usual {seconds(row['usual_s'])}"
        )
        say()
        say(f"{row['what']}: {row['verdict']}", "bold" if row["blamed"] else "")
        say(
            f"  in {row['stage']} for {seconds(row['age_s'])} ({usual})"
            + (f" on {where}" if (where := place(row)) else "")
        )
        say(f"  {row['evidence']}", "dim")
    if counts["open"] > limit:
        print_notes([f"{counts['open'] - limit:,} more; use --limit or --json."])
    for failure in result["failures"]:
        say(f"Failing: {failure}.", "bold red")


def show(
    rollout: Annotated[
        str, typer.Argument(help="task:uid, a uid or its start, or an OpenTelemetry trace id.")
    ],
    path: Annotated[str, typer.Argument(help="A trace file or folder.")] = str(DEFAULT_FOLDER),
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """One rollout's waterfall, attempts and OpenTelemetry trace id."""
    rollout, path = reversed(path_first(path, rollout))
    with opened(Path(path), run, steps, task) as found:
        result = found.show(rollout)
    if as_json:
        return print_json(result)
    say(
        f"{result['rollout']}: {seconds(result['duration_s'])}, "
        f"{counted(len(result['attempts']), 'attempt')}",
        "bold",
    )
    say(
        f"OpenTelemetry trace id {result['trace_id']}"
        + ("" if result["group"] is None else f", group {result['group']}")
    )
    for label, value in (("Tune trial", result["trial"]), ("Train attempt", result["train_attempt"])):
        if value is not None:
            say(f"{label} {value}")
    for profile in result["profiles"]:
        say(f"GPU profile {profile}")
    columns = [
        Column("stage", "label"),
        Column("at", "at_s", seconds),
        Column("took", "duration_s", seconds),
        Column("", "bar"),
        Column("outcome", "ending"),
        Column("where", "where"),
    ]
    for attempt in result["attempts"]:
        spans = [span for span in result["spans"] if span["attempt"] == attempt["attempt"]]
        step = "" if attempt["train_step"] is None else f", step {attempt['train_step']}"
        other = "" if attempt["trace_id"] == result["trace_id"] else f" (trace {attempt['trace_id']})"
        print_table(
            f"Attempt {attempt['attempt']}{step}: {attempt['outcome']}{other}",
            columns,
            (_waterfall_row(span, attempt) for span in spans),
        )
    failed = {span["error"]: span["name"] for span in result["spans"] if span["error"]}
    print_notes(
        [f"{name}: {error}" for error, name in failed.items()] + ["Later spans are left out."] * result["cut"]
    )


def _waterfall_row(span: Row, attempt: Row) -> Row:
    at_s, scale = (
        span["start_s"] - attempt["start_s"],
        _BAR_CELLS / max(attempt["end_s"] - attempt["start_s"], 1e-6),
    )
    left = min(round(at_s * scale), _BAR_CELLS - 1)
    bar = "." * left + "#" * max(round(span["duration_s"] * scale), 1)
    return span | {
        "label": "  " * min(span["depth"], 12) + span["name"],
        "at_s": at_s,
        "bar": bar[:_BAR_CELLS].ljust(_BAR_CELLS, "."),
        "ending": "aborted" if span["status"] == "aborted" else span["outcome"],
        "where": place(span) or None,
    }
