"""Stands in for the `otelcol --config FILE` that XTuner starts: its gRPC receiver and its file exporter."""

import base64
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import yaml
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

config = yaml.safe_load(Path(sys.argv[2]).read_text())


def with_hex_ids(fields):
    for key in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
        fields[key] = base64.b64decode(fields[key]).hex()
    return fields


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def Export(self, request, context):
        text = json.dumps(MessageToDict(request, use_integers_for_enums=True))
        with Path(config["exporters"]["file"]["path"]).open("a") as file:
            print(json.dumps(json.loads(text, object_hook=with_hex_ids), separators=(",", ":")), file=file)
        return trace_service_pb2.ExportTraceServiceResponse()


port = config["receivers"]["otlp"]["protocols"]["grpc"]["endpoint"].rpartition(":")[2]
server = grpc.server(ThreadPoolExecutor(1))
trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
server.add_insecure_port(f"127.0.0.1:{port}")
server.start()
server.wait_for_termination()
