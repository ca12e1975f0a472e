"""Ray support, which never imports Ray. `table` lists what is wrapped, and `private` what we rely on.

This module follows the process as it joins and leaves a job.
"""

from collections.abc import Callable
from typing import Any

from otel_rl_trace.integrations.ray import drain, gpus, job, nsight, private, waits
from otel_rl_trace.tracing.pipeline import Pipeline

__all__ = ["job", "start", "stop"]

_pipeline: Pipeline | None = None


def start(pipeline: Pipeline) -> None:
    """Tracing has started, in a process that may be in a job already."""
    global _pipeline
    _pipeline = pipeline
    gpus.start()
    job.publish_ids(pipeline)
    if pipeline.sender is not None:
        pipeline.sender.backlog = drain.Lease(pipeline.sender)
    nsight.add_ranges(pipeline, private.connected_worker())


def stop(pipeline: Pipeline) -> None:
    """Tracing is stopping."""
    global _pipeline
    _pipeline = None
    gpus.stop()
    drain.wait_for_workers(pipeline)


def connect(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the function by which a process joins a job."""
    result = original(*args, **kwargs)
    waits.joined()
    if _pipeline is not None:
        gpus.start()
        job.publish_ids(_pipeline)
    return result


def disconnect(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the function by which it leaves, also where a driver has made no span and so has no pipeline."""
    waits.leaving()
    gpus.stop()
    drain.wait_for_workers(_pipeline)
    return original(*args, **kwargs)
