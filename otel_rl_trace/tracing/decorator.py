"""`trace_function`, with a wrapper for each of the four kinds of function, since Ray tells them apart."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import FunctionType
from typing import Any, Protocol, TypeVar, cast

from otel_rl_trace.tracing import generators, runtime
from otel_rl_trace.tracing.arguments import Plan
from otel_rl_trace.tracing.keywords import ABSENT, by_keyword, shown_as_ordinary

F = TypeVar("F", bound=Callable[..., Any])
_Function = Callable[..., Any]


class Planner(Protocol):
    def block(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A context manager for one call, with a `result` to set."""


@shown_as_ordinary()
def trace_function(
    name: str | Callable[..., str] = ABSENT,
    /,
    *,
    target: Any = None,
    target_getter: Callable[..., Any] | None = None,
    trace_kwargs_getter: Callable[..., Mapping[str, Any] | None] | None = None,
    **fields: Any,
) -> Callable[[F], F]:
    """Trace each call of a function, coroutine, generator or async generator.

    The target is what `target_getter` returns; else `target`, which is a parameter's name, a callable or a
    value; else the parameter `rollout_state`; else the first argument that holds samples; else the current
    rollout. Callables get the call's arguments. If the function returns samples, the end reads those.

        @trace_function("generate", role="generation")
        async def generate(self, sample): ...
    """
    (name,) = by_keyword(fields, name=name)

    def decorate(function: Any) -> Any:
        if isinstance(function, (staticmethod, classmethod)):
            return type(function)(decorate(function.__func__))
        if not callable(function) or inspect.isclass(function):
            raise TypeError('trace_function takes a name and then a function: @trace_function("stage")')
        plan = Plan(function, name, target_getter or target, trace_kwargs_getter, fields)
        return traced(function, plan)

    return cast(Callable[[F], F], decorate)


def traced(function: _Function, plan: Planner) -> _Function:
    """A function of the same kind and signature, that runs each call inside the plan's block."""
    return _disguise(_wrapper_for(function, plan), function)


def _wrapper_for(function: _Function, plan: Planner) -> _Function:
    # The wrappers use no globals: `_disguise` may give them others, and Ray pickles them by value.
    active = runtime.active
    no_context = nullcontext
    run = generators.Run
    stepped = generators.Stepped
    first_step = generators.first_step

    def plain(*args: Any, **kwargs: Any) -> Any:
        if active() is None:
            return function(*args, **kwargs)
        block = plan.block(args, kwargs)
        with block:
            block.result = function(*args, **kwargs)
        return block.result

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        if active() is None:
            return await function(*args, **kwargs)
        block = plan.block(args, kwargs)
        with block:
            block.result = await function(*args, **kwargs)
        return block.result

    def generator(*args: Any, **kwargs: Any) -> Any:
        if active() is None:
            return (yield from function(*args, **kwargs))
        with run(plan.block(args, kwargs)) as running:
            running.block.result = yield from stepped(function(*args, **kwargs), running.resumed)
        return running.block.result

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        with no_context() if active() is None else run(plan.block(args, kwargs)) as running:
            resumed = no_context() if running is None else running.resumed
            inner = function(*args, **kwargs)
            step = first_step(inner)
            while True:
                try:
                    with resumed:
                        value = await step
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield value))
                except GeneratorExit:
                    with resumed:
                        await inner.aclose()
                    raise
                except BaseException as error:
                    step = inner.athrow(error)

    for candidate in (function, type(function).__call__):
        if inspect.isasyncgenfunction(candidate):
            return async_generator
        if inspect.iscoroutinefunction(candidate):
            return coroutine
        if inspect.isgeneratorfunction(candidate):
            return generator
    return plain


def _disguise(wrapper: _Function, function: _Function) -> _Function:
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    in_class = owner and not owner.endswith("<locals>")
    original = inspect.unwrap(function)
    if not (in_class and "ray" in sys.modules and isinstance(original, FunctionType)):
        return functools.update_wrapper(wrapper, function)
    # Ray follows `__wrapped__` before it reads what `@ray.method` set, and so would miss one placed above
    # us. Do without it: the signature is given, and type hints resolve in the original's globals.
    twin: Any = FunctionType(wrapper.__code__, original.__globals__, closure=wrapper.__closure__)
    functools.update_wrapper(twin, function)
    twin.__dict__ = vars(original) | vars(twin) | {"__signature__": inspect.signature(function)}
    del twin.__wrapped__
    return cast(_Function, twin)
