"""Ties tracing to other packages. Each is patched once it is imported and tracing is on, in either order."""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType

from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations import attach, modelexpress, ray, threads, verl
from otel_rl_trace.integrations.patches import Patches
from otel_rl_trace.tracing import environment, hooks
from otel_rl_trace.tracing.config import TraceConfig
from otel_rl_trace.tracing.pipeline import Pipeline

Attach = Callable[[ModuleType, Patches], None]

_patches = Patches()
_wanted: dict[str, list[Attach]] = {}  # by module, while tracing is on
_awaited: set[str] = set()
_config: list[TraceConfig] = []  # the one that `_wanted` was made from


def register() -> None:
    hooks.on_start += [ray.start, _start]
    hooks.on_stop += [_stop, ray.stop]
    hooks.agree_on_ids.append(ray.job.agree_on_ids)
    hooks.resource_attributes.append(ray.job.attributes)
    # Tracing itself starts on first use, and the first use may be a patched function.
    if any(map(os.getenv, environment.OFF)):
        with Guard("attaching to other packages"):
            if (config := environment.resolve(None)).enabled:
                _want(config)


def refresh() -> None:
    """Plan again, now that a plugin has been loaded."""
    with Guard("attaching to other packages"):
        if _wanted:
            _want(_config[0])


def _plan(config: TraceConfig) -> list[tuple[str, Attach]]:
    plan: list[tuple[str, Attach]] = [("ray", ray.attach), (modelexpress.MODULE, modelexpress.attach)]
    plan.append((ray.trials.MODULE, ray.trials.attach_to))
    if config.propagate_ray:
        plan.append(("ray", ray.parent.attach))
    if config.propagate_threads:
        plan += [
            ("threading", threads.attach_to_threads),
            ("concurrent.futures.thread", threads.attach_to_pools),
        ]
    return plan + attach.plan(config, verl.hooks())


def _start(pipeline: Pipeline) -> None:
    _want(pipeline.config)


def _stop(pipeline: Pipeline) -> None:
    attach.warn_of_missing()
    _wanted.clear()
    _patches.undo()
    attach.undo()


def _want(config: TraceConfig) -> None:
    import wrapt

    _wanted.clear()
    _patches.undo()  # those made at import, which the config in code may not want
    attach.undo()
    _config[:] = [config]
    for name, step in _plan(config):
        _wanted.setdefault(name, []).append(step)
    for name in _wanted.keys() - _awaited:
        _awaited.add(name)
        wrapt.register_post_import_hook(partial(_imported, name), name)


def _imported(name: str, module: ModuleType) -> None:
    _awaited.discard(name)
    for step in _wanted.get(name, ()):
        with Guard(f"attaching to {name}"):
            step(module, _patches)
