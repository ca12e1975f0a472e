"""Blocks that a hook's `around` can combine."""

from contextvars import ContextVar
from typing import Any

from otel_rl_trace.tracing.block import Block


class Nested(Block[None]):
    """Several blocks, the first outermost. Each is given the call's result."""

    def __init__(self, *blocks: Block[Any]) -> None:
        self._blocks = blocks
        self._entered: list[Block[Any]] = []

    def open(self) -> None:
        for block in self._blocks:
            self._entered.append(block)
            block.__enter__()

    def close(self, error: BaseException | None) -> None:
        while self._entered:
            block = self._entered[-1]
            block.result = self.result
            block.leave(None, error, None)
            self._entered.pop()


class Holding(Block[None]):
    """Gives a context variable a value, for the call and the tasks that it starts."""

    def __init__(self, variable: ContextVar[Any], value: object) -> None:
        self._variable = variable
        self._value = value
        self._before = variable.get()

    def open(self) -> None:
        self._variable.set(self._value)

    def close(self, error: BaseException | None) -> None:
        self._variable.set(self._before)
