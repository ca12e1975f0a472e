"""vLLM and SGLang inside the job's own processes. A call outside any generation gets nothing."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from typing import Any

import msgspec

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.interruptions import ignoring
from otel_rl_trace.integrations.engines.answers import Answer, Figures, between, figures_of, tidied
from otel_rl_trace.integrations.engines.requests import Request, kind_alone
from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.tracing.handle import OPEN, REMOTE
from otel_rl_trace.tracing.held import HeldSpan
from otel_rl_trace.tracing.scope import Scope, current_role

_guard = Guard("reading an engine's output")


def _generating() -> Scope | None:
    role, scope = current_role()
    return scope if role == "generation" else None


def _of_vllm(output: Any) -> Figures:
    """Its times are there only if the engine logs statistics."""
    found = {names.ENGINE_KIND: "vllm", names.CACHED_TOKENS: getattr(output, "num_cached_tokens", None)}
    stats: Any = getattr(output, "metrics", None)
    if hasattr(stats, "queued_ts"):
        marks = stats.queued_ts, stats.scheduled_ts, stats.first_token_ts, stats.last_token_ts
        found |= dict(zip(names.ENGINE_TIMES, map(between, marks, marks[1:]), strict=True))
        found[names.PREEMPTIONS] = getattr(stats, "num_preemptions", 0) or None
    return tidied(found, [each.finish_reason for each in output.outputs])


def _of_sglang(output: Any) -> Figures:
    with ignoring(msgspec.ValidationError):  # a stream
        return figures_of(msgspec.convert(output, Answer), 0)
    return {}


def _note_each(outputs: Sequence[Any], read: Callable[[Any], Figures]) -> None:
    scope = _generating()
    if scope is None or not outputs:
        return
    if len(scope.spans) == len(outputs):
        for span, output in zip(scope.spans, outputs, strict=True):
            Request([span]).note(read(output))
    else:  # it generates for other ranks too, or several samples for each prompt
        Request(scope.spans).note(kind_alone(read(outputs[0])))


def _vllm_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outputs = original(*args, **kwargs)
    with _guard:
        _note_each(outputs, _of_vllm)
    return outputs


def _sglang_batch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outputs = original(*args, **kwargs)
    with _guard:
        _note_each(outputs if isinstance(outputs, list) else [outputs], _of_sglang)
    return outputs


def _streaming(original: Callable[..., AsyncIterator[Any]], /, *args: Any, **kwargs: Any) -> Any:
    outputs = original(*args, **kwargs)
    scope = _generating()
    return outputs if scope is None else _followed(outputs, scope)


async def _followed(outputs: Any, scope: Scope) -> AsyncIterator[Any]:
    """The caller's span may be in another process, as under verl. Then the engine's part gets its own."""
    own = HeldSpan()
    if any(span.state == REMOTE for span in scope.spans):
        own.start(None, "engine.generate", role="generation")
    request = Request(own.handle.spans or [span for span in scope.spans if span.state == OPEN])
    try:
        async with aclosing(outputs):
            async for output in outputs:
                if getattr(output, "finished", False):
                    with _guard:
                        request.note(_of_vllm(output))
                    own.end()  # its caller may never ask for more
                yield output
    except BaseException as error:
        own.end(error)
        raise
    own.end()


def _engine(package: str, versions: str, function: str, wrapper: Callable[..., Any]) -> Integration:
    return Integration(
        package,
        versions,
        module=function.partition(":")[0],
        wrappers={Known(function): wrapper},
        without="its requests have no finish reason, cached tokens or times",
    )


INTEGRATIONS = (
    _engine("vllm", ">=0.32", "vllm.entrypoints.llm:LLM.generate", _vllm_batch),
    _engine("vllm", ">=0.32", "vllm.v1.engine.async_llm:AsyncLLM.generate", _streaming),
    _engine("sglang", ">=0.5", "sglang.srt.entrypoints.engine:Engine.generate", _sglang_batch),
)
