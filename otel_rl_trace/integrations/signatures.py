"""Checks that another package's function is still as we know it, before we wrap or override it."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from otel_rl_exporters.interruptions import ignoring
from otel_rl_trace.config import notices

_ANY = "..."


class Known(NamedTuple):
    """A plain function as we know it: `Known("package.module:Class.method", "self, stage, *, status")`.

    The parameters are written without defaults or types. Where they end in `...`, any may follow, and a
    wrapper must pass those on.
    """

    name: str
    parameters: str = _ANY

    def locate(self) -> tuple[Any, str]:
        """What holds the function, or None, and the attribute's name. It imports nothing."""
        module, _, path = self.name.partition(":")
        *outer, attribute = path.split(".")
        owner: Any = sys.modules.get(module)
        for part in outer:
            owner = getattr(owner, part, None)
        return owner, attribute


def has_parameters(function: Any, expected: str) -> bool:
    """Whether `function` is a plain one whose parameters have these names, order and kinds."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        return False
    if expected == _ANY:
        return True
    with ignoring(TypeError, ValueError):
        found = _parameters_of(function)
        if expected.endswith(_ANY):
            return f"{found}, ".startswith(expected.removesuffix(_ANY))
        return found == expected
    return False


def all_match(functions: Iterable[Known], written_for: str, without: str) -> bool:
    """Whether each function is there as we know it. If not, one warning ends with `without`."""
    for known in functions:
        owner, attribute = known.locate()
        if not has_parameters(getattr(owner, attribute, None), known.parameters):
            _warn(f"{known.name.replace(':', '.')}({known.parameters})", written_for, without)
            return False
    return True


def check_overrides(callback: type, written_for: str, without: str, *, optional: Iterable[str] = ()) -> None:
    """Take a callback's public methods away, with one warning, unless its bases have them all just so.

    The bases may lack the `optional` ones, which are then never called.
    """
    overrides = {}
    for name, value in vars(callback).items():
        if inspect.isfunction(value) and not name.startswith("_"):
            overrides[name] = _parameters_of(value)
    changed = []
    for name, ours in overrides.items():
        theirs = getattr(super(callback, callback), name, None)
        may_be_absent = theirs is None and name in optional
        if not may_be_absent and not has_parameters(theirs, ours):
            changed.append(name)
    if changed:
        _warn(f"callback {changed[0]}({overrides[changed[0]]})", written_for, without)
        for name in overrides:
            delattr(callback, name)


def _parameters_of(function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in parameters]
    return str(inspect.Signature(bare))[1:-1]


def _warn(missing: str, written_for: str, without: str) -> None:
    package = re.split(r" *[<>=!~]", written_for)[0]
    notices.warn(f"this version of {package} has no {missing}, so {without}. The hook is for {written_for}.")
