"""Posts OTLP requests, given in hex on standard input, to a Jaeger collector. Runs in its own environment."""

import sys
import warnings

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.exporter.jaeger.thrift import JaegerExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.util import BoundedList
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags, set_tracer_provider


def plain(attributes):
    values = {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}
    return {key: value for key, value in values.items() if isinstance(value, (str, int, float))}


def context(trace_id, span_id):
    return SpanContext(int.from_bytes(trace_id, "big"), int.from_bytes(span_id, "big"), False, TraceFlags(1))


def readable(span, resource):
    return ReadableSpan(
        name=span.name,
        context=context(span.trace_id, span.span_id),
        parent=context(span.trace_id, span.parent_span_id) if span.parent_span_id else None,
        resource=resource,
        attributes=BoundedAttributes(attributes=plain(span.attributes)),
        links=BoundedList.from_seq(None, [Link(context(link.trace_id, link.span_id)) for link in span.links]),
        status=Status(StatusCode.ERROR, span.status.message) if span.status.code == 2 else Status(),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
    )


warnings.simplefilter("ignore")
set_tracer_provider(TracerProvider())
exporter = JaegerExporter(collector_endpoint=sys.argv[1])
for line in sys.stdin:
    for group in ExportTraceServiceRequest.FromString(bytes.fromhex(line)).resource_spans:
        resource = Resource(plain(group.resource.attributes))
        exporter.export([readable(span, resource) for scope in group.scope_spans for span in scope.spans])
