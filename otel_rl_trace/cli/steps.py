"""`steps` and `refit`."""

from typing import Annotated

import typer

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.words import percent, place, seconds, size, whole
from otel_rl_trace.cli.options import DEFAULT_FOLDER, AsJson, RunId, Steps, Task, TracePath, opened
from otel_rl_trace.cli.output import Column, print_findings, print_json, print_notes, print_table, say

Limit = Annotated[int, typer.Option(min=1, help="How many of the latest to list. --json lists all.")]


def steps(
    path: TracePath = DEFAULT_FOLDER,
    limit: Limit = 30,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """What held up each train step."""
    with opened(path, run, steps, task) as found:
        result = found.steps()
    if as_json:
        return print_json(result)
    print_findings(result["findings"])
    rows = result["steps"][-limit:]
    if rows:
        columns = [
            Column("step", "label", str),
            Column("took", "duration_s", seconds),
            Column("rollouts", "rollouts", whole),
            Column("most exposed", "top"),
            Column("slowest 5%", "tail_s", seconds),
            Column("queued", "queued_s", seconds),
            Column("generating", "generating_s", seconds),
            Column("straggler", "who"),
        ]
        print_table("Steps (queued and generating are means for one rollout)", columns, map(_step_row, rows))
        _print_path(max(rows, key=lambda row: row["duration_s"] - row["overlap_s"]))
    if touched := [row for row in result["refits"] if row["in_flight"]][-limit:]:
        columns = [Column("version", "version"), Column("took", "duration_s", seconds)]
        for key in ("in_flight", "aborted", "resumed"):
            columns += [Column(key.replace("_", " "), key, whole), Column("tokens", f"{key}_tokens", whole)]
        print_table("Rollouts around refits", columns, touched)
    print_notes(result["notes"] + _more(result["steps"], limit))


def _step_row(row: Row) -> Row:
    top = next(iter(row["exposed"].items()), None)
    return row | {
        "label": f"{row['step']}{' (open)' if row['open'] else ''}",
        "top": top and f"{top[0]} {seconds(top[1])}",
        "who": row["straggler"] and row["straggler"]["rollout"],
    }


def _print_path(row: Row) -> None:
    stages = [
        {"stage": stage, "on_path_s": row["path_totals"].get(stage), "exposed_s": row["exposed"].get(stage)}
        for stage in row["path_totals"]
        | {stage: cost for stage, cost in row["exposed"].items() if cost > 0.0005}
    ]
    columns = [
        Column("stage", "stage"),
        Column("on the path", "on_path_s", seconds),
        Column("exposed", "exposed_s", seconds),
    ]
    print_table(f"Critical path of step {row['step']}", columns, stages)
    if straggler := row["straggler"]:
        group = "" if straggler["group"] is None else f" of group {straggler['group']}"
        say(
            f"The straggler was {straggler['rollout']}{group}"
            + (f", mostly in {straggler['stage']}." if straggler["stage"] else ".")
        )
    if row["overlap_s"] > 0.001:
        say(f"Its first {seconds(row['overlap_s'])} ran under the step before, and is not counted.")


def refit(
    path: TracePath = DEFAULT_FOLDER,
    limit: Limit = 30,
    run: RunId = None,
    steps: Steps = None,
    as_json: AsJson = False,
) -> None:
    """Which rank and which stage cost each weight refit its time."""
    with opened(path, run, steps) as found:
        result = found.refits()
    if as_json:
        return print_json(result)
    print_findings(result["findings"])
    if result["versions"]:
        rate = "{:.2f}".format
        columns = [
            Column("version", "version"),
            Column("backend", "backend"),
            Column("ranks", "ranks", whole),
            Column("state", "state"),
            Column("slowest", "slowest_s", seconds),
            Column("who", "who"),
            Column("mostly in", "slowest_stage"),
            Column("bytes", "bytes", size),
            Column("GB/s", "wire_gb_per_s", rate),
            Column("attributed", "attributed_share", percent),
        ]
        if any(row["phases"] for row in result["versions"]):
            columns.append(Column("phases", "around"))
        print_table("Versions", columns, map(_version_row, result["versions"][-limit:]))
        columns = [
            Column("backend", "backend"),
            Column("start", "cold_warm"),
            Column("stage", "stage"),
            Column("cycles", "cycles", whole),
        ]
        columns += [Column(name, f"{name}_s", seconds) for name in ("p50", "p95", "max")]
        print_table(
            "Stages, over the cycles that measured them",
            [*columns, Column("GB/s", "wire_gb_per_s", rate)],
            result["stages"],
        )
    print_notes(result["notes"] + _more(result["versions"], limit))


def _version_row(row: Row) -> Row:
    rank = None if row["slowest_rank"] is None else f"rank {row['slowest_rank']}"
    trouble = [f"{row[key]} {key}" for key in ("failed", "dropped", "open") if row[key]]
    return row | {
        "who": ", ".join(filter(None, [rank, row["slowest_host"] or place({"pid": row["slowest_pid"]})]))
        or None,
        "state": ", ".join([row["cold_warm"], *trouble]),
        "around": ", ".join(f"{phase} {seconds(took_s)}" for phase, took_s in row["phases"].items()) or None,
    }


def _more(rows: list[Row], limit: int) -> list[str]:
    if len(rows) <= limit:
        return []
    return [f"{len(rows) - limit:,} earlier ones are left out; use --limit, --step or --json."]
