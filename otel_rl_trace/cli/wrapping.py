"""Breaks prose into lines, but never inside what a reader would copy or read as one thing."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

DEFAULT_WIDTH = 100
_MIN_WIDTH = 40
_UNBROKEN = (
    r"`[^`]+`",  # a command
    r"\d (?:us|ms|s|min|h|[kMG]?B|[MG]iB)\b",
    r"(?:, )?\b(?:pid|rank|step) \d",
    r" \([^()]+:\d+\)",  # a function's file and line
    r"(?<!\S)--[a-z-]+ (?:--[a-z]|[\dA-Z])",  # an option and its value
)


def width_of(stream: TextIO) -> int:
    """COLUMNS if it is set, else the terminal's width, else 100."""
    with suppress(KeyError, ValueError):
        if (columns := int(os.environ["COLUMNS"])) > 0:
            return max(columns, _MIN_WIDTH)
    with suppress(OSError, ValueError):
        if columns := os.get_terminal_size(stream.fileno()).columns:
            return max(columns, _MIN_WIDTH)
    return DEFAULT_WIDTH


def wrap(text: str, width: int, keep: Iterable[object] = ()) -> list[str]:
    """The lines of `text`. Later ones line up under its indent or bullet. Each of `keep` stays whole."""
    if len(text) <= width:
        return [text]
    body = text.lstrip(" ").removeprefix("* ")
    start = text[: len(text) - len(body)]
    first, *words = _words(body, keep)
    lines = [start + first]
    for word in words:
        if len(lines[-1]) + 1 + len(word) <= width:
            lines[-1] += f" {word}"
        elif word:
            lines.append(" " * len(start) + word)
    return lines


def _words(text: str, keep: Iterable[object]) -> list[str]:
    """`text`, split at each space where a line may end."""
    unbroken: set[int] = set()
    for pattern in (*_UNBROKEN, *(re.escape(str(each)) for each in keep)):
        for match in re.finditer(pattern, text):
            unbroken.update(range(*match.span()))
    spaces = [match.start() for match in re.finditer(" ", text) if match.start() not in unbroken]
    return [text[after + 1 : before] for after, before in zip([-1, *spaces], [*spaces, None], strict=True)]
