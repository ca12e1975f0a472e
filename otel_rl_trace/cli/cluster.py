"""`collect` and `doctor`."""

import time
from contextlib import ExitStack, suppress
from operator import itemgetter
from pathlib import Path
from typing import Annotated

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.results.phrases import seconds, size, whole
from otel_rl_trace.cli.options import FINDING, FOLLOW_INTERVAL_S, AsJson, writable_folder
from otel_rl_trace.cli.output import Column, print_json, print_notes, print_table, say
from otel_rl_trace.cluster.doctor import Checkup, examine
from otel_rl_trace.cluster.nodes import connected, nodes
from otel_rl_trace.config import environment
from otel_rl_trace.integrations import functions, installed
from otel_rl_trace.transfer.collect import Collected, Collector, collector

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
        collected = collecting.collect()
        if follow:
            collected = _follow(collecting, collected)
    unreachable = [each.node for each in collected if each.problem]
    if as_json:
        print_json({"nodes": collected, "unreachable": unreachable})
    else:
        columns = [
            Column("node", "node"),
            Column("files", "shards", whole),
            Column("fetched", "bytes", size),
            Column("clock ahead by", "clock_offset_s", seconds),
            Column("could not be reached", "problem"),
        ]
        print_table(f"From {folder} to {output_dir}", columns, collected)
    if unreachable:
        raise typer.Exit(FINDING)


def _follow(collecting: Collector, collected: list[Collected]) -> list[Collected]:
    """Collect until interrupted, and return the last whole pass."""
    told: set[str] = set()
    with suppress(KeyboardInterrupt):
        while True:
            for each in collected:
                if each.problem and each.node not in told:
                    told.add(each.node)
                    say(f"Could not reach {each.node}: {each.problem}", stderr=True)
            time.sleep(FOLLOW_INTERVAL_S)
            collected = collecting.collect()
    return collected


def doctor(
    address: Address = None,
    local: Annotated[bool, typer.Option("--local", help="Check this host alone.")] = False,
    framework: Annotated[
        str | None,
        typer.Option(
            help="Import this framework, such as verl, and check each function that we trace in it."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the effective config, and check from every node that tracing would work."""
    config = environment.resolve(None)
    named_functions = functions.status(import_modules=True)
    if framework is not None:
        rows = installed.check(framework.lower())
        if not rows:
            raise InputError(f"there is no integration for {framework}; `doctor` alone lists the frameworks")
        checked = {row["name"] for row in rows}
        named_functions = [row for row in named_functions if row["name"] not in checked] + rows
    cluster = None
    with ExitStack() as stack:
        if not local:
            try:
                stack.enter_context(connected(address))
                cluster = nodes()
            except InputError:
                if address is not None:
                    raise
        checkup = examine(config, named_functions, cluster)
    checkup.frameworks = _one_row_each(installed.frameworks())
    if as_json:
        print_json(checkup)
    else:
        if cluster is None and not local:
            checkup.notes.insert(0, "No Ray cluster was found, so only this host was checked.")
        _print_checkup(checkup)
    if checkup.problems:
        raise typer.Exit(FINDING)


def _one_row_each(frameworks: list[installed.Framework]) -> list[installed.Framework]:
    """A framework can have several integrations. The first row is of one that is installed, if any is."""
    rows: dict[str, installed.Framework] = {}
    for row in frameworks:
        if (first := rows.setdefault(row.framework, row)) is not row:
            first.hooks += row.hooks
    return list(rows.values())


def _print_checkup(checkup: Checkup) -> None:
    print_table("Config", [Column(key, key) for key in ("setting", "value", "source")], checkup.config)
    columns = [
        Column("node", lambda node: node["node"]),
        Column("version", lambda node: node.get("version")),
        Column("free MiB", lambda node: node.get("free_mb"), whole),
        Column("shares the folder", lambda node: {True: "yes", False: "no"}.get(node.get("shared"))),
    ]
    print_table("Nodes", columns, checkup.nodes)
    columns = [Column(key.replace("_", " "), key) for key in ("framework", "version", "written_for", "state")]
    legend = {"written for": "the versions that we support"}
    if any(row.state.startswith("would attach") for row in checkup.frameworks):
        legend["would attach"] = "a job that imports it would be traced"
    print_table("Frameworks on this host", columns, checkup.frameworks, legend)
    if checkup.functions:
        columns = [Column(key, itemgetter(key)) for key in ("name", "stage", "state", "detail")]
        print_table("Named functions", columns, checkup.functions)
    print_notes(checkup.notes)
    say()
    for problem in checkup.problems:
        say(problem.finding, "bold red")
        say(f"  {problem.mend}")
    if not checkup.problems:
        say("No problem found.")
