"""One request to an engine. It sees the answer's bytes as the job reads them, and reads none itself."""

import re
import time
from collections.abc import Sequence
from urllib.parse import urlsplit

import msgspec

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.samples import address_of
from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_exporters.format.values import clean_attributes
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.interruptions import ignoring
from otel_rl_trace.integrations.engines.answers import Answer, Figures, figures_of
from otel_rl_trace.tracing import compiler, sampler_orders
from otel_rl_trace.tracing.handle import OPEN, MutableSpan
from otel_rl_trace.tracing.runtime import active
from otel_rl_trace.tracing.scope import current_role

GENERATING_PATH = re.compile(r"/(completions?|generate|responses|messages)/?$")
MAX_BYTES = 2**23
_MAX_TRIES = 8  # at a body that seemed whole
_TELLING = re.compile(rb'"(usage|timings|metrics|finish_reason)": ?[{"]')
_ANSWER = re.compile(rb'data:|event:|\[|{(?!\s*("(error|detail|message)"|"object": ?"error"))')
_SUMS = (names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CACHED_TOKENS, names.PREEMPTIONS, *names.ENGINE_TIMES)

_decode = msgspec.json.Decoder(Answer | list[Answer]).decode
_guard = Guard("reading an engine's answer")


class Request:
    """Its figures are added to its span's, since a span may make several."""

    def __init__(self, spans: Sequence[MutableSpan]) -> None:
        self._spans = spans
        self._added: Figures | None = None

    def note(self, figures: Figures) -> None:
        """What is known of it by now. A call over a list is told only of the engine."""
        if len(self._spans) != 1:
            _set(self._spans, kind_alone(figures))
            return
        attrs: Figures = self._spans[0].attrs
        changes = dict(figures)
        if self._added is None:
            self._added = {}
            changes[names.ENGINE_REQUESTS] = attrs.get(names.ENGINE_REQUESTS, 0) + 1
            if changes[names.ENGINE_REQUESTS] == 1:  # tokens that its span was given are this request's
                self._added = {key: attrs[key] for key in _SUMS if type(attrs.get(key)) is int}
        for key in figures.keys() & _SUMS:
            changes[key] = round(attrs.get(key, 0) - self._added.get(key, 0) + figures[key], 6)
            self._added[key] = figures[key]
        _set(self._spans, changes)


class Tap(Request):
    """One over HTTP."""

    def __init__(self, spans: Sequence[MutableSpan], url: str | None) -> None:
        super().__init__(spans)
        self._url = url  # of an engine that may be sampled
        self._began = time.perf_counter()
        self._chunks: list[bytes] | None = []  # None once no more is wanted
        self._size = self._tries = 0
        self._is_stream: bool | None = None

    @compiler.skipped
    def feed(self, chunk: object) -> None:
        if self._chunks is None or type(chunk) is not bytes or not chunk:
            return
        with _guard:
            if self._is_stream is None and (start := chunk[:64].lstrip()):
                self._is_stream = start[:1] not in b"{["
                if _ANSWER.match(start):
                    self.note({})
            self._chunks.append(chunk)
            self._size += len(chunk)
            if self._size > MAX_BYTES or self._tries > _MAX_TRIES:
                self._chunks = None
            elif self._is_stream and b"\n" in chunk:
                *lines, rest = b"".join(self._chunks).split(b"\n")
                self._chunks, self._size = [rest], len(rest)
                for line in filter(_TELLING.search, lines):
                    self._read(line.removeprefix(b"data:"))
            elif not self._is_stream and chunk[-8:].rstrip()[-1:] in (b"}", b"]"):
                self._tries += 1
                if self._read(b"".join(self._chunks)):
                    self._chunks = None

    def _read(self, data: bytes) -> bool:
        with ignoring(*BAD_JSON):
            read = _decode(data)
            first, *others = (read or [Answer()]) if isinstance(read, list) else [read]
            figures = figures_of(first, time.perf_counter() - self._began)
            figures = kind_alone(figures) if others else figures
            if figures:
                self.note(figures)
            if self._url is not None and names.ENGINE_KIND in figures:
                sampler_orders.add_engine(self._url)
            return True
        return False


@compiler.skipped
def tap_for(method: object, url: object) -> Tap | None:
    """If this is a call for generation. Its span is given the address."""
    if str(method).upper() != "POST" or active() is None:
        return None
    role, scope = current_role()
    parts = urlsplit(str(url))
    if role in ("tool", "reward", "weight_sync") or not (
        parts.hostname and GENERATING_PATH.search(parts.path)
    ):
        return None
    spans = scope.spans if scope is not None and role == "generation" else ()
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if len(spans) == 1 and names.SERVER_PORT in spans[0].attrs:  # its first request needs no count
        attrs: Figures = spans[0].attrs
        _set(spans, {names.ENGINE_SENT: attrs.get(names.ENGINE_SENT, 1) + 1})
    _set(spans, {names.SERVER_ADDRESS: parts.hostname, names.SERVER_PORT: port})
    # What is called over TLS is a hosted API, or behind a gateway.
    return Tap(spans, f"http://{address_of(parts.hostname, port)}" if parts.scheme == "http" else None)


def kind_alone(figures: Figures) -> Figures:
    """For figures that are of one request among several."""
    return {key: value for key, value in figures.items() if key == names.ENGINE_KIND}


def _set(spans: Sequence[MutableSpan], attributes: Figures) -> None:
    cleaned = clean_attributes(attributes) if spans else {}
    for span in spans:
        if span.state == OPEN:
            span.add_attributes(cleaned)
