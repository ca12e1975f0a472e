"""An HTTP server on loopback that gives set answers, piece by piece, and keeps what it was asked."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Serving:
    """`routes` gives each path its bytes, or a function that is given the handler and yields the pieces."""

    def __init__(self, routes):
        self.routes = routes
        self.asked = []
        self.bodies = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self._server.handle_error = lambda *_: None  # a client that hangs up
        self.port = self._server.server_port
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def requests_for(self, path):
        return [headers for asked, headers in self.asked if asked == path]


class _Handler(BaseHTTPRequestHandler):
    status = 200

    def do_GET(self):
        self.server.owner.asked.append((self.path, dict(self.headers)))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.owner.bodies.append(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        self.more_headers = {}
        route = self.server.owner.routes.get(self.path)
        self.status = 404 if route is None else 200
        pieces = iter(route(self) if callable(route) else [route or b""])
        first = next(pieces)
        self.send_response(self.status)
        kind = "text/event-stream" if first.startswith((b"data", b"event")) else "application/json"
        for name, value in ({"Content-Type": kind} | self.more_headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(first)
        for piece in pieces:
            self.wfile.write(piece)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass
