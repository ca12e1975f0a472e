"""`otel-rl-trace compact`."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Annotated

import typer

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.ingest.storage import is_url
from otel_rl_trace.analysis.results.phrases import count_of, size, times
from otel_rl_trace.cli.cluster import Address
from otel_rl_trace.cli.options import DEFAULT_LOCATION, FINDING, AsJson
from otel_rl_trace.cli.output import print_json, say
from otel_rl_trace.cluster.nodes import connected
from otel_rl_trace.transfer.archive.compact import Compacted, Compactor, Request
from otel_rl_trace.transfer.archive.on_ray import OnNodes
from otel_rl_trace.transfer.archive.places import place_at

FOLLOW_INTERVAL_S = 5.0
_MOST_LISTED = 20


def compact(
    to: Annotated[str, typer.Option(help="The archive: a folder, which may be the same one, or a URL.")],
    path: Annotated[str, typer.Argument(help="A folder of trace files, or a URL.")] = DEFAULT_LOCATION,
    remove: Annotated[
        bool, typer.Option("--remove", help="Delete each finished file once its copy has been read back.")
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on until every process of the job has ended.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="The job is over, so also take the files that could still grow.")
    ] = False,
    on_ray: Annotated[
        bool, typer.Option("--ray", help="Do the work on each node of a Ray cluster, for its own folder.")
    ] = False,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Turn finished files into Parquet, which every command reads. Run again, it does only what is new."""
    if follow and everything:
        raise InputError("--all is for a job that is over, and --follow for one that runs")
    if address is not None and not on_ray:
        raise InputError("--address needs --ray")
    if on_ray and is_url(path):
        raise InputError("--ray compacts a folder on each node, not a URL")
    if not to.strip():
        raise InputError("--to needs a folder or a URL")
    request = Request(place_at(path).location, place_at(to).location, remove, everything)
    total = Compacted()
    with ExitStack() as stack:
        compactor = stack.enter_context(closing(Compactor(request)))
        if on_ray:
            stack.enter_context(connected(address))

        def one_pass() -> None:
            done = Compacted()
            try:
                if on_ray:
                    done = OnNodes(request).compact()
                else:
                    due, done.unfinished = compactor.due()
                    compactor.compact(due, done)
            finally:
                _add(total, done)
            if (done.shards or not follow) and (trouble := compactor.summarise()):
                say(f"The archive is whole, but has no summary to speed questions up: {trouble}", stderr=True)

        if follow:
            _follow(one_pass, total)
        else:
            one_pass()
    if as_json:
        print_json(total)
    else:
        _print_compacted(total, request)
    if total.problems:
        raise typer.Exit(FINDING)


def _add(total: Compacted, done: Compacted) -> None:
    """What is still unfinished, already there or at fault is counted anew in each pass."""
    total.unfinished = total.kept = total.awaiting_upload = 0
    total.problems = []
    total.already_there = 0
    done.already_there = max(done.already_there - total.shards, 0)
    total.add(done)


def _follow(one_pass: Callable[[], None], total: Compacted) -> None:
    trouble = None
    with suppress(KeyboardInterrupt):
        while True:
            try:
                one_pass()
            except InputError as error:
                if trouble != (trouble := str(error)):
                    say(f"Will try again: {trouble}", stderr=True)
            else:
                is_waiting = total.unfinished or total.awaiting_upload
                if (
                    total.shards or total.already_there or total.problems or total.removed
                ) and not is_waiting:
                    return
            time.sleep(FOLLOW_INTERVAL_S)


def _print_compacted(total: Compacted, request: Request) -> None:
    sentence = f"Compacted {count_of(total.shards, 'file')} into {request.destination}"
    if total.shards:
        ratio = times(total.bytes / total.archive_bytes)
        sentence += f": {size(total.bytes)} became {size(total.archive_bytes)}, a ratio of {ratio}"
    say(f"{sentence}.", keep=[request.destination])
    hint = "" if request.unfinished_too else ". If it is over, --all removes them"
    remarks = {
        "had been compacted before": total.already_there,
        "were read back, and removed": total.removed,
        "may still grow, and were left. If the job is over, --all takes them": total.unfinished,
        "were copied but not removed, as their lines have not reached archive_url yet": total.awaiting_upload,
        f"were copied but not removed, as the job may still need them{hint}": total.kept,
    }
    for remark, count in remarks.items():
        if count:
            say(f"{count:,} {remark}.")
    for problem in total.problems[:_MOST_LISTED]:
        text = f"Left as it is: {problem.file}: {problem.reason}"
        say(text, "bold red", stderr=True, keep=[problem.file])
    if more := len(total.problems[_MOST_LISTED:]):
        say(f"{more:,} more are in --json.", stderr=True)
