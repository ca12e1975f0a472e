"""`otel-rl-trace view`."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.ingest.storage import Storage, is_url, storage_at
from otel_rl_trace.analysis.results.phrases import size
from otel_rl_trace.cli.options import DEFAULT_LOCATION, Location, RunId, amount
from otel_rl_trace.cli.output import console, say
from otel_rl_trace.config import environment
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.transfer.export import replacing
from otel_rl_trace.viewer.settings import Settings, listen

_PROGRESS_INTERVAL_S = 5.0


def view(
    path: Location = DEFAULT_LOCATION,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write one HTML file instead of serving.")
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Serve a live page, which is the default.")] = False,
    host: Annotated[
        str | None, typer.Option(help="By default 127.0.0.1. Any other address gets a token.")
    ] = None,
    port: Annotated[int | None, typer.Option(help="By default a free one.")] = None,
    refresh_interval: Annotated[float | None, typer.Option(help="Seconds between refreshes.")] = None,
    scope: Annotated[str | None, typer.Option(help="latest-produce-batch or all.")] = None,
    trace_url: Annotated[
        str | None, typer.Option(help="Jaeger's address, or any URL with {trace_id} in it.")
    ] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A proxy's host name to accept.")] = None,
    run: RunId = None,
    recent: Annotated[
        bool, typer.Option("--recent", help="Of a long run, read only the latest steps and what is open.")
    ] = False,
    time_limit: Annotated[
        float | None, amount("With --output, add no more steps or rollouts after this many seconds.")
    ] = None,
) -> None:
    """See a run in the browser, live or as one file."""
    given = {
        "host": host,
        "port": port,
        "refresh_interval_s": refresh_interval,
        "scope": scope,
        "trace_url": trace_url,
    }
    try:
        config = environment.resolve(
            TraceConfig.model_validate(
                {f"viewer_{key}": value for key, value in given.items() if value is not None}
            )
        )
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).removeprefix("viewer_").removesuffix("_s").replace("_", "-")
        raise InputError(f"--{flag}: {problem['msg']}") from None
    storage = storage_at(path)
    is_to_come = output is None and not is_url(path) and not os.path.lexists(storage.location)
    if not is_to_come:
        list(storage.shards())  # say at once what is wrong with it
    settings = Settings(
        storage.location,
        config.viewer_scope,
        config.viewer_refresh_interval_s,
        run,
        config.viewer_trace_url,
    )
    settings.recent = recent
    settings.allowed_hosts = tuple(name.lower() for name in allow_host or ())
    if output is not None:
        _write(settings, output, storage, math.inf if time_limit is None else time_limit)
    if output is None or serve:
        _serve(settings, config.viewer_host, config.viewer_port, is_to_come=is_to_come)


def _write(settings: Settings, output: Path, storage: Storage, time_limit_s: float) -> None:
    from otel_rl_trace.viewer.page import render
    from otel_rl_trace.viewer.snapshot import snapshot
    from otel_rl_trace.viewer.views import Views

    with closing(Views(settings)) as views, _progress() as progress:
        if empty := views.get("now").get("empty"):
            raise InputError(empty)
        taken = snapshot(views, time_limit_s, progress)
    with replacing(output, storage) as partial:
        partial.write_text(render(settings, taken), encoding="utf-8")
    say(f"Wrote {output} ({size(output.stat().st_size)}). {taken['left_out']}")


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """On standard error: a spinner on a terminal, and elsewhere a line now and then."""
    errors = console(stderr=True)
    said_s = time.monotonic()

    def show(done: str) -> None:
        nonlocal said_s
        spinner.update(f"Writing the page: {done}")
        if not errors.is_terminal and time.monotonic() - said_s >= _PROGRESS_INTERVAL_S:
            said_s = time.monotonic()
            say(f"Writing the page: {done}.", stderr=True)

    with errors.status("Reading the trace") as spinner:
        yield show


def _serve(settings: Settings, host: str, port: int, *, is_to_come: bool) -> None:
    from otel_rl_trace.viewer.server import serve

    try:
        listener, url = listen(settings, host, port)
    except OSError as error:
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    say(f"Producer Trace Viewer: {url}")
    if is_to_come:
        waiting = f"{settings.path} does not exist yet. The page fills in once a job writes there."
        say(waiting, stderr=True, keep=[settings.path])
    serve(settings, listener)
