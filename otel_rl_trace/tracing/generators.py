"""Runs a generator inside its span without letting that span leak into whoever iterates it."""

import sys
from collections.abc import AsyncGenerator, Awaitable, Generator
from typing import Any

from opentelemetry.context import attach, get_current

from otel_rl_trace.tracing.spans import SpanBlock


class OwnContext:
    """Within `with`, the generator's context is current; outside it, the caller's."""

    def __init__(self) -> None:
        self._inside = get_current()

    def __enter__(self) -> None:
        self._outside = get_current()
        attach(self._inside)

    def __exit__(self, *_: object) -> None:
        self._inside = get_current()
        attach(self._outside)


class Run:
    """One generator's span. It lasts from the first `next` until the generator ends or is closed."""

    def __init__(self, block: SpanBlock) -> None:
        self.block, self.resumed = block, OwnContext()

    def __enter__(self) -> "Run":
        with self.resumed:
            self.block.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        with self.resumed:
            self.block.__exit__(*failure)


class Stepped(Generator[Any, Any, Any]):
    """For `yield from`: passes each step on to `inner` in its own context."""

    def __init__(self, inner: Generator[Any, Any, Any], context: OwnContext) -> None:
        self._inner, self._context = inner, context

    def send(self, value: Any, /) -> Any:
        with self._context:
            return self._inner.send(value)

    def throw(self, kind: Any, error: Any = None, traceback: Any = None, /) -> Any:
        with self._context:
            return self._inner.throw(kind if error is None else error)

    def close(self) -> None:
        with self._context:
            self._inner.close()


def first_step(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start `inner` unseen by the event loop, which would close it and its wrapper at the same time."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
