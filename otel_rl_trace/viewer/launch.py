"""Starts the viewer in a process of its own, which takes no GIL from the trainer and outlives its hangs."""

import errno
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from otel_rl_exporters.guard import warn_once
from otel_rl_trace.config import environment
from otel_rl_trace.config.settings import (
    TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH,
    TraceConfig,
    TraceViewerScope,
)
from otel_rl_trace.viewer.settings import Settings, listen

_PATIENCE_S = 3.0


class ViewerHandle:
    """A running viewer, at `url`. As a context manager, it is closed at the end of the block."""

    def __init__(self, url: str, process: "subprocess.Popen[bytes]") -> None:
        self.url = url
        self.process = process

    def close(self) -> None:
        """End its process, and wait for that."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_PATIENCE_S)
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "ViewerHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def start_trace_viewer(
    trace_dir: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    refresh_interval_s: float = 1.0,
    scope: TraceViewerScope = TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH,
    run: str | None = None,
    trace_url: str | None = None,
) -> ViewerHandle:
    """Serve `trace_dir` until `close()`, or until this process ends. For a taken port it takes a free one."""
    TraceConfig(  # checks them
        viewer_port=port,
        viewer_refresh_interval_s=refresh_interval_s,
        viewer_scope=scope,
        viewer_trace_url=trace_url,
    )
    settings = Settings(
        os.path.abspath(Path(trace_dir).expanduser()), scope, refresh_interval_s, run, trace_url
    )
    try:
        listener, url = listen(settings, host, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        listener, url = listen(settings, host, 0)
        warn_once(f"port {port} is taken, so the viewer uses port {listener.getsockname()[1]}.")
    # The socket is already listening, so the URL works at once. The token goes by pipe, out of sight of `ps`.
    with listener:
        process = subprocess.Popen(
            [sys.executable, "-m", "otel_rl_trace.viewer.server", str(listener.fileno()), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=os.environ | environment.OFF,
            start_new_session=True,
        )
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(msgspec.json.encode(settings))
    return ViewerHandle(url, process)
