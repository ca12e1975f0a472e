"""Lets a keyword have the name of a parameter: `trace_span(sample, "tool", name="search")`.

The parameters are positional-only, so such a keyword is an attribute. One that was not given by position
is taken from the keywords.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

ABSENT: Any = object()


def by_keyword(keywords: dict[str, Any], /, **parameters: Any) -> list[Any]:
    """The value of each parameter. An absent one is taken out of `keywords`."""
    values = []
    for name, value in parameters.items():
        if value is ABSENT and name not in keywords:
            raise TypeError(f"missing required argument: {name!r}")
        values.append(keywords.pop(name) if value is ABSENT else value)
    return values


def shown_as_ordinary(**defaults: Any) -> Callable[[F], F]:
    """Have `help` and `inspect` show the parameters as they can be used, with these defaults."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        shown = []
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                default = defaults.get(parameter.name, parameter.empty)
                parameter = parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD, default=default)
            shown.append(parameter)
        function.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
        return function

    return decorate
