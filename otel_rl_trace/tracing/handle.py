"""How an open span is changed, and what users hold to do that."""

import traceback
from collections.abc import Mapping, Sequence
from time import time_ns
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanContext, Status, StatusCode

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.failures import where_raised
from otel_rl_exporters.format.lines import SpanRecord
from otel_rl_exporters.format.redaction import redact_message
from otel_rl_exporters.format.values import (
    MAX_ITEMS,
    MAX_NAME_BYTES,
    Attributes,
    clean_attributes,
    clean_error,
    clean_text,
    describe_error,
    message_of,
)
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_trace import samples
from otel_rl_trace.samples.fields import Fields, as_attributes, split
from otel_rl_trace.tracing import swallowed
from otel_rl_trace.tracing.keywords import shown_as_ordinary
from otel_rl_trace.tracing.sdk import span_context

# How far a span has got. A start or an end that is interrupted is taken up again from here.
NEW, OPEN, ENDING, ENDED, REMOTE = range(5)

# By name, since concurrent.futures, asyncio and Ray each have their own.
_CANCELLATIONS = {"CancelledError", "TaskCancelledError", "KeyboardInterrupt", "SystemExit"}

_guard = Guard("changing a span")


class MutableSpan(SpanRecord):
    """The part of a span that can change while it is open. All that it is given is clean."""

    __slots__ = ("fields", "sample", "state")

    fields: Fields  # given by keyword, and so winning over the sample's
    sample: Any  # until the span ends
    state: int

    def add_attributes(self, attrs: Attributes) -> None:
        if attrs:
            merged = self.attrs | attrs
            self.attrs = merged if len(merged) <= MAX_ITEMS else dict(list(merged.items())[:MAX_ITEMS])

    def add_fields(self, fields: Fields) -> None:
        known = self.rollout
        if known is None:
            self.add_attributes(as_attributes(fields))
            self.train_step = fields.get("train_step", self.train_step)
            return
        identity = {"uid": known.uid, "task_name": known.task_name}
        for field, value in identity.items():
            if fields.get(field, value) != value:
                _warn_of_fixed(field)
        self.fields = self.fields | {field: fields[field] for field in fields if field not in identity}
        # At once, so that spans started inside this one from now on inherit it.
        rollout = samples.read(known, fields | identity)
        assert rollout is not None
        self.rollout = samples.complete(rollout, known)


class SpanHandle(trace.Span):
    """The spans of one call, as one OpenTelemetry span. With none, every method does nothing."""

    def __init__(self, spans: Sequence[MutableSpan] = ()) -> None:
        self._spans = spans

    @property
    def spans(self) -> Sequence[MutableSpan]:
        """One for each rollout of the call, or one that belongs to a step or the like."""
        return self._spans

    @shown_as_ordinary()
    def set(self, /, **fields: Any) -> None:
        """Set `reward`, `input_tokens`, `output_tokens`, a field such as `status`, or any attribute.

        span.set(reward=1.0, status="completed", judge="exact match")
        """
        try:
            parts = None
            for span in self.spans:
                if span.state != OPEN:
                    continue
                own, given, attrs = parts = parts or split(fields, span.mode)
                if own:
                    span.add_fields(own)
                span.add_attributes(attrs)
                if names.REWARD in attrs:
                    swallowed.note(span, attrs)
                if given:
                    if "timestamp_s" in given:
                        _warn_of_fixed("timestamp_s")
                    span.error_msg = given.get("error_msg", span.error_msg)
                    if "elapsed_s" in given:
                        span.given = {**span.given, "elapsed_s": given["elapsed_s"]}
        except Exception as fault:
            _guard.caught(fault)

    def set_attribute(self, key: str, value: Any) -> None:
        """Set one attribute on each open span. Unlike `set`, it never takes the key for a rollout field."""
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """`set_attribute` for each item of a mapping."""
        with _guard:
            for span in self._open():
                span.add_attributes(clean_attributes(attributes, mode=span.mode))

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        """Add an OpenTelemetry event to each open span. `timestamp` is in nanoseconds, by default now."""
        with _guard:
            for span in self._open():
                span.append_event(name, attributes, time_ns() if timestamp is None else timestamp)

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        """Link each open span to the span that `context` names."""
        with _guard:
            for span in self._open():
                if context.is_valid or attributes:
                    span.append_link(context, attributes)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        """Set OpenTelemetry's status, which is not the rollout's. OK is final, and UNSET is ignored."""
        with _guard:
            if isinstance(status, Status):
                description = status.description
                status = status.status_code
            for span in self._open():
                is_final = span.status is not None and span.status.status_code is StatusCode.OK
                if status is not StatusCode.UNSET and not is_final:
                    span.status = Status(status, description and clean_error(description, span.mode))

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        """Add an `exception` event with the type, message and traceback. It sets no status."""
        with _guard:
            for span in self._open()[:1]:
                kind = type(exception)
                # The type in front tells the redaction a KeyError's key from a ValueError's value.
                name = f"{kind.__name__}: "
                message = redact_message(name + message_of(exception, span.mode), span.mode)
                own = {
                    "exception.type": f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."),
                    "exception.message": message.removeprefix(name),
                    "exception.stacktrace": "".join(traceback.format_exception(exception)),
                    "exception.escaped": str(escaped),
                }
                self.add_event("exception", {**own, **(attributes or {})}, timestamp)

    def get_span_context(self) -> SpanContext:
        """The trace id and span id of the first span, or an invalid context if there is none."""
        for span in self.spans:
            return span_context(
                span.otel.trace, span.otel.span, not span.otel.unsampled, span.state == REMOTE
            )
        return trace.INVALID_SPAN_CONTEXT

    def is_recording(self) -> bool:
        """Whether any of the spans is still open, and so takes attributes."""
        return bool(self._open())

    def update_name(self, name: str) -> None:
        """Does nothing: the `.start` line already has the name."""

    def end(self, end_time: int | None = None) -> None:
        """Does nothing: the block or function that started the span ends it."""

    def _open(self) -> list[MutableSpan]:
        return [span for span in self.spans if span.state == OPEN]


NO_SPAN = SpanHandle()


def fail(spans: Sequence[MutableSpan], message: str) -> None:
    """Have those that have not yet failed end with `.error`."""
    for span in spans:
        if span.outcome is None:
            span.outcome = "error"
            span.error_msg = clean_error(message, span.mode)


def record_error(spans: Sequence[MutableSpan], error: BaseException) -> None:
    """Have the spans end as `error` says."""
    spans = [span for span in spans if span.state == OPEN]
    if not spans or isinstance(error, GeneratorExit):
        for span in spans:
            span.outcome = "closed"
        return
    is_cancelled = any(kind.__name__ in _CANCELLATIONS for kind in type(error).__mro__)
    message = describe_error(error, spans[0].mode)
    error_type = clean_text(type(error).__name__, MAX_NAME_BYTES)
    for span in spans:
        span.attrs = span.attrs | {names.ERROR_TYPE: error_type}
        span.outcome = "cancelled" if is_cancelled else "error"
        span.error_msg = message
    if not is_cancelled:
        raised = where_raised(error, spans[0].mode)
        for span in spans:
            span.raised = raised


def _warn_of_fixed(keyword: str) -> None:
    warn_once(
        f"set({keyword}=...) is ignored, since the span's start is on disk. Give it when the span starts."
    )
