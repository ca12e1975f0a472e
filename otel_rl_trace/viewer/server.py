"""The HTTP side of the viewer. It only reads, and takes neither SQL nor paths."""

import logging
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.following import READING_ERRORS
from otel_rl_trace.analysis.questions.transcripts import transcript_of
from otel_rl_trace.analysis.results import Data
from otel_rl_trace.analysis.results.phrases import cause_of
from otel_rl_trace.viewer.owner import is_ours
from otel_rl_trace.viewer.page import render
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import Views

_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def _view(views: Views, query: QueryParams) -> Data:
    question = (
        query.get("name", ""),
        query.get("scope", "latest"),
        query.get("argument", ""),
        query.get("run", ""),
    )
    answer = views.cache.get_without_waiting(question, lambda: views.get(*question))
    # By our own clock, since the browser's may differ.
    return answer | {"age_s": time.time() - answer.get("read_at_s", time.time())}


def _trace(views: Views, query: QueryParams) -> Data:
    return views.xtuner()


# By what follows `/api/`, since a proxy may leave its prefix on. Any other path gets the page.
_ROUTES: dict[str, Callable[[Views, QueryParams], Data]] = {"view": _view, "trace": _trace}


def application(views: Views) -> Starlette:
    """The page and its routes, behind the check of the token or the host name."""

    def answer(request: Request) -> Response:
        if refusal := _refusal(views.settings, request):
            return PlainTextResponse(refusal, 403, _HEADERS)
        _, is_api, route = request.url.path.rpartition("/api/")
        is_file = "." in route.removesuffix("index.html").rpartition("/")[2]
        if not (is_api or is_file):
            return HTMLResponse(render(views.settings), headers=_HEADERS)
        if route not in _ROUTES:
            return PlainTextResponse("Not found", 404, _HEADERS)
        try:
            result = _ROUTES[route](views, request.query_params)
            result = _with_transcript(result, views.settings, request)
        except InputError as error:
            return PlainTextResponse(str(error), 400, _HEADERS)
        except READING_ERRORS as error:  # the next request starts afresh
            return PlainTextResponse(f"The files could not be read: {cause_of(error)}", 503, _HEADERS)
        return Response(msgspec.json.encode(result), media_type="application/json", headers=_HEADERS)

    return Starlette(
        routes=[Route("/{path:path}", answer)], middleware=[Middleware(GZipMiddleware, compresslevel=4)]
    )


def _with_transcript(result: Data, settings: Settings, request: Request) -> Data:
    """It is added last, so that it is in no cache and no static page."""
    view = result.get("view") or {}
    found = view.get("rollout") if request.query_params.get("name") == "rollout" else None
    if not found or not request.client:
        return result
    if settings.token is None and not is_ours(request.client, request.scope["server"][1]):
        return result
    transcript = transcript_of(settings.path, found["rollout"], found["run"], found["trace_id"])
    return result | {"view": view | {"rollout": found | {"transcript": transcript}}}


def serve(settings: Settings, listener: socket.socket) -> None:
    """Answer on a socket that is already listening, until a signal ends it."""
    views = Views(settings)
    threading.Thread(target=views.load, daemon=True).start()  # load before the first visit
    config = uvicorn.Config(
        application(views),
        proxy_headers=False,
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=1,
    )
    # uvicorn raises the signal again once it has stopped. Leave by an exception, so that temporary files go.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server = uvicorn.Server(config)
    # An answer that is cut short by the end is no error.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    try:
        server.run([listener])
    finally:
        views.close()


def _refusal(settings: Settings, request: Request) -> str | None:
    """Why this request may not be answered, if it may not."""
    if settings.token is not None:
        given = request.query_params.get("token", "").encode(errors="replace")
        if secrets.compare_digest(given, settings.token.encode()):
            return None
        return "Use the URL with its token, as the viewer printed it."
    # Or any web page could read the trace, by pointing a name of its own at 127.0.0.1.
    host = request.headers.get("host", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if name in settings.allowed_hosts:
        return None
    return "This host name is not allowed. Behind a proxy, use --allow-host."


def _end_with(parent: int) -> None:
    """Stop once the process that started this one has gone, by force if need be."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(5)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(int(sys.argv[2]),), daemon=True).start()
    os.nice(5)
    serve(msgspec.json.decode(sys.stdin.buffer.read(), type=Settings), socket.socket(fileno=int(sys.argv[1])))
