"""Makes a server's or a library's text fit for a log: no secret, no control code, and short."""

import re
from urllib.parse import quote, unquote

from otel_rl_exporters.format.values import clean_error
from otel_rl_exporters.otlp.destination import Destination

_SHORT = 6  # a value under this length turns up inside other words by chance


class Redactor:
    def __init__(self, destination: Destination) -> None:
        longest_first = sorted(_secrets(destination), key=len, reverse=True)
        self._patterns = [_pattern(secret) for secret in longest_first]

    def clean(self, text: str) -> str:
        # Before the cut, which could leave half a secret.
        for pattern in self._patterns:
            text = re.sub(pattern, "***", text)
        return clean_error("".join(map(_printable, clean_error(" ".join(text.split())))))


def _secrets(destination: Destination) -> set[str]:
    found = {destination.query, *destination.user.split(":", 1)}
    for pair in destination.query.split("&"):
        found.add(pair.split("=", 1)[-1])
    for value in destination.all_headers().values():
        found.add(value)
        found.add(value.partition(" ")[2])  # the token without its "Bearer"
    found |= {unquote(secret) for secret in found}
    found |= {quote(secret, safe="", errors="replace") for secret in found}
    found |= {repr(secret)[1:-1] for secret in found}
    return found - {""}


def _pattern(secret: str) -> str:
    if len(secret) >= _SHORT:
        return re.escape(secret)
    return rf"(?<!\w)(?<!\w\.){re.escape(secret)}(?!\.?\w)"


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()
