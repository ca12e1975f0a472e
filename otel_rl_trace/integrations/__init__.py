"""Ties tracing to other packages. docs/architecture.md shows how to add one.

What patches them is loaded only when tracing is on.
"""

import importlib
import os
from typing import TYPE_CHECKING

from otel_rl_exporters.guard import Guard
from otel_rl_trace.config import environment
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.integrations import ray
from otel_rl_trace.tracing import hooks
from otel_rl_trace.tracing.pipeline import Pipeline

__all__ = ["HeldSpan", "Hook", "Integration", "Known", "function"]

if TYPE_CHECKING:
    from otel_rl_trace.integrations.table import HeldSpan, Hook, Integration, Known, function
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.table"), name)


def register() -> None:
    """Have the integrations come and go with tracing. Called once, as the package is imported."""
    hooks.on_start += [ray.start, _start]
    hooks.on_stop += [_uninstall, ray.stop]
    hooks.agree_on_ids.append(ray.job.agree_on_ids)
    hooks.resource_attributes.append(ray.job.attributes)
    # Tracing itself starts on first use, and the first use may be a patched function.
    if any(map(os.getenv, environment.OFF)):
        with Guard("attaching to other packages"):
            config = environment.resolve(None)
            if config.enabled:
                _install(config)


def _install(config: TraceConfig) -> None:
    from otel_rl_trace.integrations import registry

    registry.install(config)


def _start(pipeline: Pipeline) -> None:
    from otel_rl_trace.integrations import registry

    registry.start(pipeline)


def _uninstall(pipeline: Pipeline) -> None:
    from otel_rl_trace.integrations import registry

    registry.warn_of_missing()
    registry.uninstall()
