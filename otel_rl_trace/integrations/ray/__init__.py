"""Ray support. It attaches when both tracing and Ray are there, in either order, and never imports Ray."""

import os
import sys
from types import ModuleType

from otel_rl_trace.integrations.patches import Patches, when_imported
from otel_rl_trace.integrations.ray import drain, job, parent
from otel_rl_trace.tracing import environment
from otel_rl_trace.tracing.pipeline import Pipeline

__all__ = ["arm_if_enabled", "job", "start", "stop"]

_patches = Patches()
_armed = False
_pipeline: Pipeline | None = None


def arm_if_enabled() -> None:
    """A driver that is traced by variables alone may make no span, and must still wait for its workers."""
    global _armed
    if any(map(os.getenv, environment.OFF)) and environment.read("enabled"):
        _armed = True
        when_imported("ray", _attach)


def start(pipeline: Pipeline) -> None:
    global _armed, _pipeline
    _armed, _pipeline = True, pipeline
    if pipeline.sender is not None:
        pipeline.sender.backlog = drain.Lease()
    when_imported("ray", _attach)


def stop(pipeline: Pipeline) -> None:
    global _armed, _pipeline
    _armed, _pipeline = False, None
    _patches.undo()
    if (worker := sys.modules.get(job.WORKER_MODULE)) is not None:
        if _publish in worker._post_init_hooks:
            worker._post_init_hooks.remove(_publish)
        drain.wait_for_workers(pipeline)


def _attach(ray: ModuleType) -> None:
    if not _armed:
        return
    if _pipeline.config.propagate_ray if _pipeline else environment.read("propagate_ray") is not False:
        parent.send_with_calls(_patches)
    worker = sys.modules[job.WORKER_MODULE]
    _patches.wrap(worker, "disconnect", lambda *args, **kwargs: drain.disconnect(_pipeline, *args, **kwargs))
    if _publish not in worker._post_init_hooks:
        worker._post_init_hooks.append(_publish)
    _publish()


def _publish() -> None:
    if _pipeline is not None:
        job.publish_ids(_pipeline)
