"""Tracing and its viewer for the length of a training run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otel_rl_exporters import guard
from otel_rl_trace.config import environment
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.tracing.runtime import close_trace
from otel_rl_trace.viewer.launch import ViewerHandle, start_trace_viewer
from otel_rl_trace.xtuner.current import configure_trace
from otel_rl_trace.xtuner.recorder import Recorder


@dataclass
class TracingSession:
    """What `tracing_session` started."""

    recorder: Recorder
    output_dir: Path | None = None
    viewer: ViewerHandle | None = None


@contextmanager
def tracing_session(
    config: TraceConfig | None = None,
    *,
    experiment_dir: str | os.PathLike[str] | None = None,
    rank: int = 0,
    logger: Any = None,
) -> Iterator[TracingSession]:
    """Start tracing, and on rank 0 the viewer, and close both afterwards, also on failure.

    With no folder configured, the files go to `producer_trace` in `experiment_dir`.
    """
    folder = None
    has_folder = (config and config.output_dir) or environment.read("output_dir")
    if experiment_dir is not None and not has_folder:
        folder = Path(experiment_dir) / "producer_trace"
    session = TracingSession(configure_trace(config, output_dir=folder))
    with ExitStack() as closing:
        closing.callback(close_trace)
        pipeline = session.recorder.pipeline
        if pipeline is not None and pipeline.writer is not None:
            session.output_dir = pipeline.writer.folder
            with suppress(OSError):  # the writer warns of this, and tries again
                session.output_dir.mkdir(parents=True, exist_ok=True)
            if rank == 0 and pipeline.config.viewer_enabled:
                with guard.Guard("starting the viewer"):
                    session.viewer = closing.enter_context(_viewer(session.output_dir, pipeline.config))
                    # With no logger of theirs, at a level that Python shows by default.
                    log = guard.logger.warning if logger is None else logger.info
                    log(f"Producer Trace Viewer: {session.viewer.url}")
        yield session


def _viewer(folder: Path, config: TraceConfig) -> ViewerHandle:
    return start_trace_viewer(
        folder,
        host=config.viewer_host,
        port=config.viewer_port,
        refresh_interval_s=config.viewer_refresh_interval_s,
        scope=config.viewer_scope,
        trace_url=config.viewer_trace_url,
    )
