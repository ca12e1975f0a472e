"""Patches each package that we attach to, once it is imported and tracing is on, in either order."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import wrapt

from otel_rl_exporters.guard import Guard
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.integrations import attach, modelexpress, ray, threads, verl
from otel_rl_trace.integrations.patches import Patches
from otel_rl_trace.integrations.ray import parent, trials

Attach = Callable[[ModuleType, Patches], None]

_patches = Patches()
_wanted: dict[str, list[Attach]] = {}  # by module, while tracing is on
_awaited: set[str] = set()
_config: list[TraceConfig] = []  # the one that `_wanted` was made from


def start(config: TraceConfig) -> None:
    _undo()  # what was patched at import, which the config in code may not want
    _config[:] = [config]
    for name, step in _plan(config):
        _wanted.setdefault(name, []).append(step)
    for name in _wanted.keys() - _awaited:
        _awaited.add(name)
        wrapt.register_post_import_hook(partial(_imported, name), name)


def stop() -> None:
    attach.warn_of_missing()
    _undo()


def refresh() -> None:
    """Plan again, now that a plugin has been loaded."""
    with Guard("attaching to other packages"):
        if _wanted:
            start(_config[0])


def _plan(config: TraceConfig) -> list[tuple[str, Attach]]:
    plan: list[tuple[str, Attach]] = [
        ("ray", ray.attach),
        (modelexpress.MODULE, modelexpress.attach),
        (trials.MODULE, trials.attach_to),
    ]
    if config.propagate_ray:
        plan.append(("ray", parent.attach))
    if config.propagate_threads:
        plan += [
            ("threading", threads.attach_to_threads),
            ("concurrent.futures.thread", threads.attach_to_pools),
        ]
    return plan + attach.plan(config, verl.hooks())


def _undo() -> None:
    _wanted.clear()
    _patches.undo()
    attach.undo()


def _imported(name: str, module: ModuleType) -> None:
    _awaited.discard(name)
    for step in _wanted.get(name, ()):
        with Guard(f"attaching to {name}"):
            step(module, _patches)
