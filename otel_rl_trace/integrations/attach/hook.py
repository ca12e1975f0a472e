"""A function to trace, named as `package.module:Class.method`, and what to do around each call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otel_rl_exporters.guard import Guard
from otel_rl_trace.tracing.arguments import Parameters, Plan
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import NO_SPAN, SpanHandle
from otel_rl_trace.tracing.spans import SpanBlock

Arguments = dict[str, Any]

# Names, and not a flag on the wrapper: Ray pickles wrappers by value, and a copy must start switched on.
detached: set[str] = set()

_finishing = Guard("reading the result of an attached function")


class Spanned(Block[None]):
    """A span, and `finish(span, result)` just before it ends, unless the call raised."""

    _span = NO_SPAN

    def __init__(self, block: SpanBlock, finish: Callable[[SpanHandle, Any], None] | None = None) -> None:
        self._block = block
        self._finish = finish

    def open(self) -> None:
        self._span = self._block.__enter__()

    def close(self, error: BaseException | None) -> None:
        finish = self._finish
        self._finish = None
        if error is None and finish is not None:
            with _finishing:
                finish(self._span, self.result)
        self._block.leave(None, error, None)


@dataclass(frozen=True)
class Hook:
    name: str
    stage: str
    # Given the stage and the call's arguments by name. Without it, `trace_function`'s rules apply.
    around: Callable[[str, Arguments], Block[Any]] | None = None
    needs: tuple[str, ...] = ()  # the parameters that `around` reads

    @property
    def module(self) -> str:
        return self.name.partition(":")[0]

    @property
    def path(self) -> list[str]:
        return self.name.partition(":")[2].split(".")


class HookPlan:
    """Stands where `trace_function` has its `Plan`."""

    def __init__(self, hook: Hook, function: Callable[..., Any]) -> None:
        self.parameters = Parameters(function)
        self._function = function
        self.follow(hook)

    def follow(self, hook: Hook) -> None:
        self._hook, self._usual = hook, Plan(self._function, hook.stage, None, None, {})
        self._guard = Guard(f"reading the arguments of {hook.name}")

    def block(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Block[Any]:
        hook = self._hook
        if hook.name not in detached:
            with self._guard:
                if hook.around is None:
                    return self._usual.block(args, kwargs)
                return hook.around(hook.stage, self.parameters.bind(args, kwargs))
        return Block()
