"""Traces functions that are only named, by wrapping them as their modules are imported."""

import atexit
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

from otel_rl_exporters.format.values import describe_error
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.interruptions import raise_interruption
from otel_rl_trace.config import environment, notices
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.integrations.attach import names, places, workers
from otel_rl_trace.integrations.attach.hook import Hook, detached
from otel_rl_trace.integrations.patches import Patches

ATTACHED, WAITING, NOT_FOUND = "attached", "waiting for import", "not found"
_IN_THE_SCRIPT = "it is in the script being run, which is never imported; move it to a module"

_hooks: dict[str, Hook] = {}  # by name, while tracing is on
_states: dict[str, tuple[str, str]] = {}
# Kept after `undo`, to use the same wrapper again: other modules may have imported it by name.
_places: dict[str, places.Place] = {}


def plan(
    config: TraceConfig, built_in: Iterable[Hook]
) -> list[tuple[str, Callable[[ModuleType, Patches], None]]]:
    """What to do to which module. A function that the user names replaces a built-in hook."""
    _hooks.update({hook.name: hook for hook in (*built_in, *_named(config))})
    # Not when each is installed: a worker can be sent a wrapper whose module it never imports.
    detached.difference_update(_hooks)
    steps: list[tuple[str, Callable[[ModuleType, Patches], None]]] = [
        (module, partial(_attach_module, module)) for module in {h.module: 0 for h in _hooks.values()}
    ]
    if _hooks:
        atexit.unregister(warn_of_missing)
        atexit.register(warn_of_missing)
    forward = bool(_hooks) if config.configure_workers is None else config.configure_workers
    if _hooks:
        steps.append(("importlib", _attach_to_importlib))
    return [*steps, ("ray", workers.attach)] if forward else [*steps]


def undo() -> None:
    detached.update(_hooks)
    _hooks.clear()
    _states.clear()
    for place in _places.values():
        place.remove()


def imported(name: str) -> None:
    """Say that a module has run to its end, as it may not have when tracing started."""
    with Guard(f"attaching to {name}"):
        _attach_module(name, sys.modules[name], None)


def status(import_modules: bool = False) -> list[dict[str, str]]:
    """The `name`, `stage`, `state` and `detail` of each named function, and of verl's once it is imported.

    With tracing off, it says what the variables would attach, and changes no function.
    """
    hooks = dict(_hooks) or {hook.name: hook for hook in _named(environment.resolve(None))}
    rows = []
    for hook in hooks.values():
        state, detail = _state(hook, import_modules)
        rows.append({"name": hook.name, "stage": hook.stage, "state": state, "detail": detail})
    return rows


def warn_of_missing() -> None:
    """Run when tracing stops, since until then `sys.path` may yet grow to hold a module.

    Only the job's root does: a tool's child, say, was never meant to find the job's modules.
    """
    if notices.is_root():
        with Guard("looking for named functions"):
            for hook, reason in _missing(""):
                notices.warn_at_the_end(_not_traced(hook, reason), key=f"absent:{hook.name}")


def warn_of_moved(package: str) -> None:
    """For a package that has been found, and whose modules therefore cannot turn up later."""
    with Guard("looking for named functions"):
        for hook, reason in _missing(f"{package}."):
            notices.warn(_not_traced(hook, reason), key=f"absent:{hook.name}")


def _missing(prefix: str) -> list[tuple[Hook, str]]:
    missing = []
    for hook in list(_hooks.values()):
        if hook.name.startswith(prefix) and hook.name not in _states:
            state, detail = _state(hook, import_module=False)
            if state == NOT_FOUND:
                missing.append((hook, detail))
    return missing


def _named(config: TraceConfig) -> list[Hook]:
    hooks = names.from_text(config.functions or "")
    if config.functions_file is not None:
        try:
            hooks += names.from_file(config.functions_file)
        except ValueError as error:
            raise_interruption(error)
            notices.warn(f"{environment.PREFIX}FUNCTIONS_FILE is ignored: {error}.")
    return hooks


def _attach_to_importlib(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module, "reload", _reload)


def _reload(original: Callable[..., ModuleType], /, *args: Any, **kwargs: Any) -> ModuleType:
    module = original(*args, **kwargs)
    imported(module.__name__)
    return module


def _attach_module(name: str, module: ModuleType, patches: Patches | None) -> None:
    if name == "__main__" or places.is_running(module):
        return
    for hook in [hook for hook in _hooks.values() if hook.module == name]:
        notices.rule_out(f"absent:{hook.name}")
        try:
            place = _places[hook.name] = _place(hook, module)
            place.plan.follow(hook)
            place.install()
        except Exception as error:
            raise_interruption(error)
            _states[hook.name] = NOT_FOUND, _reason(error)
            notices.warn(_not_traced(hook, _reason(error)), key=f"attach:{hook.name}")
        else:
            _states[hook.name] = ATTACHED, ""


def _place(hook: Hook, module: ModuleType) -> places.Place:
    owner, attribute = places.find(hook, module)
    place = _places.get(hook.name)
    if place is None or not place.is_at(owner, attribute) or place.is_stale():
        place = places.Place(hook, owner, attribute)
    for needed in hook.needs:
        if not place.plan.parameters.may_have(needed):
            near = places.suggest(needed, place.plan.parameters.names)
            raise places.NotFound(f"it has no parameter {needed}{near}")
    return place


def _state(hook: Hook, import_module: bool) -> tuple[str, str]:
    try:
        if hook.module == "__main__":
            return NOT_FOUND, _IN_THE_SCRIPT
        if hook.module not in sys.modules:
            spec = places.locate(hook.module)
            script = getattr(sys.modules.get("__main__"), "__file__", None) or sys.argv[0]
            if spec is not None and spec.origin == os.path.abspath(script):
                return NOT_FOUND, _IN_THE_SCRIPT
            if not import_module:
                return WAITING, ""
            importlib.import_module(hook.module)
        if hook.name in _states:
            return _states[hook.name]
        if places.is_running(sys.modules[hook.module]):
            return WAITING, ""
        if _hooks:
            return NOT_FOUND, "tracing started while its module was being imported; start it before or after"
        _place(hook, sys.modules[hook.module])
        return ATTACHED, "once tracing is on"
    except SystemExit as error:
        if not import_module:  # then no module can have asked to exit
            raise
        return NOT_FOUND, _reason(error)
    except Exception as error:
        raise_interruption(error)
        return NOT_FOUND, _reason(error)


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, places.NotFound) else describe_error(error)


def _not_traced(hook: Hook, reason: str) -> str:
    return f"{hook.name} is not traced: {reason}."
