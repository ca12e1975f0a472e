"""HTTP clients: `traceparent` for the job's own engines, and a look at what those answer.

A tool's or a judge's requests may go to anyone, and are left alone.
"""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator, MutableMapping
from contextlib import aclosing, closing
from contextvars import ContextVar
from typing import Any

from otel_rl_exporters.format.attributes import ROLE
from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.engines.requests import Tap, tap_for
from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.tracing import compiler
from otel_rl_trace.tracing.propagation import inject_context
from otel_rl_trace.tracing.scope import current_scope

_HEADER = "traceparent"
_ROLES_OF_ENGINES = ("generation", "weight_sync")

_guard = Guard("following an HTTP request")
_taps: "weakref.WeakKeyDictionary[Any, Tap]" = weakref.WeakKeyDictionary()  # by request
_readers: dict[int, Tap] = {}  # by the id of aiohttp's reader, to which there can be no weak reference
_begun: ContextVar[Tap | None] = ContextVar("otel_rl_trace_request", default=None)


def _request(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    request = make(*args, **kwargs)
    with _guard:
        _add_header(request.headers)
        if (tap := tap_for(request.method, request.url)) is not None:
            _taps[request] = tap
    return request


def _tap_of(response: Any) -> Tap | None:
    with _guard:
        request = vars(response).get("request") or vars(response).get("_request")
        return None if request is None else _taps.pop(request, None)
    return None


def _body(original: Callable[..., Any], response: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Both libraries read a whole body through their iterators too."""
    chunks = original(response, *args, **kwargs)
    if not _taps or (tap := _tap_of(response)) is None:
        return chunks
    return (_passed_on_later if hasattr(chunks, "aclose") else _passed_on)(chunks, tap)


def _passed_on(chunks: Any, tap: Tap) -> Iterator[Any]:
    with closing(chunks):
        for chunk in chunks:
            tap.feed(chunk)
            yield chunk


async def _passed_on_later(chunks: Any, tap: Tap) -> AsyncIterator[Any]:
    async with aclosing(chunks):
        async for chunk in chunks:
            tap.feed(chunk)
            yield chunk


def _headers(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    headers = make(*args, **kwargs)
    with _guard:
        _add_header(headers)
    return headers


def _aiohttp_request(original: Callable[..., None], request: Any, /, *args: Any, **kwargs: Any) -> None:
    original(request, *args, **kwargs)
    with _guard:
        tap = tap_for(request.method, request.url)
        if tap is not None or _begun.get() is not None:
            _begun.set(tap)


def _aiohttp_answered(original: Callable[..., None], reader: Any, callback: Any, /) -> None:
    """A response hands its reader a method of its own, in the task that made the request."""
    original(reader, callback)
    if (tap := _begun.get()) is not None:
        with _guard:
            _begun.set(None)
            weakref.finalize(callback.__self__, _forget, id(reader), tap)
            _readers[id(reader)] = tap


def _forget(reader: int, tap: Tap) -> None:
    if _readers.get(reader) is tap:
        del _readers[reader]


def _aiohttp_read(original: Callable[..., bytes], reader: Any, /, *args: Any) -> bytes:
    chunk = original(reader, *args)
    if (tap := _readers.get(id(reader))) is not None:
        tap.feed(chunk)
    return chunk


@compiler.skipped
def _add_header(headers: MutableMapping[str, str]) -> None:
    if _given_role() not in _ROLES_OF_ENGINES or _HEADER in headers:
        return
    if (value := inject_context().get(_HEADER)) is not None:
        headers[_HEADER] = value


def _given_role() -> object:
    """That of the innermost span that has one. A name alone does not send our ids anywhere."""
    scope = current_scope()
    while scope is not None:
        span = scope.first()
        if span is not None and span.otel.subject == "refit":
            return "weight_sync"  # a span that came from another process has no attributes
        if span is not None and (role := span.attrs.get(ROLE)) is not None:
            return role
        scope = scope.outer
    return None


def _client(package: str, versions: str, module: str, wrappers: dict[str, Callable[..., Any]]) -> Integration:
    return Integration(
        package,
        versions,
        module=module,
        wrappers={Known(name): wrapper for name, wrapper in wrappers.items()},
        without="its requests to an engine have no traceparent, and their answers are not read",
    )


def _httpx(package: str, versions: str) -> Integration:
    wrappers = {f"{package}._models:Response.{name}": _body for name in ("iter_bytes", "aiter_bytes")}
    return _client(
        package,
        versions,
        f"{package}._client",
        {f"{package}._client:BaseClient.build_request": _request, **wrappers},
    )


INTEGRATIONS = (
    _client(
        "requests",
        ">=2",
        "requests.sessions",
        {
            "requests.sessions:Session.prepare_request": _request,
            "requests.models:Response.iter_content": _body,
        },
    ),
    _httpx("httpx", ">=0.23"),
    _httpx("httpx2", ">=2"),
    _client(
        "aiohttp",
        ">=3.8",
        "aiohttp.client",
        {
            "aiohttp.client:ClientSession._prepare_headers": _headers,
            "aiohttp.client_reqrep:ClientRequest.__init__": _aiohttp_request,
            "aiohttp.streams:StreamReader.on_eof": _aiohttp_answered,
            "aiohttp.streams:StreamReader._read_nowait_chunk": _aiohttp_read,
        },
    ),
)
