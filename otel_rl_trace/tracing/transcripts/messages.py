"""From a job's chat messages, in any of the usual shapes, to text of a bounded size."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from otel_rl_exporters.format.transcripts import Message
from otel_rl_exporters.format.values import clean_text

MAX_CHARACTERS = 2**18  # of a transcript
_MAX_MESSAGES = 512
_MAX_ROLE_BYTES = 64


def messages_of(given: Any) -> list[Message]:
    """What is too long loses its middle, since a rollout goes wrong at its start or at its end."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if (extra := len(items) - _MAX_MESSAGES) > 0:
        half = _MAX_MESSAGES // 2
        items[half:-half] = [{"role": "left out", "content": f"{extra:,} messages"}]
    pairs = [pair for item in items for pair in _parts(item)]
    longest = _longest_that_fits([len(text) for _, text in pairs])
    return [Message(clean_text(role, _MAX_ROLE_BYTES), _shortened(text, longest)) for role, text in pairs]


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def _parts(item: Any) -> Iterator[tuple[Any, str]]:
    if isinstance(item, str):
        yield "text", item
        return
    if isinstance(thought := _field(item, "reasoning_content") or _field(item, "reasoning"), str):
        yield "reasoning", thought
    calls = _field(item, "tool_calls") or ([item] if _field(item, "arguments") is not None else ())
    content = _field(item, "content")
    if content or not calls:
        yield _field(item, "role") or _field(item, "type") or "text", _text(content or _field(item, "output"))
    for call in calls:
        function = _field(call, "function") or call
        arguments = _field(function, "arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=lambda _: "...")
        yield "tool call", f"{_field(function, 'name')}({text})"


def _text(content: Any) -> str:
    """An image or the like is only named."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    text = _field(content, "text")
    return text if isinstance(text, str) else f"<{_field(content, 'type') or type(content).__name__}>"


def _longest_that_fits(lengths: list[int]) -> int:
    room = MAX_CHARACTERS
    for done, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - done)):
            return max(share, 2)
        room -= length
    return MAX_CHARACTERS


def _shortened(text: str, longest: int) -> str:
    if len(text) > longest:
        half = longest // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
