"""`otel-rl-trace ship`."""

import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from otel_rl_exporters.otlp import Destination, Protocol, find_destination
from otel_rl_trace.analysis import InputError, Run
from otel_rl_trace.analysis.results.phrases import count_of as counted
from otel_rl_trace.analysis.ship import Policy, Shipment, Shipper, ledger_path
from otel_rl_trace.cli.options import (
    DEFAULT_FOLDER,
    FINDING,
    FOLLOW_INTERVAL_S,
    AsJson,
    RunId,
    Steps,
    Task,
    TracePath,
    amount,
    opened,
)
from otel_rl_trace.cli.output import print_json, say
from otel_rl_trace.tracing import environment


def ship(
    path: TracePath = DEFAULT_FOLDER,
    endpoint: Annotated[str | None, typer.Option(help="By default OTEL_EXPORTER_OTLP_ENDPOINT.")] = None,
    protocol: Annotated[str | None, typer.Option(help="grpc or http/protobuf.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on sending until the run ends.")] = False,
    keep_share: Annotated[
        float, amount("Send every failed, slow and stuck group, and this share of the rest.", most=1)
    ] = 1.0,
    slow_after: Annotated[
        float | None, amount("Seconds that make a rollout slow. By default the 99th percentile.")
    ] = None,
    stuck_after: Annotated[
        float, amount("Seconds after which a stuck rollout gets a marker span.")
    ] = Policy.stuck_after_s,
    run_is_over: Annotated[
        bool, typer.Option("--run-is-over", help="Send open spans as unfinished now.")
    ] = False,
    shift_to_now: Annotated[
        bool, typer.Option("--shift-to-now", help="Move all times so that the run ends now.")
    ] = False,
    state: Annotated[Path | None, typer.Option(help="The file that remembers what was sent.")] = None,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """Send trace files over OTLP. Run again, it sends only what is new."""
    destination = _destination(endpoint, protocol)
    policy = Policy(keep_share, slow_after, stuck_after, run_is_over, shift_to_now)
    if follow:
        _wait_for_data(path)
    with (
        opened(path, run, steps, task) as found,
        closing(Shipper(destination, state or ledger_path(path, destination, policy), policy)) as shipper,
    ):
        total = shipper.ship(found.frame)
        try:
            while follow and not found.frame.liveness.over:
                total = _ship_more(shipper, found, total)
        except KeyboardInterrupt:
            pass
    if as_json:
        print_json(asdict(total))
    else:
        _print_shipment(total, destination)
    if total.undelivered:
        raise typer.Exit(FINDING)


def _destination(endpoint: str | None, protocol: str | None) -> Destination:
    protocols: dict[str | None, Protocol] = {
        "grpc": "grpc",
        "http/protobuf": "http/protobuf",
        "http": "http/protobuf",
    }
    if protocol is not None and protocol not in protocols:
        raise InputError(f"--protocol must be grpc or http/protobuf, not {protocol!r}")
    config = environment.resolve(None)
    chosen = protocols.get(protocol, config.otlp_protocol)
    destination = find_destination(endpoint or config.otlp_endpoint, chosen, config.plain_headers())
    if destination is None:
        raise InputError("give --endpoint, or set OTEL_EXPORTER_OTLP_ENDPOINT")
    return destination


def _wait_for_data(path: Path) -> None:
    said = False
    while path.is_dir() and not any(file.stat().st_size for file in path.rglob("*_trace_*.jsonl*")):
        if not said:
            say(f"Waiting for trace files in {path}.", stderr=True)
            said = True
        time.sleep(FOLLOW_INTERVAL_S)


def _ship_more(shipper: Shipper, found: Run, before: Shipment) -> Shipment:
    time.sleep(FOLLOW_INTERVAL_S)
    found.refresh(forget=not before.undelivered)
    now = shipper.ship(found.frame)
    if now.reason and not before.reason:
        say(f"The collector is not taking spans ({now.reason}); trying again.", stderr=True)
    if not before.undelivered:
        now.unfinished, now.markers = now.unfinished + before.unfinished, now.markers + before.markers
    now.sent, now.already_sent = now.sent + before.sent, before.already_sent
    return now


def _print_shipment(total: Shipment, destination: Destination) -> None:
    say(f"Sent {counted(total.sent, 'span')} to {destination}.")
    remarks = {
        "had been sent before": total.already_sent,
        "were left out by --keep-share": total.sampled_out,
        "never ended, and are marked unfinished": 0 if total.undelivered else total.unfinished,
        "are markers for stuck rollouts": 0 if total.undelivered else total.markers,
        "may still end, and are held back; --run-is-over sends them": total.still_open,
    }
    for remark, count in remarks.items():
        if count:
            say(f"{count:,} {remark}.")
    if total.undelivered:
        say(f"{counted(total.undelivered, 'span')} not delivered: {total.reason}", "bold red", stderr=True)
