"""Lets a framework import what needs a GPU, in a job's driver and in its Ray workers."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from unittest.mock import MagicMock

import wrapt


class _Module(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        value = MagicMock(name=name)
        if name[0].isupper() and not name.isupper():
            value = type(name, (), {"__module__": self.__name__})  # it may be a base class
        setattr(self, name, value)
        return value


class _Finder:
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self._packages):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(*packages):
    """These packages, and every module below them, then hold whatever is asked of them."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(packages))  # behind import hooks


def replace(module, attribute, value):
    """Set a dotted attribute of a module, once that is imported."""

    def set_it(owner):
        *outer, last = attribute.split(".")
        for name in outer:
            owner = getattr(owner, name)
        setattr(owner, last, value)

    wrapt.register_post_import_hook(set_it, module)
