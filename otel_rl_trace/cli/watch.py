"""`otel-rl-trace watch`."""

import io
import json
import os
import re
import signal
import threading
import time
from contextlib import closing, redirect_stdout, suppress
from functools import partial
from typing import Annotated

import typer

from otel_rl_exporters.format.values import describe_error
from otel_rl_trace.analysis.errors import is_interrupted_query
from otel_rl_trace.analysis.results import Data
from otel_rl_trace.analysis.results.phrases import brief
from otel_rl_trace.analysis.results.stuck import Stuck
from otel_rl_trace.cli import tree
from otel_rl_trace.cli.options import DEFAULT_LOCATION, Location, RunId, amount
from otel_rl_trace.cli.output import say
from otel_rl_trace.cli.stuck import print_stuck
from otel_rl_trace.watch.notices import in_words
from otel_rl_trace.watch.options import STUCK, Options
from otel_rl_trace.watch.watchdog import Uptime, Verdict

SHORTEST_REST_S = 1.5
_LONGEST_REST_S = 5.0  # so that a hang is announced within 10 s
_REST = 4  # times as long as a look took
_PATH = re.compile(r"(?:Watching|The evidence is in) (.+)")  # which may have spaces
_STYLES = {"critical": "bold red", "warning": "bold yellow"}

Webhooks = Annotated[
    list[str] | None, typer.Option("--webhook", metavar="URL", help="Post each alert here, as JSON.")
]
Commands = Annotated[
    list[str] | None,
    typer.Option("--on-alert", metavar="COMMAND", help="Run this for each alert, with its JSON on stdin."),
]
MetricsPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="Serve /metrics for Prometheus. 0 takes a free port.")
]
MetricsHost = Annotated[str, typer.Option(help="The address to serve them on.")]
EvidenceDir = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="For a critical alert's evidence. [default: evidence, by the traces]"),
]


def watch(
    path: Location = DEFAULT_LOCATION,
    webhooks: Webhooks = None,
    commands: Commands = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    otlp_endpoint: Annotated[
        str | None, typer.Option(help="Send the metrics here. By default OTEL_EXPORTER_OTLP_ENDPOINT.")
    ] = None,
    fail_after: Annotated[
        float | None,
        amount(f"Save the evidence and exit {STUCK} once the job is stuck for this many seconds."),
    ] = None,
    evidence_dir: EvidenceDir = None,
    state: Annotated[
        str | None, typer.Option(metavar="PATH", help="The file that remembers what was announced.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Look once, deliver what is new, and exit.")] = False,
    run: RunId = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each alert as a line of JSON.")] = False,
) -> None:
    """Follow a folder: announce each diagnosis as it starts and clears, and give metrics."""
    options = Options(
        location=path,
        run=run,
        webhooks=webhooks or [],
        commands=commands or [],
        metrics_host=metrics_host,
        metrics_port=metrics_port,
        otlp_endpoint=otlp_endpoint,
        fail_after_s=fail_after,
        evidence_dir=evidence_dir,
        state_file=state,
    )
    ending = threading.Event()
    if once:
        ending.set()
    if keep_watch(options, ending, as_json=as_json):
        raise typer.Exit(STUCK)


def keep_watch(
    options: Options, ending: threading.Event, *, as_json: bool = False, uptime: Uptime | None = None
) -> Verdict | None:
    """Until the job is stuck, a signal comes, or one more look after `ending` is set."""
    from otel_rl_trace.watch.watcher import Watcher

    in_jobs_log = options.launch is not None
    tell = partial(_say, prefix=in_jobs_log, stderr=True)
    show = _print_line if as_json else partial(_show, in_jobs_log=in_jobs_log)
    trouble = None
    with closing(Watcher(options, show, tell, _describe, uptime)) as watcher, suppress(KeyboardInterrupt):
        if not ending.is_set():
            if not in_jobs_log:
                signal.signal(signal.SIGTERM, signal.default_int_handler)
            tell(f"Watching {watcher.location}")
        while True:
            began = time.monotonic()
            is_last = ending.is_set()
            try:
                if verdict := watcher.look(is_last=is_last):
                    return verdict
                trouble = None
            except Exception as error:  # nobody is there to start us again
                if is_interrupted_query(error):
                    break
                if is_last and not in_jobs_log:
                    raise
                if trouble != (trouble := brief(describe_error(error), 300)):
                    tell(f"Could not look at the files, and will try again: {trouble}")
            if is_last:
                break
            rest_s = min(max(_REST * (time.monotonic() - began), SHORTEST_REST_S), _LONGEST_REST_S)
            _rest(ending, rest_s, under_run=in_jobs_log)
    return None


def _rest(ending: threading.Event, seconds: float, *, under_run: bool) -> None:
    began = time.monotonic()
    ending.wait(seconds)
    # We have a session of our own, so Ctrl-Z or a signal to the job's group does not stop us with it.
    while under_run and tree.is_stopped(os.getppid()) and not ending.is_set():
        ending.wait(SHORTEST_REST_S)
    # We were suspended, and so may the job have been. Its processes need a moment to be heard again.
    if time.monotonic() - began > seconds + SHORTEST_REST_S:
        ending.wait(SHORTEST_REST_S)


def _show(notice: Data, in_jobs_log: bool) -> None:
    headline, *rest = in_words(notice)
    style = "green" if notice["state"] == "cleared" else _STYLES[notice["severity"]]
    _say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {headline}", style, prefix=in_jobs_log, stderr=in_jobs_log)
    for line in rest:
        _say(f"  {line}", prefix=in_jobs_log, stderr=in_jobs_log)


def _say(text: str, style: str = "", *, prefix: bool, stderr: bool) -> None:
    """A terminal that has hung up must not stop the webhooks."""
    with suppress(OSError, SystemExit):
        say(text, style, stderr=stderr, keep=_PATH.findall(text), prefix="otel-rl-trace: " * prefix)


def _print_line(notice: Data) -> None:
    with suppress(OSError):
        print(json.dumps(notice), flush=True)


def _describe(answer: Stuck) -> str:
    with redirect_stdout(io.StringIO()) as text:
        print_stuck(answer)
    return text.getvalue()
