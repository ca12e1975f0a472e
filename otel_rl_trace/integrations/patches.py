"""The one way in which we change other packages: by wrapping functions, so that it can be undone."""

import functools
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]  # called as wrapper(original, *args, **kwargs)


class Patches:
    """A set of replaced functions that come and go together."""

    def __init__(self) -> None:
        self._applied: dict[tuple[Any, str], tuple[Any, Any, list[Wrapper]]] = {}

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Route calls of a module's function, or a class's method, through `wrapper`. Twice is once."""
        if (owner, name) in self._applied:
            self._applied[owner, name][2][:] = [wrapper]
            return
        original, switch = getattr(owner, name), [wrapper]

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            for current in switch:
                return current(original, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, patched)
        self._applied[owner, name] = original, patched, switch

    def undo(self) -> None:
        for (owner, name), (original, patched, switch) in list(self._applied.items()):
            # If someone has wrapped ours since, it stays under theirs and passes calls straight on.
            switch.clear()
            if getattr(owner, name) is patched:
                setattr(owner, name, original)
                del self._applied[owner, name]
