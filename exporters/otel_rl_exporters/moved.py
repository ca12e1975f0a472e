"""Keeps the import paths of an earlier release working, for programs and pickles that name them."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Redirects:
    """An import hook. It is the last to be asked, so it costs an ordinary import nothing."""

    def __init__(self) -> None:
        self.homes: dict[str, Sequence[str]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.homes:
            return None
        is_package = any(old.startswith(name + ".") for old in self.homes)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = self.homes[module.__name__]

        def look_up(name: str) -> Any:
            for home in homes:
                names = vars(importlib.import_module(home))
                if name in names and not name.startswith("__"):
                    return names[name]
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = look_up


_redirects = _Redirects()
sys.meta_path.append(_redirects)


def redirect(homes: Mapping[str, Sequence[str]]) -> None:
    """For each module that is gone, say which modules have its names now."""
    _redirects.homes.update(homes)
