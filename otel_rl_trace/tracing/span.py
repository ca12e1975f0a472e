"""Our span: an SDK span that keeps its attributes in the form that the files need."""

import json
from collections.abc import Mapping
from threading import Lock
from time import time_ns
from types import MappingProxyType
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Span, SpanLimits, SpanProcessor
from opentelemetry.sdk.util import BoundedList
from opentelemetry.trace import INVALID_SPAN_CONTEXT, Link, NonRecordingSpan, SpanContext, Status, StatusCode

from otel_rl_exporters.guard import Guard
from otel_rl_exporters.lines import Details, line_link
from otel_rl_exporters.otlp.rebuild import instrumentation_scope, span_attributes
from otel_rl_exporters.schema import LIBRARY
from otel_rl_exporters.values import (
    MAX_ITEMS,
    MAX_NAME_BYTES,
    MAX_TEXT_BYTES,
    Attributes,
    clean_attributes,
    clean_text,
)
from otel_rl_trace.tracing.fields import Fields

# All given, so that no OTEL_* variable can thin the files or make the SDK raise.
LIMITS = SpanLimits(
    **{f"max_{what}": MAX_ITEMS for what in ("attributes", "events", "links")},
    **{f"max_{owner}_attributes": MAX_ITEMS for owner in ("span", "event", "link")},
    max_attribute_length=MAX_TEXT_BYTES,
    max_span_attribute_length=MAX_TEXT_BYTES,
)

_guard = Guard("changing a span")


class RlSpan(Span):
    """The SDK checks and copies every attribute, which is most of what its spans cost. Ours are clean.

    What its constructor would set to the same value in every span is on this class instead.
    """

    details: Details
    sample: Any = None  # until the span ends
    fields: Fields
    anchor: SpanContext | None = None  # the step, refit or trial span that this one is a phase of

    @staticmethod
    def new(
        details: Details,
        context: SpanContext,
        parent: SpanContext | None,
        resource: Resource,
        processor: SpanProcessor,
    ) -> "RlSpan":
        span = object.__new__(RlSpan)
        span.details, span._name, span._context, span._parent = details, details.name, context, parent
        span._resource, span._span_processor = resource, processor
        span._start_time = span._end_time = None
        return span

    @property
    def _lock(self) -> Any:  # type: ignore[override]
        # Before Python 3.12 a cached_property has one lock for all spans, which a fork can leave held.
        return self.__dict__.setdefault("_lock", Lock())

    def start(self, start_time: int | None = None, parent_context: Context | None = None) -> None:
        self._start_time = time_ns() if start_time is None else start_time
        self._span_processor.on_start(self, parent_context)

    def end(self, end_time: int | None = None) -> None:
        if self._end_time is None:
            self._end_time = time_ns() if end_time is None else end_time
            self._span_processor.on_end(self)

    def link_to(self, context: SpanContext) -> None:
        self._links = (*self._links, Link(context))
        self.details.links = [*(self.details.links or ()), line_link(context)]

    @property
    def attributes(self) -> Mapping[str, Any]:
        details = self.details
        found = span_attributes(
            details.rollout,
            details.train_step,
            details.attrs,
            details.outcome,
            None if details.trial is None else details.trial.id,
        )
        return MappingProxyType({k: tuple(v) if type(v) is list else v for k, v in found.items()})

    def add_attributes(self, cleaned: Attributes) -> None:
        if self._end_time is None and cleaned:
            merged = self.details.attrs | cleaned
            self.details.attrs = merged if len(merged) <= MAX_ITEMS else dict([*merged.items()][:MAX_ITEMS])

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        with _guard:
            self.add_attributes(clean_attributes(attributes))

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        with _guard:
            self._make_room()
            super().add_event(clean_text(name, MAX_NAME_BYTES), clean_attributes(attributes), timestamp)

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        with _guard:
            self._make_room()
            super().add_link(context, clean_attributes(attributes))

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        self.details.plain = False
        super().set_status(status, description)

    def fail(self, outcome: str, message: str) -> None:
        self.details.outcome, self.details.error_msg = outcome, message
        self._status = Status(StatusCode.ERROR, message)

    def update_name(self, name: str) -> None:
        """Keep the name: the `.start` line has it, and XTuner's readers pair lines by name."""

    def to_json(self, indent: int | None = 4) -> str:
        return json.dumps(
            json.loads(super().to_json()) | {"attributes": dict(self.attributes)}, indent=indent
        )

    def _make_room(self) -> None:
        self.details.plain = False
        if isinstance(self._events, tuple):
            self._events = BoundedList(MAX_ITEMS)
            self._links = BoundedList.from_seq(MAX_ITEMS, self._links)


def _share_defaults() -> None:
    blank = object.__new__(Span)
    scope = instrumentation_scope(LIBRARY)
    Span.__init__(
        blank, "", INVALID_SPAN_CONTEXT, resource=Resource({}), limits=LIMITS, instrumentation_scope=scope
    )
    for name, value in (vars(blank) | {"_events": (), "_links": ()}).items():
        if name != "_lock":
            setattr(RlSpan, name, value)


_share_defaults()


class RemoteSpan(NonRecordingSpan):
    """A span in another process, with what its children need to know."""

    sample = None

    def __init__(self, context: SpanContext, details: Details, anchor: SpanContext | None = None) -> None:
        super().__init__(context)
        self.details, self.anchor = details, anchor
        self.fields: Fields = {}


AnySpan = RlSpan | RemoteSpan
