"""The transcript of a call through the `openai` client. It is used only where transcripts are on."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any

from otel_rl_exporters.guard import Guard
from otel_rl_trace.tracing.activation import Current
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.scope import current_scope
from otel_rl_trace.tracing.transcripts import trace_transcript

_guard = Guard("reading a completion")


class Transcribing(Block[None]):
    """The prompt is offered at once, since the answer may never come."""

    def __init__(self, body: dict[str, Any]) -> None:
        asked = body.get("messages") or body.get("input") or body.get("prompt")
        self._asked = list(asked) if isinstance(asked, list) else [{"role": "user", "content": asked}]
        self._pieces: list[str] = []
        self._calls: dict[int, dict[str, str]] = {}

    def open(self) -> None:
        self._scope = current_scope()
        self._offer([])

    def close(self, error: BaseException | None) -> None:
        result: Any = self.result
        if (events := getattr(result, "_iterator", None)) is not None:
            result._iterator = (self._follow_later if hasattr(events, "aclose") else self._follow)(events)
        elif choices := getattr(result, "choices", None):
            first = choices[0]
            self._offer([getattr(first, "message", None) or {"role": "assistant", "content": first.text}])
        else:
            self._offer(getattr(result, "output", None) or [])

    def _offer(self, answer: list[Any]) -> None:
        with Current(self._scope):
            trace_transcript(None, [*self._asked, *answer])

    def _follow(self, events: Any) -> Iterator[Any]:
        try:
            with closing(events):
                for event in events:
                    self._add(event)
                    yield event
        finally:
            self._offer_the_streamed()

    async def _follow_later(self, events: Any) -> AsyncIterator[Any]:
        try:
            async with aclosing(events):
                async for event in events:
                    self._add(event)
                    yield event
        finally:
            self._offer_the_streamed()

    def _add(self, event: Any) -> None:
        with _guard:
            if getattr(event, "type", None) == "response.output_text.delta":
                self._pieces.append(event.delta)
            for choice in getattr(event, "choices", None) or ():
                if not choice.index:
                    delta = getattr(choice, "delta", None)
                    self._pieces.append((choice.text if delta is None else delta.content) or "")
                    for call in getattr(delta, "tool_calls", None) or ():
                        known = self._calls.setdefault(call.index, {"name": "", "arguments": ""})
                        for key in known:
                            known[key] += getattr(call.function, key, None) or ""

    def _offer_the_streamed(self) -> None:
        calls = list(self._calls.values())
        self._offer([{"role": "assistant", "content": "".join(self._pieces), "tool_calls": calls}])
