"""`report`, `compare` and `sql`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.words import brief, counted, place, seconds, times, whole
from otel_rl_trace.cli.options import (
    DEFAULT_FOLDER,
    AsJson,
    RunId,
    Steps,
    Task,
    TracePath,
    exists,
    opened,
    path_first,
)
from otel_rl_trace.cli.output import Column, print_findings, print_json, print_notes, print_table, say

STAGE_COLUMNS = [
    Column("stage", "stage"),
    Column("count", "count", whole),
    Column("p50", "p50_s", seconds),
    Column("p95", "p95_s", seconds),
    Column("max", "max_s", seconds),
    Column("total", "total_s", seconds),
    Column("self", "self_s", seconds),
    Column("errors", "errors", whole),
    Column("open", "open", whole),
]
_MOST_SQL_ROWS = 1000


def report(
    path: TracePath = DEFAULT_FOLDER,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """Findings, totals, stage times, errors, worker skew and the trace's own health."""
    with opened(path, run, steps, task) as found:
        result = found.report()
    if as_json:
        return print_json(result)
    print_findings(result["findings"])
    say()
    span = "" if result["first_step"] is None else f", steps {result['first_step']} to {result['last_step']}"
    length = seconds((result["end_s"] or 0) - (result["start_s"] or 0))
    say(f"{counted(result['events'], 'event')} over {length}{span}. {result['run']['description']}")
    states = ", ".join(f"{count:,} {state}" for state, count in result["totals"].items())
    say(f"{counted(result['rollouts'], 'rollout')}: {states}.")
    if result["staleness"]:
        say(
            "Rollouts by staleness: "
            + ", ".join(f"{row['rollouts']:,} at {row['staleness']:g}" for row in result["staleness"])
            + "."
        )
    for title, key, counts in (
        ("Tune trials", "trials", ("results", "checkpoints", "pauses", "retries")),
        ("Train attempts", "train_attempts", ("attempt", "workers")),
    ):
        if result[key]:
            columns = [
                Column("name", "name"),
                Column("status", "status"),
                Column("took", "duration_s", seconds),
            ]
            columns += [*(Column(count, count, whole) for count in counts), Column("error", "error")]
            print_table(
                title, columns, (row | {"error": row["error"] and brief(row["error"])} for row in result[key])
            )
    print_table("Stages", STAGE_COLUMNS, result["stages"])
    if result["errors"]:
        columns = [
            Column("count", "count", whole),
            Column("stage", "stage"),
            Column("message", "message"),
            Column("first in", "example"),
        ]
        print_table(
            "Errors, where they arose",
            columns,
            (row | {"message": brief(row["message"])} for row in result["errors"]),
        )
    if result["workers"]:
        columns = [
            Column("stage", "stage"),
            Column("workers", "workers", whole),
            Column("slowest", "who"),
            Column("rank", "rank", str),
            Column("its p50", "p50_s", seconds),
            Column("others' p50", "others_p50_s", seconds),
            Column("ratio", "ratio", times),
        ]
        print_table(
            "Worker skew", columns, (row | {"who": place(row) or None} for row in result["workers"][:10])
        )
    notes = result["health"]["notes"] or ["No event was dropped and no line was skipped."]
    if len(result["runs"]) > 1:
        runs = ", ".join(row["run"] for row in result["runs"][-10:])
        notes = [f"These figures mix {len(result['runs'])} runs. Choose one with --run: {runs}", *notes]
    print_notes(notes)


def compare(
    a: Annotated[str, typer.Argument(help="PATH, or PATH@STEPS such as traces@0:9.")],
    b: Annotated[str, typer.Argument(help="The same, for what to compare with A.")],
    run_a: Annotated[str | None, typer.Option(help="Only this run id of A.")] = None,
    run_b: Annotated[str | None, typer.Option(help="Only this run id of B.")] = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """Which stages changed between two runs, or two ranges of steps."""
    (path_a, steps_a), (path_b, steps_b) = _split(a), _split(b)
    with (
        opened(path_a, run_a, steps_a or steps, task) as before,
        opened(path_b, run_b, steps_b or steps, task) as after,
    ):
        result = before.compare(after)
    if as_json:
        return print_json(result)
    print_findings(result["findings"])
    columns = [Column("stage", "stage"), Column("change", "change"), Column("ratio", "ratio", times)]
    for title, key, number in (
        ("self", "self_{}_s", seconds),
        ("p50", "p50_{}_s", seconds),
        ("p95", "p95_{}_s", seconds),
        ("count", "count_{}", whole),
    ):
        columns += [Column(f"{title} {side.upper()}", key.format(side), number) for side in "ab"]
    print_table("", columns, result["stages"])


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
    with opened(Path(path), run, steps, task) as found:
        rows = found.sql(query)
    if as_json:
        return print_json(rows)
    if rows:
        print_table("", [Column(key, key) for key in rows[0]], rows[:_MOST_SQL_ROWS])
    cut = f"; the first {_MOST_SQL_ROWS} are shown, and --json has all" if len(rows) > _MOST_SQL_ROWS else ""
    say(counted(len(rows), "row") + cut)


def _split(text: str) -> tuple[Path, str | None]:
    match = re.fullmatch(r"(.+)@([\d:.-]+)", text)
    return (Path(match[1]), match[2]) if match and not exists(text) else (Path(text), None)
