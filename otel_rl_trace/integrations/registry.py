"""Installs each integration once its package is imported and tracing is on, in either order."""

import importlib.metadata
import sys
from collections.abc import Callable
from functools import cache, partial
from types import FrameType, ModuleType
from typing import Any

import wrapt

from otel_rl_exporters.format.values import describe_error
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.interruptions import raise_interruption
from otel_rl_trace.config import environment, notices
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.integrations import (
    children,
    collectives,
    crashes,
    functions,
    http,
    signatures,
    slots,
    threads,
    torchrun,
)
from otel_rl_trace.integrations.engines import in_process
from otel_rl_trace.integrations.functions import lookup, script, warn_of_missing
from otel_rl_trace.integrations.patch import Patches
from otel_rl_trace.integrations.ray import table as ray_table
from otel_rl_trace.integrations.ray import waits as ray_waits
from otel_rl_trace.integrations.table import Integration
from otel_rl_trace.tracing import sampler_orders, transcripts
from otel_rl_trace.tracing.pipeline import Pipeline

__all__ = [
    "add",
    "entry_points",
    "imported",
    "install",
    "load",
    "start",
    "uninstall",
    "warn_of_missing",
    "watch",
]

# otel_rl_trace_startup.py reads both. An entry point's name is the module to wait for.
GROUP = "otel_rl_trace.integrations"
_AWAITED_VARIABLE = "OTEL_RL_TRACE_JOB_FRAMEWORKS"

_integrations = [
    *threads.INTEGRATIONS,
    *crashes.INTEGRATIONS,
    *children.INTEGRATIONS,
    *ray_table.INTEGRATIONS,
    *http.INTEGRATIONS,
    *in_process.INTEGRATIONS,
    collectives.INTEGRATION,
    torchrun.INTEGRATION,
]
_tried: set[importlib.metadata.EntryPoint] = set()
_patches = Patches()
_config: TraceConfig | None = None  # while installed
_exported = environment.Exported({})

_steps: dict[str, list[Callable[[], object]]] = {}  # what to do to each module
_awaited: set[str] = set()
_half_run: set[str] = set()  # modules whose top level was still running when their turn came


def install(config: TraceConfig) -> None:
    """Patch what `config` asks for, now or as it is imported. This replaces what an earlier one asked for."""
    global _config, _exported
    uninstall()
    for entry in entry_points():
        if _has_run(entry.name):
            _load(entry)
    _config = config
    _plan(config)
    collectives.report_in_heartbeats(config.collectives)
    ray_waits.install()
    if config.track_exits:
        crashes.install()
        children.install()
    # So that the job's children need not look through every installed package.
    names = ",".join(sorted({entry.name for entry in entry_points()}))
    _exported = environment.Exported({_AWAITED_VARIABLE: f"{names};{sys.prefix}"})
    for name in _steps.keys() - _awaited:
        _awaited.add(name)
        wrapt.register_post_import_hook(partial(_first_imported, name), name)
    functions.attach_in_the_script(_patches)


def start(pipeline: Pipeline) -> None:
    """Install what a pipeline's config asks for, and have its writer gather what we know how to."""
    install(pipeline.config)
    for part in (crashes, children, collectives, sampler_orders, transcripts):
        part.start(pipeline)


def uninstall() -> None:
    """Put every function back."""
    global _config, _exported
    _config = None
    _steps.clear()
    _exported.undo()
    _exported = environment.Exported({})
    _patches.undo()
    functions.forget()
    slots.forget()
    collectives.report_in_heartbeats(False)


def add(integration: Integration) -> None:
    """Install one more integration, now and whenever tracing is on. Twice is once."""
    if integration not in _integrations:
        _integrations.append(integration)
        _install_again()


def imported(name: str) -> None:
    """Say that a module has run to its end, as it may not have when tracing started."""
    for each in {name, *_half_run}:
        _take_steps(each)


