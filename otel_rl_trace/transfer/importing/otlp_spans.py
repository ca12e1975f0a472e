"""Writes the spans of OTLP files as trace lines: XTuner's, an engine's, and ours that went to a Collector."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link, SpanContext, Status, StatusCode

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.lines import SpanRecord, record_of
from otel_rl_exporters.format.schema import Line, build_trace_id
from otel_rl_exporters.format.values import clean_error, clean_text
from otel_rl_trace.analysis.ingest.database import Queries
from otel_rl_trace.integrations.xtuner.their_tracer import RUN_ID as XTUNER_RUN_ID
from otel_rl_trace.tracing.ids import TraceIds
from otel_rl_trace.tracing.sdk import FLAGS
from otel_rl_trace.transfer.importing import engine_spans
from otel_rl_trace.transfer.importing.otlp_json import OtlpFiles, Span
from otel_rl_trace.transfer.importing.xtuner_spans import Rollouts

# Where both tracers were on, each of XTuner's traces has a link from a span of ours.
_LINKED_TRACES = f"""SELECT DISTINCT attr(link, 'attrs/{XTUNER_RUN_ID}'), attr(link, 'trace') FROM (
    SELECT unnest(json_extract(links, '$[*]')) AS link FROM good_lines
    WHERE contains(links, '{XTUNER_RUN_ID}')
)"""


class ImportedSpans(Struct):
    """Spans from OTLP JSON. The last four counts add up to the first."""

    read: int  # how many spans the files have
    added: int = 0  # how many of those were written to the folder
    already_there: int = 0  # how many the folder had already
    traced_live: int = 0  # left out, since the folder has their rollouts from our own tracer
    in_no_rollout: int = 0  # left out, since they have no `xtuner.rollout_id` and no parent of ours


@dataclass
class Process:
    """The new lines of one process, and its resource attributes."""

    resource: dict[str, Any]
    lines: list[Line]


class Translator:
    """Turns the files' spans into lines, but for those that the folder has."""

    def __init__(self, folder: Queries, files: OtlpFiles) -> None:
        self.counts = ImportedSpans(len(files.spans))
        self._files = files
        self._known = set(folder.column("SELECT DISTINCT span FROM good_lines"))
        self._traced_live = set(folder.tuples(_LINKED_TRACES))
        self._homes = engine_spans.homes(folder, files)
        for resource, span in files.spans:
            if names.LAUNCH_ID in resource:  # one Collector was sent both tracers' spans
                self._traced_live |= {(_xtuners_run(link.attrs()), link.trace_id) for link in span.links}

    def processes(self, run_id: str | None, default_run_id: str) -> list[Process]:
        """`run_id` replaces the runs that the files name, and the default is for those that name none."""
        found: dict[str, Process] = {}
        for resource, lines in (*self._ours(), *self._engines(), *self._xtuners()):
            run = run_id or resource.get(names.RUN_ID) or resource.get(XTUNER_RUN_ID) or default_run_id
            launch = resource.get(names.LAUNCH_ID) or resource.get(XTUNER_RUN_ID) or default_run_id
            described = resource | {names.RUN_ID: clean_text(run), names.LAUNCH_ID: clean_text(launch)}
            found.setdefault(repr(described), Process(described, [])).lines.extend(lines)
        return list(found.values())

    def _ours(self) -> Iterator[tuple[dict[str, Any], list[Line]]]:
        """They keep their ids. What OTLP has no place for is worked out again."""
        spans = [(resource, span) for resource, span in self._files.spans if names.LAUNCH_ID in resource]
        subjects = {span.trace_id: subject for _, span in spans if (subject := _subject_of(span))}
        calls = Counter(_call_of(resource, span) for resource, span in spans if _is_a_rollouts(span))
        for resource, span in spans:
            if not self._is_new(int(span.span_id, 16)):
                continue
            attrs = span.attrs()
            outcome = attrs.pop(names.OUTCOME, None)
            parent = int(span.parent_span_id or "0", 16)
            made = _readable(span, attrs, int(span.trace_id, 16), int(span.span_id, 16), parent)
            record = record_of(made)
            record.outcome = outcome and clean_text(outcome)
            if span.start_time_unix_nano == span.end_time_unix_nano:
                record.kind = "point"
            if record.rollout is None:
                record.attrs.pop(names.TRAIN_STEP, None)  # the line has a key for it
                record.otel.subject = subjects.get(span.trace_id, "other")
            elif calls[call := _call_of(resource, span)] > 1:
                record.otel.call = TraceIds("", "").hex_of("call", call)[:16]
            yield resource, _lines(record)

    def _engines(self) -> Iterator[tuple[dict[str, Any], list[Line]]]:
        """Another program's spans below one of a rollout's, which `traceparent` gave it."""
        for resource, span in self._files.spans:
            home = self._homes.get((span.trace_id, span.span_id))
            if home is not None and self._is_new(int(span.span_id, 16)):
                ids = (int(each, 16) for each in (span.trace_id, span.span_id, span.parent_span_id))
                made = _readable(span, span.attrs() | home.attrs, *ids)
                yield resource | home.resource, _lines(record_of(made))

    def _xtuners(self) -> Iterator[tuple[dict[str, Any], list[Line]]]:
        """They get new ids. The SDK takes them from `random`, which XTuner seeds, so runs share them."""
        runs: dict[str, list[tuple[dict[str, Any], Span]]] = defaultdict(list)
        for resource, span in self._files.spans:
            if names.LAUNCH_ID not in resource and (span.trace_id, span.span_id) not in self._homes:
                runs[_xtuners_run(resource)].append((resource, span))
        for run, spans in runs.items():
            ids = TraceIds(run, "imported")
            rollouts = Rollouts(span for _, span in spans)
            for resource, span in spans:
                attrs = rollouts.attributes(span)
                span_id = _new_id(ids, span, span.span_id)
                if (run, span.trace_id) in self._traced_live:
                    self.counts.traced_live += 1
                elif attrs is None:
                    self.counts.in_no_rollout += 1
                elif self._is_new(span_id):
                    rollout = build_trace_id(attrs.get(names.TASK_NAME), attrs[names.ROLLOUT_UID])
                    parent = _new_id(ids, span, span.parent_span_id) if span.parent_span_id else 0
                    made = _readable(span, attrs, ids.of("rollout", ascii(rollout)), span_id, parent)
                    yield resource, _lines(record_of(made))

    def _is_new(self, span_id: int) -> bool:
        if span_id in self._known:
            self.counts.already_there += 1
            return False
        self._known.add(span_id)
        self.counts.added += 1
        return True


