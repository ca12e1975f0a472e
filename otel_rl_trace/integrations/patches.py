"""The one way in which we change other packages: by wrapping functions, so that it can be undone."""

import functools
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]  # called as wrapper(original, *args, **kwargs)


class _Patch:
    def __init__(self, original: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            wrapper = self.wrapper
            return original(*args, **kwargs) if wrapper is None else wrapper(original, *args, **kwargs)

        self.original, self.function = original, function
        self.wrapper: Wrapper | None = None
        self.installed = False


class Patches:
    """A set of replaced functions that come and go together."""

    def __init__(self) -> None:
        self._patches: dict[tuple[Any, str], _Patch] = {}

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Route calls of a module's function, or a class's method, through `wrapper`. Twice is once."""
        current, patch = getattr(owner, name), self._patches.get((owner, name))
        # The same function again after `undo`, since others may have imported it by name meanwhile.
        if patch is None or (not patch.installed and current is not patch.original):
            patch = self._patches[owner, name] = _Patch(current)
        patch.wrapper = wrapper
        if not patch.installed:
            setattr(owner, name, patch.function)
            patch.installed = True

    def undo(self) -> None:
        for (owner, name), patch in self._patches.items():
            # If someone has wrapped ours since, it stays under theirs and passes calls straight on.
            patch.wrapper = None
            if getattr(owner, name, None) is patch.function:
                setattr(owner, name, patch.original)
                patch.installed = False
