"""A completions server that is instrumented with plain OpenTelemetry. It prints its URL."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
tracer = provider.get_tracer("engine")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with tracer.start_as_current_span(
            "llm_request", propagate.extract(self.headers), trace.SpanKind.SERVER
        ):
            words = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"].split()
        usage = {"prompt_tokens": len(words), "completion_tokens": 1}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"text": words[0]}], "usage": usage}).encode())


server = HTTPServer(("127.0.0.1", 0), Handler)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
