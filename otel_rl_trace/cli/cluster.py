"""`collect` and `doctor`."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.results.phrases import seconds, size, whole
from otel_rl_trace.cli.options import FINDING, FOLLOW_INTERVAL_S, AsJson, writable_folder
from otel_rl_trace.cli.output import Column, print_json, print_notes, print_table, say
from otel_rl_trace.cluster import doctor as checks
from otel_rl_trace.cluster.collect import collector
from otel_rl_trace.cluster.nodes import connected, nodes
from otel_rl_trace.integrations import attach
from otel_rl_trace.tracing import environment

Address = Annotated[
    str | None, typer.Option(help="The Ray cluster. By default RAY_ADDRESS, else the one on this host.")
]


def collect(
    source: Annotated[
        str | None, typer.Argument(help="The trace folder on the nodes. By default OTEL_RL_TRACE_OUTPUT_DIR.")
    ] = None,
    output_dir: Annotated[
        Path, typer.Option("--output-dir", "-o", help="The folder to bring them to.")
    ] = Path("collected"),
    address: Address = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until interrupted.")] = False,
    as_json: AsJson = False,
) -> None:
    """Bring every node's trace files to one folder, through Ray. Run again, it fetches only what is new."""
    folder = environment.resolve(None, source).output_dir
    if folder is None:
        raise InputError("give the trace folder on the nodes, or set OTEL_RL_TRACE_OUTPUT_DIR")
    with collector(str(folder), writable_folder(output_dir)) as collecting, connected(address):
        rows = collecting.collect()
        told: set[str] = set()
        with suppress(KeyboardInterrupt):
            while follow:
                for row in rows:
                    if row["problem"] and row["node"] not in told:
                        told.add(row["node"])
                        say(f"Could not reach {row['node']}: {row['problem']}", stderr=True)
                time.sleep(FOLLOW_INTERVAL_S)
                rows = collecting.collect()
    if as_json:
        print_json({"nodes": rows, "unreachable": [row["node"] for row in rows if row["problem"]]})
    else:
        columns = [
            Column("node", "node"),
            Column("shards", "shards", whole),
            Column("fetched", "bytes", size),
        ]
        columns += [
            Column("clock ahead by", "clock_offset_s", seconds),
            Column("could not be reached", "problem"),
        ]
        print_table(f"From {folder} to {output_dir}", columns, rows)
    if any(row["problem"] for row in rows):
        raise typer.Exit(FINDING)


def doctor(
    address: Address = None,
    local: Annotated[bool, typer.Option("--local", help="Check this host alone.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the effective config, and check from every node that tracing would work."""
    config = environment.resolve(None)
    result = {"config": checks.settings(config), "functions": attach.status(import_modules=True)}
    notes = []
    with ExitStack() as stack:
        try:
            cluster = None if local else (stack.enter_context(connected(address)), nodes())[1]
        except InputError:
            if address is not None:
                raise
            cluster, notes = None, ["No Ray cluster was found, so only this host was checked."]
        result |= checks.examine(config, cluster)
    result["problems"] += checks.function_problems(result["functions"])
    if as_json:
        print_json(result)
    else:
        print_table("Config", [Column(key, key) for key in ("setting", "value", "source")], result["config"])
        columns = [
            Column("node", "node"),
            Column("version", "version"),
            Column("free MiB", "free_mb", whole),
            Column("folder shared", "shared"),
        ]
        print_table(
            "Nodes",
            columns,
            (dict.fromkeys(("version", "free_mb", "shared")) | row for row in result["nodes"]),
        )
        if result["functions"]:
            columns = [Column(key, key) for key in ("name", "stage", "state", "detail")]
            print_table("Named functions", columns, result["functions"])
        print_notes([*notes, *map(str, result["notes"])])
        say()
        for problem in result["problems"]:
            say(problem["finding"], "bold red")
            say(f"  {problem['mend']}")
        if not result["problems"]:
            say("No problem found.")
    if result["problems"]:
        raise typer.Exit(FINDING)
