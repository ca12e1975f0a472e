"""The HTTP side of the viewer. It only reads, and takes neither SQL nor paths."""

import os
import secrets
import signal
import socket
import sys
import threading
import time

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.viewer.answers import Answers
from otel_rl_trace.viewer.page import render
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import Views

_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


def application(views: Views) -> Starlette:
    settings, answers = views.settings, Answers(views)

    def answer(request: Request) -> Response:
        if (refusal := _refusal(settings, request)) is not None:
            return PlainTextResponse(refusal, 403, _HEADERS)
        # By the end of the path, since a proxy may leave its prefix on.
        path, query = request.url.path, request.query_params
        try:
            if path.endswith("/api/trace"):
                result = views.xtuner()
            elif path.endswith("/api/view"):
                result = answers.get(
                    query.get("name", ""), query.get("scope", "latest"), query.get("argument", "")
                )
            elif "/api/" in path or "." in path.removesuffix("index.html").rpartition("/")[2]:
                return PlainTextResponse("Not found", 404, _HEADERS)
            else:
                return HTMLResponse(render(settings), headers=_HEADERS)
        except InputError as error:
            return PlainTextResponse(str(error), 400, _HEADERS)
        return Response(msgspec.json.encode(result), media_type="application/json", headers=_HEADERS)

    return Starlette(
        routes=[Route("/{path:path}", answer)], middleware=[Middleware(GZipMiddleware, compresslevel=4)]
    )


def serve(settings: Settings, listener: socket.socket) -> None:
    views = Views(settings)
    threading.Thread(target=views.load, daemon=True).start()  # load before the first visit
    config = uvicorn.Config(
        application(views), log_level="error", access_log=False, timeout_graceful_shutdown=1
    )
    # uvicorn raises the signal again once it has stopped. Leave by an exception, so that temporary files go.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        uvicorn.Server(config).run([listener])
    finally:
        views.close()


def _refusal(settings: Settings, request: Request) -> str | None:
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
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(5)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(int(sys.argv[2]),), daemon=True).start()
    os.nice(5)
    serve(msgspec.json.decode(sys.stdin.buffer.read(), type=Settings), socket.socket(fileno=int(sys.argv[1])))
