"""An OTLP receiver on real loopback sockets, for gRPC and HTTP."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@dataclass
class Received:
    name: str
    trace: str
    span: str
    parent: str
    start_ns: int
    end_ns: int
    status: tuple
    attributes: dict
    links: list
    events: list
    resource: dict


def plain(attributes):
    def value(any_value):
        kind = any_value.WhichOneof("value")
        found = getattr(any_value, kind)
        return [value(item) for item in found.values] if kind == "array_value" else found

    return {pair.key: value(pair.value) for pair in attributes}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, http_port=0):
        self.requests, self.headers = [], []
        self.status, self.delay_s = 200, 0
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                status = receiver.status if self.path == "/v1/traces" else 404
                if status == 200:
                    request = trace_service_pb2.ExportTraceServiceRequest.FromString(body)
                    receiver.take(request, self.headers.items())
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", http_port), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(4))  # with gRPC's own limit of 4 MiB
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.endpoints = {
            "http/protobuf": f"http://127.0.0.1:{self._http.server_port}",
            "grpc": f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}",
        }
        self.url = self.endpoints["http/protobuf"]

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):
        self.take(request, context.invocation_metadata())
        return trace_service_pb2.ExportTraceServiceResponse()

    def take(self, request, headers):
        time.sleep(self.delay_s)
        self.requests.append(request)
        self.headers.append({name.lower(): value for name, value in headers})

    @property
    def spans(self):
        return [span for request in list(self.requests) for span in spans_of(request)]

    def named(self, name):
        return [span for span in self.spans if span.name == name]


def spans_of(request):
    for group in request.resource_spans:
        resource = plain(group.resource.attributes)
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield Received(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                (span.status.code, span.status.message),
                plain(span.attributes),
                [(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
                [(event.name, plain(event.attributes)) for event in span.events],
                resource,
            )
