"""Finds where a named function is kept, and puts a traced one there.

`Patches.wrap` would not do: its wrappers are plain functions, and Ray and asyncio tell the four kinds apart.
"""

import difflib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from otel_rl_trace.integrations.attach.hook import Hook, HookPlan
from otel_rl_trace.tracing.decorator import traced


class NotFound(Exception):
    """Its text says why, with the near matches."""


class Place:
    """An attribute that holds a function, and the traced function that can take its place."""

    def __init__(self, hook: Hook, owner: Any, attribute: str) -> None:
        self._owner, self._attribute = owner, attribute
        self._original = inspect.getattr_static(owner, attribute)
        self._inherited = attribute not in vars(owner)
        function, dress = _undress(self._original if inspect.isclass(owner) else getattr(owner, attribute))
        if not callable(function) or inspect.isclass(function):
            what = "a class; name one of its methods" if callable(function) else "not a function"
            raise NotFound(f"it is {what}")
        self.plan = HookPlan(hook, function)
        self._traced = dress(traced(function, self.plan))

    def is_at(self, owner: Any, attribute: str) -> bool:
        return owner is self._owner and attribute == self._attribute

    def install(self) -> None:
        # If it is neither, someone has wrapped ours since, and ours is still there under theirs.
        if inspect.getattr_static(self._owner, self._attribute) is self._original:
            setattr(self._owner, self._attribute, self._traced)

    def remove(self) -> None:
        if vars(self._owner).get(self._attribute) is self._traced:
            if self._inherited:
                delattr(self._owner, self._attribute)
            else:
                setattr(self._owner, self._attribute, self._original)

    def is_stale(self) -> bool:
        """Whether the function has been defined anew, as by `importlib.reload`."""
        current = inspect.getattr_static(self._owner, self._attribute)
        if current is self._original or current is self._traced:
            return False
        return bool(getattr(current, "__code__", None)) and _origin(current) == _origin(self._original)


def find(hook: Hook, module: ModuleType) -> tuple[Any, str]:
    """The object that holds the function, and the attribute's name."""
    owner: Any = module
    for depth, part in enumerate(hook.path):
        if not hasattr(owner, part):
            inside = ".".join(hook.path[:depth]) or hook.module
            raise NotFound(f"{inside} has no {part}" + suggest(part, dir(owner)))
        holder, owner = owner, getattr(owner, part)
        if _is_rays(owner, "ActorClass"):
            owner = owner.__ray_metadata__.modified_class  # the class that Ray sends to its workers
    return (owner, "_function") if _is_rays(owner, "RemoteFunction") else (holder, hook.path[-1])


def locate(name: str) -> ModuleSpec | None:
    """Make sure that a module exists, without importing it or its packages."""
    spec, folders, parts = None, None, name.split(".")
    for depth, part in enumerate(parts):
        so_far = ".".join(parts[: depth + 1])
        if (module := sys.modules.get(so_far)) is not None:
            spec, folders = getattr(module, "__spec__", None), list(getattr(module, "__path__", ()))
            continue
        # By its last part alone, or a namespace package would look for its parent in `sys.modules`.
        spec = importlib.util.find_spec(part) if folders is None else PathFinder.find_spec(part, folders)
        if spec is None:
            others = (found.name for found in pkgutil.iter_modules(folders))
            raise NotFound(f"there is no module {so_far}" + suggest(part, others))
        locations = spec.submodule_search_locations
        folders = list(getattr(locations, "_path", locations) or ())
    return spec


def is_running(module: ModuleType) -> bool:
    """Whether we were called from the module's own top level, which has then not yet defined everything."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(module) and frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False


def suggest(word: str, choices: Iterable[str]) -> str:
    near = difflib.get_close_matches(word, sorted(set(choices)), n=3)
    return f" (near matches: {', '.join(near)})" if near else ""


def _is_rays(value: Any, class_name: str) -> bool:
    kinds = type(value).__mro__
    return any(kind.__name__ == class_name and kind.__module__.startswith("ray.") for kind in kinds)


def _origin(function: Any) -> tuple[Any, Any]:
    code = getattr(function, "__code__", None)
    return getattr(code, "co_filename", None), getattr(code, "co_name", None)


def _undress(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The function to trace, and how to put back what must stay outermost."""
    if isinstance(value, (staticmethod, classmethod)):
        function, dress = _undress(value.__func__)
        return function, lambda inner: type(value)(dress(inner))
    home, wrapped = getattr(value, "__globals__", {}), getattr(value, "__wrapped__", None)
    # verl's `auto_await` blocks unless its caller is a coroutine, so nothing may come between the two.
    is_verls = home.get("__name__", "").startswith("verl.") and "auto_await" in home
    if is_verls and value.__code__ in home["auto_await"].__code__.co_consts and wrapped is not None:
        return wrapped, home["auto_await"]
    return value, lambda inner: inner
