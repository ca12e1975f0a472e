"""Stands in for an inference server, on loopback and in a thread. Equal requests get equal tokens."""

import json
import re
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

# What SGLang and vLLM are asked around a weight update. Each is accepted.
_WEIGHT_ROUTES = re.compile(r"weight|cache|memory|pause|resume|continue|abort|sleep|wake|health")


def completion(prompt, limit, seed=0):
    """Two to six token ids from 10 to 29, and whether `limit` cut them short."""
    number = zlib.crc32(repr((list(prompt), seed)).encode())
    tokens = [10 + (number >> 4 * place) % 20 for place in range(2 + number % 5)]
    return tokens[:limit], len(tokens) > limit


class Engine:
    """`with Engine({"/path": route}) as engine`, where `route(body)` returns the answer. Both are JSON.

    `requests` has the `path` and `traceparent` of each request, and `version` is the last `weight_version`
    that an `/update_weights...` route was sent.
    """

    def __init__(self, routes=None, decode=lambda tokens: " ".join(map(str, tokens))):
        self.routes = {"/generate": self.generate} | (routes or {})
        self.requests = []
        self.version = 0
        self._decode = decode
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.engine = self
        self.port = self._server.server_port
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def generate(self, body):
        """SGLang's `/generate`."""
        prompt = body.get("input_ids") or body["text"].split()
        sampling = body.get("sampling_params", {})
        tokens, is_cut = completion(
            prompt, sampling.get("max_new_tokens", 8), sampling.get("sampling_seed", 0)
        )
        meta = {
            "finish_reason": {"type": "length" if is_cut else "stop"},
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
            "cached_tokens": 0,
            "output_token_logprobs": [[-token / 10, token, None] for token in tokens],
            "weight_version": str(self.version),
        }
        return {"text": self._decode(tokens), "output_ids": tokens, "meta_info": meta}

    def answer(self, path, body):
        """The status and the JSON for one request."""
        if path in self.routes:
            return 200, self.routes[path](body)
        if not _WEIGHT_ROUTES.search(path):
            return 404, {"error": f"the stand-in engine has no route {path}"}
        if path.startswith("/update_weights"):
            self.version = body.get("weight_version", self.version)
        return 200, {"success": True, "message": "", "weight_version": str(self.version)}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # a whole batch connects at once


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        engine = self.server.engine
        path = urlsplit(self.path).path
        engine.requests.append({"path": path, "traceparent": self.headers["traceparent"]})
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, answer = engine.answer(path, json.loads(sent or "{}"))
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
