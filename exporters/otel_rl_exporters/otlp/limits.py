"""Applies the `OTEL_*_LIMIT` variables to an encoded request, so that they cannot thin the files."""

import os
import re
from typing import Any

from otel_rl_exporters.guard import warn_once

_UNLIMITED = 2**31


class Limits:
    """The limits as the environment has them now. What comes first is kept, and that is the `rl.*` ids."""

    def __init__(self) -> None:
        count = _read("OTEL_ATTRIBUTE_COUNT_LIMIT", _UNLIMITED)
        length = _read("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", _UNLIMITED)
        self.length = _read("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", length)
        self.span_attributes = _read("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", count)
        self.event_attributes = _read("OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT", count)
        self.link_attributes = _read("OTEL_LINK_ATTRIBUTE_COUNT_LIMIT", count)
        self.events = _read("OTEL_SPAN_EVENT_COUNT_LIMIT", _UNLIMITED)
        self.links = _read("OTEL_SPAN_LINK_COUNT_LIMIT", _UNLIMITED)

    def apply(self, request: Any) -> None:
        """Cut an `ExportTraceServiceRequest` down in place. Resources are exempt."""
        if all(limit == _UNLIMITED for limit in vars(self).values()):
            return
        for group in request.resource_spans:
            for scope in group.scope_spans:
                for span in scope.spans:
                    self._limit_span(span)

    def _limit_span(self, span: Any) -> None:
        span.dropped_events_count += _keep_first(span.events, self.events)
        span.dropped_links_count += _keep_first(span.links, self.links)
        self._limit_attributes(span, self.span_attributes)
        for event in span.events:
            self._limit_attributes(event, self.event_attributes)
        for link in span.links:
            self._limit_attributes(link, self.link_attributes)

    def _limit_attributes(self, holder: Any, count: int) -> None:
        holder.dropped_attributes_count += _keep_first(holder.attributes, count)
        for attribute in holder.attributes:
            for value in (attribute.value, *attribute.value.array_value.values):
                if len(value.string_value) > self.length:
                    value.string_value = value.string_value[: self.length]


def _keep_first(items: Any, count: int) -> int:
    """Returns how many were removed."""
    extra = max(len(items) - count, 0)
    if extra:
        del items[count:]
    return extra


def _read(variable: str, default: int) -> int:
    text = os.getenv(variable, "").strip()
    if re.fullmatch(r"\+?[0-9]{1,30}", text):
        return min(int(text), _UNLIMITED)
    if text:
        warn_once(f"{variable}={text[:80]!r} is ignored: it must be a whole number, 0 or more.")
    return default
