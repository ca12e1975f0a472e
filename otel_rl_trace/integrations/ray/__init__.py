"""Ray support. It never imports Ray."""

import sys
from types import ModuleType
from typing import Any

from otel_rl_trace.integrations.patches import Patches, Wrapper
from otel_rl_trace.integrations.ray import drain, job, nsight
from otel_rl_trace.tracing.pipeline import Pipeline

__all__ = ["attach", "job", "start", "stop"]

_pipeline: Pipeline | None = None


def start(pipeline: Pipeline) -> None:
    global _pipeline
    _pipeline = pipeline
    if pipeline.sender is not None:
        pipeline.sender.backlog = drain.Lease(pipeline.sender)
    nsight.add_ranges(pipeline, job.connected_worker())


def stop(pipeline: Pipeline) -> None:
    global _pipeline
    _pipeline = None
    hooks = getattr(sys.modules.get(job.WORKER_MODULE), "_post_init_hooks", [])
    if _publish in hooks:
        hooks.remove(_publish)
    drain.wait_for_workers(pipeline)


def attach(ray: ModuleType, patches: Patches) -> None:
    worker = sys.modules[job.WORKER_MODULE]
    patches.wrap(worker, "disconnect", _disconnect)
    if _publish not in worker._post_init_hooks:
        worker._post_init_hooks.append(_publish)
    _publish()


def _publish() -> None:
    if _pipeline is not None:
        job.publish_ids(_pipeline)


def _disconnect(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    # Also where this driver has made no span, and so has no pipeline.
    drain.wait_for_workers(_pipeline)
    return original(*args, **kwargs)
