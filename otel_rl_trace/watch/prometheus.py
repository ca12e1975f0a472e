"""Serves the latest metrics to Prometheus. OpenTelemetry's own exporter would pin the SDK's version."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from opentelemetry.sdk.metrics import export
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Exemplar
from prometheus_client.utils import floatToGoString

from otel_rl_trace.analysis.errors import InputError

_UNITS = {"s": "_seconds", "1": "_ratio"}


def family_name(name: str, unit: str | None) -> str:
    """By OpenTelemetry's rules for Prometheus. A counter's samples add `_total`."""
    return name.replace(".", "_") + _UNITS.get(unit or "", "")


class Endpoint(Collector):
    def __init__(self, host: str, port: int) -> None:
        self._data: export.MetricsData | None = None
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{self._server.server_port}/metrics"

    def publish(self, data: export.MetricsData) -> None:
        self._data = data

    def close(self, deadline: float) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterator[Metric]:
        for of_resource in self._data.resource_metrics if self._data else ():
            for of_scope in of_resource.scope_metrics:
                yield from map(_family, of_scope.metrics)


def _family(metric: export.Metric) -> Metric:
    name = family_name(metric.name, metric.unit)
    kinds: dict[type, str] = {export.Sum: "counter", export.Gauge: "gauge", export.Histogram: "histogram"}
    family = Metric(name, metric.description or "", kinds[type(metric.data)])
    for point in metric.data.data_points:
        labels = {key: str(value) for key, value in (point.attributes or {}).items()}
        if isinstance(point, export.HistogramDataPoint):
            _add_buckets(family, labels, point)
        elif isinstance(point, export.NumberDataPoint) and family.type == "counter":
            exemplar = next(map(_exemplar, point.exemplars), None)
            family.add_sample(f"{name}_total", labels, point.value, exemplar=exemplar)
        elif isinstance(point, export.NumberDataPoint):
            family.add_sample(name, labels, point.value)
    return family


def _add_buckets(family: Metric, labels: dict[str, str], point: export.HistogramDataPoint) -> None:
    exemplars = {bisect_left(point.explicit_bounds, each.value): _exemplar(each) for each in point.exemplars}
    bounds = [*point.explicit_bounds, float("inf")]
    for bucket, count in enumerate(accumulate(point.bucket_counts)):
        bound = {"le": floatToGoString(bounds[bucket])}  # type: ignore[no-untyped-call]
        family.add_sample(f"{family.name}_bucket", labels | bound, count, exemplar=exemplars.get(bucket))
    family.add_sample(f"{family.name}_count", labels, point.count)
    family.add_sample(f"{family.name}_sum", labels, point.sum)


def _exemplar(exemplar: Any) -> Exemplar:
    ids = {"trace_id": f"{exemplar.trace_id:032x}", "span_id": f"{exemplar.span_id:016x}"}
    return Exemplar(ids, exemplar.value, exemplar.time_unix_nano / 1e9)
