"""`import`, `export` and `ship`: traces on their way in and out."""

import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, get_args

import typer

from otel_rl_exporters.otlp import Destination, Protocol, find_destination
from otel_rl_trace.analysis import InputError, Run
from otel_rl_trace.analysis import export as exporting
from otel_rl_trace.analysis.ship import Policy, Shipment, Shipper, ledger_path
from otel_rl_trace.analysis.words import counted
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
    writable_folder,
)
from otel_rl_trace.cli.output import print_json, say
from otel_rl_trace.importing.importer import DEFAULT_RUN_ID, import_logs
from otel_rl_trace.tracing import environment

_FOLLOW_INTERVAL_S = 1.0


def import_(
    logs: Annotated[
        list[Path], typer.Argument(help="Logs with MX_REFIT_TIMING lines, or Ray Train's export events.")
    ],
    output_dir: Annotated[Path, typer.Option(help="The trace folder to add to.")] = DEFAULT_FOLDER,
    run_id: Annotated[str, typer.Option(help="The run to file them under.")] = DEFAULT_RUN_ID,
    as_json: AsJson = False,
) -> None:
    """Turn existing logs into spans. Importing twice adds nothing."""
    result = import_logs(logs, writable_folder(output_dir), run_id)
    if as_json:
        return print_json(result)
    say(
        f"Read {counted(result['read'], 'record')}: {result['added']:,} added to {output_dir}, "
        f"{result['already_there']:,} already there. Skipped {result['skipped']:,}."
    )
    if (train := result["train"])["events"]:
        say(
            f"Read {counted(train['events'], 'Ray Train event')}: "
            f"{counted(train['spans'], 'run or attempt', 'runs and attempts')} "
            f"added, {train['never_ended']:,} that never ended."
        )
    for problem in result["problems"]:
        say(f"  {problem['file']}:{problem['line']}: {problem['reason']}")
    if result["hidden_by_ray"]:
        say(
            f"Ray's log deduplication hid ranks: about {counted(result['hidden_by_ray'], 'record')}, marked "
            "[repeated Nx across cluster]. Set RAY_DEDUP_LOGS=0, or import the workers' own log files."
        )
    if result["time_estimated"]:
        say(
            f"The time of day was estimated for {counted(result['time_estimated'], 'record')} with no "
            f"timestamp; durations are exact."
        )


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    path: TracePath = DEFAULT_FOLDER,
    kind: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="perfetto (.json), otlp-json (.jsonl), parquet or csv; by default from the file's name.",
        ),
    ] = None,
    run: RunId = None,
    steps: Steps = None,
    task: Task = None,
    as_json: AsJson = False,
) -> None:
    """Write the spans for Perfetto, as OTLP JSON lines, as Parquet or as CSV."""
    formats: dict[str, exporting.Format] = {name: name for name in get_args(exporting.Format)} | {
        "chrome": "perfetto",
        "otlp": "otlp-json",
    }
    chosen = exporting.BY_SUFFIX.get(output.suffix.lower()) if kind is None else formats.get(kind)
    if chosen is None:
        raise InputError(f"give --format as one of {', '.join(get_args(exporting.Format))}")
    with opened(path, run, steps, task) as found:
        count = exporting.export(found.frame, output, chosen)
    if as_json:
        return print_json({"spans": count, "output": output, "format": chosen})
    say(
        f"Wrote {counted(count, 'span')} to {output}"
        + (". Open it in Perfetto's UI." if chosen == "perfetto" else ".")
    )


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
        time.sleep(_FOLLOW_INTERVAL_S)


def _ship_more(shipper: Shipper, found: Run, before: Shipment) -> Shipment:
    time.sleep(_FOLLOW_INTERVAL_S)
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