def _xtuners_run(attrs: dict[str, Any]) -> str:
    return clean_text(attrs.get(XTUNER_RUN_ID, ""))


def _new_id(ids: TraceIds, span: Span, own_id: str) -> int:
    return ids.of(span.trace_id, own_id) >> 64


def _is_a_rollouts(span: Span) -> bool:
    return any(each.key == names.ROLLOUT_UID for each in span.attributes)


def _subject_of(span: Span) -> str | None:
    """What the trace is of, if this span says."""
    attrs = span.attrs()
    if names.REFIT_VERSION in attrs:
        return "refit"
    if names.TRAIN_STEP in attrs and not span.parent_span_id and not _is_a_rollouts(span):
        return "step"
    return None


def _call_of(resource: dict[str, Any], span: Span) -> str:
    """The spans of one call over several samples begin and end together."""
    where = (resource.get(names.HOST_NAME), resource.get(names.PROCESS_PID))
    return ascii((where, span.name, span.start_time_unix_nano, span.end_time_unix_nano))


def _readable(span: Span, attrs: dict[str, Any], trace_id: int, span_id: int, parent_id: int) -> ReadableSpan:
    links = [
        Link(SpanContext(int(link.trace_id, 16), int(link.span_id, 16), True), link.attrs())
        for link in span.links
    ]
    return ReadableSpan(
        span.name,
        SpanContext(trace_id, span_id, False, FLAGS[True]),
        SpanContext(trace_id, parent_id, False) if parent_id else None,
        resource=Resource.get_empty(),  # or each span would detect this machine's
        attributes=attrs,
        events=[Event(event.name, event.attrs(), event.time_unix_nano) for event in span.events],
        links=links,
        status=Status(StatusCode.ERROR, span.status.message) if span.has_failed else Status(),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
    )


def _lines(record: SpanRecord) -> list[Line]:
    if record.status is not None and record.status.description:
        record.error_msg = clean_error(record.status.description)
    return [record.end_line()] if record.kind == "point" else [record.start_line(), record.end_line()]
