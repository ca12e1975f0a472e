"""Ties tracing to other packages. What patches them is loaded only when tracing is on."""

import os

from otel_rl_exporters.guard import Guard
from otel_rl_trace.config import environment
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.integrations import ray
from otel_rl_trace.tracing import hooks
from otel_rl_trace.tracing.pipeline import Pipeline


def register() -> None:
    hooks.on_start += [ray.start, lambda pipeline: _start(pipeline.config)]
    hooks.on_stop += [_stop, ray.stop]
    hooks.agree_on_ids.append(ray.job.agree_on_ids)
    hooks.resource_attributes.append(ray.job.attributes)
    # Tracing itself starts on first use, and the first use may be a patched function.
    if any(map(os.getenv, environment.OFF)):
        with Guard("attaching to other packages"):
            if (config := environment.resolve(None)).enabled:
                _start(config)


def _start(config: TraceConfig) -> None:
    from otel_rl_trace.integrations import patching

    patching.start(config)


def _stop(pipeline: Pipeline) -> None:
    from otel_rl_trace.integrations import patching

    patching.stop()