def watch(frame: FrameType, modules: set[str]) -> script.Watch:
    """The trace function for the script's top level. Named functions call the script by `modules`."""
    script.modules |= modules
    attach = partial(functions.attach_in_the_script, _patches)
    return script.Watch(frame, functions.wanted_in_the_script(), attach)


def _plan(config: TraceConfig) -> None:
    functions.want_named(config)
    for integration in _integrations:
        if integration.hooks and integration.wanted(config):
            functions.want(integration.hooks, integration.written_for)
            for name in {hook.module for hook in integration.hooks}:
                _add_step(name, _note_attached, integration)
    modules = functions.modules()
    for name in modules:
        _add_step(name, functions.attach, name, _patches)
    if modules:
        _add_step("importlib", _patches.wrap, importlib, "reload", _reload)
    if config.configure_workers is None:
        config = config.model_copy(update={"configure_workers": bool(modules)})
    for integration in _integrations:
        if integration.module is not None and integration.wanted(config):
            _add_step(integration.module, _wrap, integration)
    for name in slots.METHODS if config.track_locks else ():
        _add_step(name, slots.attach, name, _patches)
    for entry in entry_points():
        if entry not in _tried:
            _add_step(entry.name, _load_and_install, entry)


def _note_attached(integration: Integration) -> None:
    notices.note_attached(integration.describe, key=f"attached:{integration.package}")


def _add_step(module: str, step: Callable[..., object], *arguments: object) -> None:
    _steps.setdefault(module, []).append(partial(step, *arguments))


def _has_run(name: str) -> bool:
    return name in sys.modules and not lookup.is_running(name)


def _take_steps(name: str) -> None:
    if not _has_run(name):
        _half_run.add(name)
        return
    _half_run.discard(name)
    for step in list(_steps.get(name, ())):
        with Guard(f"attaching to {name}"):
            step()


def _first_imported(name: str, module: ModuleType) -> None:
    _awaited.discard(name)
    imported(name)


def _reload(original: Callable[..., ModuleType], /, *args: Any, **kwargs: Any) -> ModuleType:
    module = original(*args, **kwargs)
    imported(module.__name__)
    return module


def _wrap(integration: Integration) -> None:
    absent = [function for function in integration.optional if not hasattr(*function.locate())]
    wrappers = {
        function: wrapper for function, wrapper in integration.wrappers.items() if function not in absent
    }
    if not signatures.all_match(
        [*wrappers, *integration.needs], integration.written_for, integration.without
    ):
        return
    for function, wrapper in wrappers.items():
        owner, attribute = function.locate()
        original = _patches.wrap(owner, attribute, wrapper).original
        if integration.aliases_in is not None:
            for name, module in sys.modules.copy().items():
                if name.startswith(integration.aliases_in) and vars(module).get(attribute) is original:
                    _patches.wrap(module, attribute, wrapper)


@cache
def entry_points() -> tuple[importlib.metadata.EntryPoint, ...]:
    """Those of every installed integration."""
    with Guard("looking for integrations"):  # one package's broken metadata must not cost the built-in ones
        return tuple(importlib.metadata.entry_points(group=GROUP))
    return ()


def load(entry: importlib.metadata.EntryPoint) -> Integration | None:
    """The integration that it leads to, or None and a warning."""
    try:
        integration = entry.load()
        if not isinstance(integration, Integration):
            raise TypeError(f"it is a {type(integration).__name__}, and not an Integration")
    except Exception as error:
        raise_interruption(error)
        notices.warn(
            f"{entry.name} is not traced, since {entry.value} cannot be loaded: {describe_error(error)}."
        )
        return None
    return integration


def _load(entry: importlib.metadata.EntryPoint) -> None:
    if entry in _tried:
        return
    integration = load(entry)
    if integration is not None and integration not in _integrations:
        _integrations.append(integration)
    _tried.add(entry)


def _load_and_install(entry: importlib.metadata.EntryPoint) -> None:
    if entry not in _tried:
        _load(entry)
        _install_again()


def _install_again() -> None:
    if _config is not None:
        with Guard("attaching to other packages"):
            install(_config)
