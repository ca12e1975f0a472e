"""Finds where a named function is kept."""

import difflib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from otel_rl_trace.integrations.functions import script
from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.ray import private as ray_private


class NotFound(Exception):
    """Its text says why, with the near matches."""


def find(hook: Hook, module: ModuleType) -> tuple[Any, str]:
    """The object that holds the function, and the attribute's name."""
    value: Any = module
    for depth, part in enumerate(hook.path):
        owner = value
        if not hasattr(owner, part):
            inside = ".".join(hook.path[:depth]) or hook.module
            others = set(dir(owner))
            if depth == 0 and hook.module in script.modules:
                others |= script.names - {part}
            raise NotFound(f"{inside} has no {part}" + suggest(part, others))
        value = ray_private.class_sent_to_workers(getattr(owner, part))
    if (attribute := ray_private.function_attribute(value)) is not None:
        return value, attribute
    if inspect.isclass(value):
        raise NotFound("it is a class; name one of its methods")
    if not callable(value):
        raise NotFound("it is not a function")
    return owner, hook.path[-1]


def locate(name: str) -> ModuleSpec | None:
    """Make sure that a module exists, without importing it or its packages."""
    spec = None
    folders = None
    parts = name.split(".")
    for depth, part in enumerate(parts):
        so_far = ".".join(parts[: depth + 1])
        if (module := sys.modules.get(so_far)) is not None:
            spec = getattr(module, "__spec__", None)
            folders = list(getattr(module, "__path__", ()))
            continue
        if folders is None:
            spec = importlib.util.find_spec(part)
        else:
            # By its last part alone, or a namespace package would look for its parent in `sys.modules`.
            spec = PathFinder.find_spec(part, folders)
        if spec is None:
            others = (found.name for found in pkgutil.iter_modules(folders))
            raise NotFound(f"there is no module {so_far}" + suggest(part, others))
        locations = spec.submodule_search_locations
        folders = list(getattr(locations, "_path", locations) or ())
    return spec


def is_running(name: str) -> bool:
    """Whether we were called from the module's own top level, which has then not yet defined everything."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == name:
            return True
        frame = frame.f_back
    return False


def suggest(word: str, choices: Iterable[str]) -> str:
    """The near matches of a wrong word, to add to a message."""
    near = difflib.get_close_matches(word, sorted(set(choices)), n=3)
    if not near:
        return ""
    return f" (near matches: {', '.join(near)})"


def undecorate(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The function to trace, and how to put back the decorators that must stay outermost."""
    if isinstance(value, (staticmethod, classmethod)):
        function, redecorate = undecorate(value.__func__)
        return function, lambda inner: type(value)(redecorate(inner))
    if not callable(value):  # a descriptor that only its class can make a function of
        raise NotFound("it is not a function")
    # verl's `auto_await` blocks unless its caller is a coroutine, so nothing may come between the two.
    home = getattr(value, "__globals__", {})
    if home.get("__name__", "").startswith("verl.") and "auto_await" in home:
        is_auto_await = value.__code__ in home["auto_await"].__code__.co_consts
        if is_auto_await and hasattr(value, "__wrapped__"):
            return value.__wrapped__, home["auto_await"]
    return value, lambda inner: inner
