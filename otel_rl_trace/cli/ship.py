"""`otel-rl-trace ship`."""

import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from otel_rl_exporters.otlp import Answer, Destination, Protocol, find_destination
from otel_rl_trace.analysis import InputError, Run
from otel_rl_trace.analysis.ingest.storage import Storage, storage_at
from otel_rl_trace.analysis.results.phrases import count_of
from otel_rl_trace.cli.options import (
    DEFAULT_LOCATION,
    FINDING,
    FOLLOW_INTERVAL_S,
    AsJson,
    Location,
    RunId,
    Steps,
    Task,
    amount,
    opened,
)
from otel_rl_trace.cli.output import print_json, say
from otel_rl_trace.config import environment
from otel_rl_trace.transfer.ledger import find_ledger
from otel_rl_trace.transfer.ship import Policy, Shipment, Shipper


def ship(
    path: Location = DEFAULT_LOCATION,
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
    storage = storage_at(path)
    if follow:
        _wait_for_data(storage)
    with (
        opened(path, run, steps, task) as found,
        closing(_shipper(storage, destination, policy, state)) as shipper,
    ):
        total = shipper.ship(found.model)
        if total.headers_changed:
            _tell_of_other_headers(total)
        try:
            while follow and not found.model.liveness.over:
                total = _ship_more(shipper, found, total)
        except KeyboardInterrupt:
            pass
    if as_json:
        print_json(total)
    else:
        _print_shipment(total, destination)
    if total.undelivered or total.rejected:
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
    known_protocol = protocols.get(protocol, config.otlp_protocol)
    destination = find_destination(endpoint or config.otlp_endpoint, known_protocol, config.plain_headers())
    if destination is None:
        raise InputError("give --endpoint, or set OTEL_EXPORTER_OTLP_ENDPOINT")
    return destination


def _shipper(storage: Storage, destination: Destination, policy: Policy, state: Path | None) -> Shipper:
    ledger = state or find_ledger(storage, destination, policy.shift_to_now)
    return Shipper(destination, ledger, policy, on_retry=_tell_of_pause)


def _tell_of_pause(answer: Answer, wait_s: float) -> None:
    if answer.pause_s > 0:
        say(f"Waiting, as the collector asks ({answer.reason}).", stderr=True)


def _tell_of_other_headers(total: Shipment) -> None:
    say(
        f"Left out {count_of(total.already_sent, 'span')} that may have gone out with other headers or "
        "credentials. After a new token, that is right. For another tenant, give --state a new file.",
        "yellow",
        stderr=True,
    )


def _wait_for_data(storage: Storage) -> None:
    said = False
    while not any(shard.size for shard in storage.shards()):
        if not said:
            say(f"Waiting for trace files in {storage.location}.", stderr=True)
            said = True
        time.sleep(FOLLOW_INTERVAL_S)


def _ship_more(shipper: Shipper, found: Run, before: Shipment) -> Shipment:
    """One more round of `--follow`. Returns the totals so far."""
    time.sleep(FOLLOW_INTERVAL_S)
    found.refresh(forget=not before.undelivered)
    now = shipper.ship(found.model)
    if now.reason and not before.reason:
        say(f"The collector is not taking spans ({now.reason}); trying again.", stderr=True)
    if now.rejected and not before.rejected:
        say(f"The collector is rejecting spans: {now.rejection}", stderr=True)
    if not before.undelivered:
        now.unfinished += before.unfinished
        now.markers += before.markers
    now.sent += before.sent
    now.rejected += before.rejected
    now.rejection = now.rejection or before.rejection
    now.already_sent = before.already_sent
    now.headers_changed = before.headers_changed
    return now


def _print_shipment(total: Shipment, destination: Destination) -> None:
    say(f"Sent {count_of(total.sent, 'span')} to {destination}.")
    remarks = {
        "had been sent before": total.already_sent,
        "of those were rejected then; --state with a new file sends all again": total.rejected_before,
        "were left out by --keep-share": total.sampled_out,
        "never ended, and are marked unfinished": 0 if total.undelivered else total.unfinished,
        "are markers for stuck rollouts": 0 if total.undelivered else total.markers,
        "may still end, and are held back; --run-is-over sends them": total.still_open,
    }
    for remark, count in remarks.items():
        if count:
            say(f"{count:,} {remark}.")
    if total.rejected:
        rejected = count_of(total.rejected, "span")
        say(f"{rejected} rejected by the collector: {total.rejection}", "bold red", stderr=True)
    if total.undelivered:
        say(f"{count_of(total.undelivered, 'span')} not delivered: {total.reason}", "bold red", stderr=True)
