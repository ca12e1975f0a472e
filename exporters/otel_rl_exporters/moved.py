"""Keeps the import paths of an earlier release working, for programs and pickles that name them.

Python keeps one finder for each folder. Only those of our own folders are replaced, so no other import is
touched.
"""

import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Homes = Mapping[str, Sequence[str]]  # for each module that is gone, the modules that have its names now


def redirect(package_folder: str, homes: Homes) -> None:
    """Make the old modules of the top-level package in `package_folder` importable."""
    for name in homes:
        folder = os.path.join(package_folder, *name.split(".")[1:-1])
        finder = pkgutil.get_importer(folder)
        if not isinstance(finder, _FolderFinder):
            sys.path_importer_cache[folder] = _FolderFinder(folder, finder, homes)  # type: ignore[assignment]


class _FolderFinder:
    """Finds and loads the old modules of one folder, and leaves the others to Python's own finder."""

    def __init__(self, folder: str, usual: Any, homes: Homes) -> None:
        self._folder = folder
        self._usual = usual  # None if the folder is gone too
        self._homes = homes

    def find_spec(self, name: str, target: ModuleType | None = None) -> Any:
        if name not in self._homes:
            return self._usual and self._usual.find_spec(name, target)
        spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        if any(old.startswith(name + ".") for old in self._homes):
            spec.submodule_search_locations = [os.path.join(self._folder, name.rpartition(".")[2])]
        return spec

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """For `pkgutil`, which lists only today's modules."""
        return iter(pkgutil.iter_importer_modules(self._usual, prefix))  # type: ignore[attr-defined]

    def invalidate_caches(self) -> None:
        if hasattr(self._usual, "invalidate_caches"):
            self._usual.invalidate_caches()

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in self._homes[module.__name__]:
            for name, value in vars(importlib.import_module(home)).items():
                if not name.startswith("_"):
                    vars(module).setdefault(name, value)
