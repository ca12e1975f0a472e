"""Checks that another package's function is still as we know it, before we wrap or override it."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

from otel_rl_exporters.interruptions import raise_interruption
from otel_rl_trace.config import notices

MORE = ", ..."


def parameters_of(function: Callable[..., Any]) -> str:
    """The parameters as they are written, without defaults or types: `self, stage, *, status`."""
    signature = inspect.signature(function)
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def has_parameters(function: Any, expected: str) -> bool:
    """Whether `function` is a plain one with just these parameters.

    Where `expected` ends in `, ...`, any may follow, and the wrapper must pass them on.
    """
    if not callable(function) or inspect.iscoroutinefunction(function):
        return False
    try:
        found = parameters_of(function)
    except (TypeError, ValueError) as error:
        raise_interruption(error)
        return False
    if expected.endswith(MORE):
        return f"{found},".startswith(expected.removesuffix(MORE) + ",")
    return found == expected


def first_missing(functions: Iterable[tuple[str, str]]) -> str | None:
    """Describes the first of these `("module:Class.method", parameters)` that is not there as given."""
    for name, parameters in functions:
        module, _, path = name.partition(":")
        function: Any = sys.modules.get(module)
        for part in path.split("."):
            function = getattr(function, part, None)
        if not has_parameters(function, parameters):
            return f"{module}.{path}({parameters})"
    return None


def warn_of_mismatch(package: str, missing: str, consequence: str) -> None:
    notices.warn(f"this version of {package} has no {missing}, so {consequence}.")


def check_overrides(callback: type, package: str, consequence: str) -> None:
    """Take a callback's public methods away, with one warning, unless its bases have them all just so."""
    overrides = [
        name for name in vars(callback) if not name.startswith("_") and callable(vars(callback)[name])
    ]
    for name in overrides:
        ours = parameters_of(vars(callback)[name])
        theirs = getattr(super(callback, callback), name, None)
        if not has_parameters(theirs, ours):
            warn_of_mismatch(package, f"callback {name}({ours})", consequence)
            break
    else:
        return
    for name in overrides:
        delattr(callback, name)
