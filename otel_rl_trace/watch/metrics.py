"""The metrics, as one table, and their collection by the OpenTelemetry SDK."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import Exemplar, MeterProvider, export
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, set_span_in_context

from otel_rl_exporters.format.samples import GpuSample
from otel_rl_exporters.format.schema import LIBRARY
from otel_rl_trace.analysis.results.budget import Budget
from otel_rl_trace.analysis.tables.rollouts import STATES
from otel_rl_trace.watch.histograms import Example, Histogram
from otel_rl_trace.watch.readings import Readings
from otel_rl_trace.watch.tally import Tally

_ENDINGS = [state for state in STATES if state != "running"]


@dataclass
class Figures:
    """All that the metrics are read from."""

    tally: Tally
    now: Readings = field(default_factory=Readings)
    step: int | None = None  # the latest whose budget was worked out
    budget: Budget | None = None
    diagnoses: Counter[tuple[str, str]] = field(default_factory=Counter)  # by code and severity
    alerts_lost: Counter[str] = field(default_factory=Counter)


# By the value of the metric's label, or by a tuple for none or several.
_Values = Mapping[Any, float | Histogram | None]


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    unit: str
    labels: tuple[str, ...]
    description: str
    read: Callable[[Figures], _Values]
    examples: Callable[[Figures], Mapping[str, Example]] = lambda _: {}


def _idle_shares(figures: Figures) -> dict[str, float | None]:
    budget = figures.budget
    if budget is None:
        return {}
    return {"generators": budget.generator_idle_share, "trainers": budget.trainer_idle_share}


def _of_engines(
    name: str, kind: Literal["counter", "gauge"], unit: str, description: str, key: str
) -> Metric:
    def read(figures: Figures) -> _Values:
        return {address: getattr(sample, key) for address, sample in figures.now.engines.items()}

    return Metric(f"rl.engine.{name}", kind, unit, ("engine",), description, read)


def _of_gpus(name: str, unit: str, description: str, value: Callable[[GpuSample], float | None]) -> Metric:
    def read(figures: Figures) -> _Values:
        return {key: value(sample) for key, sample in figures.now.gpus.items()}

    return Metric(f"rl.gpu.{name}", "gauge", unit, ("host", "gpu"), description, read)


METRICS = [
    Metric(
        "rl.rollouts",
        "counter",
        "{rollout}",
        ("status",),
        "Rollouts that have completed, failed, or were aborted, cancelled or lost.",
        lambda it: {state: it.tally.fates.highest[state] for state in _ENDINGS},
    ),
    Metric(
        "rl.rollouts.reopened",
        "gauge",
        "{rollout}",
        ("status",),
        "How far that counter is ahead of `report`, since rollouts that it counted were taken up again.",
        lambda it: {state: it.tally.fates.highest[state] - it.tally.fates.now[state] for state in _ENDINGS},
    ),
    Metric(
        "rl.rollouts.in_flight",
        "gauge",
        "{rollout}",
        (),
        "Rollouts with an open span.",
        lambda it: {(): it.now.in_flight},
    ),
    Metric(
        "rl.open.oldest_age",
        "gauge",
        "s",
        ("kind",),
        "The age of the oldest open rollout, refit and step.",
        lambda it: it.now.oldest_s,
    ),
    Metric(
        "rl.stage.duration",
        "histogram",
        "s",
        ("stage",),
        "The spans that have ended, by name.",
        lambda it: it.tally.stages,
    ),
    Metric("rl.step.duration", "histogram", "s", (), "Train steps.", lambda it: {(): it.tally.steps}),
    Metric(
        "rl.refit.duration",
        "histogram",
        "s",
        (),
        "Weight refits, each by its slowest rank.",
        lambda it: {(): it.tally.refits},
    ),
    Metric(
        "rl.step.number",
        "gauge",
        "{step}",
        (),
        "The latest finished step whose budget has been worked out.",
        lambda it: {(): it.step},
    ),
    Metric(
        "rl.step.budget",
        "gauge",
        "s",
        ("part",),
        "That step's wall time, in parts that add up to it.",
        lambda it: it.budget.parts if it.budget else {},
    ),
    Metric(
        "rl.step.idle",
        "gauge",
        "1",
        ("side",),
        "That step's idle share of generators and trainers.",
        _idle_shares,
    ),
    Metric(
        "rl.output_tokens",
        "counter",
        "{token}",
        (),
        "Tokens generated.",
        lambda it: {(): round(it.tally.tokens)},
    ),
    Metric(
        "rl.rollout.staleness",
        "histogram",
        "{version}",
        (),
        "How many versions a rollout's weights were behind its step.",
        lambda it: {(): it.tally.fates.staleness},
    ),
    Metric(
        "rl.errors",
        "counter",
        "{error}",
        ("stage",),
        "Spans that ended in an error.",
        lambda it: it.tally.errors,
        lambda it: it.tally.last_errors,
    ),
    Metric(
        "rl.processes",
        "gauge",
        "{process}",
        ("state",),
        "The traced processes of a run that has not ended: alive, frozen or dead.",
        lambda it: it.now.processes,
    ),
    Metric(
        "rl.engine.up",
        "gauge",
        "{engine}",
        ("engine",),
        "1 if it gave its metrics when it was last asked, and else 0.",
        lambda it: {address: int(sample.error is None) for address, sample in it.now.engines.items()},
    ),
    _of_engines("running", "gauge", "{request}", "The requests that it is serving.", "running"),
    _of_engines("waiting", "gauge", "{request}", "The requests in its queue.", "waiting"),
    _of_engines("kv_usage", "gauge", "1", "The share of its KV cache in use.", "kv_usage"),
    _of_engines("preemptions", "counter", "{request}", "Its own count of preemptions.", "preemptions"),
    _of_engines("prefix_hits", "counter", "{token}", "Prompt tokens that were in its cache.", "prefix_hits"),
    _of_engines("input_tokens", "counter", "{token}", "Its own count of prompt tokens.", "input_tokens"),
    _of_engines("output_tokens", "counter", "{token}", "Its own count of generated tokens.", "output_tokens"),
    _of_gpus("busy", "1", "The share of the time in which a kernel ran.", lambda gpu: gpu.busy),
    _of_gpus("memory", "By", "Its memory in use.", lambda gpu: gpu.used_bytes),
    _of_gpus("throttled", "{gpu}", "1 while its clock is held down.", lambda gpu: int(bool(gpu.throttled))),
    _of_gpus("ecc_errors", "{error}", "Uncorrected memory errors.", lambda gpu: gpu.ecc_errors),
    Metric(
        "rl.diagnoses.active",
        "gauge",
        "{diagnosis}",
        ("code", "severity"),
        "The alerts that are firing.",
        lambda it: {tuple(key): count for key, count in it.diagnoses.items()},
    ),
    Metric(
        "rl.trace.losses",
        "counter",
        "{event}",
        ("cause",),
        "Events that were dropped (disk, buffer, closed), not delivered (otlp) or are unreadable.",
        lambda it: it.tally.losses,
    ),
    Metric(
        "rl.trace.silence",
        "gauge",
        "s",
        (),
        "The time since the last line of a run that has not ended.",
        lambda it: {(): it.now.silence_s},
    ),
    Metric(
        "rl.alerts.lost",
        "counter",
        "{alert}",
        ("receiver",),
        "Alerts that were given up on, for webhooks and for commands.",
        lambda it: it.alerts_lost,
    ),
    Metric(
        "rl.watch.last_look",
        "gauge",
        "s",
        (),
        "The Unix time at which these figures were worked out.",
        lambda _: {(): time.time()},
    ),
]


class Meter:
    """Counters start from 0 with each `Meter`, so files that are read anew get a new one."""

    def __init__(self, figures: Figures) -> None:
        self.figures = figures
        self._reader = export.InMemoryMetricReader()
        resource = Resource({"service.name": "otel-rl-trace-watch"}).merge(_named_resource())
        self._provider = MeterProvider([self._reader], resource, shutdown_on_exit=False)
        meter = self._provider.get_meter(LIBRARY)
        for metric in METRICS:
            about = metric.name, [self._observer(metric)], metric.unit, metric.description
            if metric.kind == "counter":
                meter.create_observable_counter(*about)
            elif metric.kind == "gauge":
                meter.create_observable_gauge(*about)

    def collect(self) -> export.MetricsData | None:
        """None if the SDK is disabled."""
        data = self._reader.get_metrics_data()
        if data is None:
            return None
        (of_resource,) = data.resource_metrics
        (of_scope,) = of_resource.scope_metrics
        histograms = [self._histogram(metric) for metric in METRICS if metric.kind == "histogram"]
        metrics = [*of_scope.metrics, *filter(None, histograms)]
        return export.MetricsData([replace(of_resource, scope_metrics=[replace(of_scope, metrics=metrics)])])

    def close(self) -> None:
        self._provider.shutdown()
        self.figures.tally.fates.close()

    def _series(self, metric: Metric) -> Iterator[tuple[dict[str, str], float | Histogram | None]]:
        for key, value in metric.read(self.figures).items():
            values = (key,) if isinstance(key, str) else key
            yield dict(zip(metric.labels, values, strict=True)), value

    def _observer(self, metric: Metric) -> Callable[[CallbackOptions], Iterator[Observation]]:
        def observe(_: CallbackOptions) -> Iterator[Observation]:
            examples = metric.examples(self.figures)
            for labels, value in self._series(metric):
                if value is None or isinstance(value, Histogram):
                    continue
                context = None
                if example := examples.get(next(iter(labels.values()), "")):
                    ids = SpanContext(example.trace_id, example.span_id, True, TraceFlags(TraceFlags.SAMPLED))
                    context = set_span_in_context(NonRecordingSpan(ids))
                yield Observation(value, labels, context)

        return observe

    def _histogram(self, metric: Metric) -> export.Metric | None:
        points = [
            export.HistogramDataPoint(
                attributes=labels,
                start_time_unix_nano=self.figures.tally.began_ns,
                time_unix_nano=time.time_ns(),
                count=sum(histogram.counts),
                sum=histogram.total,
                bucket_counts=list(histogram.counts),
                explicit_bounds=histogram.bounds,
                min=histogram.least if any(histogram.counts) else 0,
                max=histogram.most if any(histogram.counts) else 0,
                exemplars=list(map(_exemplar, histogram.examples.values())),
            )
            for labels, histogram in self._series(metric)
            if isinstance(histogram, Histogram)
        ]
        if not points:
            return None
        data = export.Histogram(points, export.AggregationTemporality.CUMULATIVE)
        return export.Metric(metric.name, metric.description, metric.unit, data)


def _exemplar(example: Example) -> Exemplar:
    return Exemplar({}, example.value, round(example.at_s * 1e9), example.span_id, example.trace_id)


def _named_resource() -> Resource:
    """What OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES say, without the SDK's name for a nameless one."""
    attributes = dict(Resource.create().attributes)
    if str(attributes.get("service.name")).startswith("unknown_service"):
        del attributes["service.name"]
    return Resource(attributes)
