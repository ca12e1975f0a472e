"""Carries the current spans to another process: in W3C headers, or as bytes beside a Ray call."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, TypeVar, overload

import msgspec
from msgspec import Struct
from opentelemetry import baggage, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context, get_current
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_rl_exporters.format.schema import BAD_JSON, FORMAT_VERSION, Link, Otel, Rollout
from otel_rl_exporters.format.values import clean_integer, clean_text
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.interruptions import raise_interruption
from otel_rl_trace import samples
from otel_rl_trace.tracing.activation import Activation
from otel_rl_trace.tracing.scope import Scope, Trial, context_with, current_role, current_scope, spans_of

C = TypeVar("C", bound=MutableMapping[str, Any])

_BAGGAGE_KEY = "otel_rl_trace"
_HEADERS = ("traceparent", "tracestate", "baggage")
_MAX_UNNAMED = 64  # rollouts carried by a call whose arguments name none of them

_EMPTY = Context()
_traceparent = TraceContextTextMapPropagator()
_baggage = W3CBaggagePropagator()
_guard = Guard("carrying the trace context")


class _About(Struct, array_like=True, gc=False):
    """What a child needs to know of its parent, beyond `traceparent`."""

    rollout: Rollout | None = None
    subject: str | None = "other"
    train_step: int | None = None
    anchor: int | None = None
    trial: Trial | None = None


class _Carried(Struct, array_like=True, gc=False):
    trace_id: str | None
    span_id: str | None
    unsampled: bool
    about: _About
    role: str | None = None


_encode = msgspec.json.Encoder().encode
_decode_spans = msgspec.json.Decoder(list[_Carried]).decode


@overload
def inject_context(carrier: None = None, *, target: Any = None) -> dict[str, str]: ...
@overload
def inject_context(carrier: C, *, target: Any = None) -> C: ...
def inject_context(carrier: Any = None, *, target: Any = None) -> Any:
    """Add `traceparent` and `baggage` for the current span to `carrier`, or to a new dict, and return it.

    Inside a span over a list, `target` says which sample's span is meant. With no span, nothing is added.
    """
    carrier = {} if carrier is None else carrier
    with _guard:
        scope = current_scope()
        spans = [] if scope is None else scope.spans if target is None else spans_of(target, scope)
        for span in spans[:1]:
            context = get_current()
            if trace.get_current_span().get_span_context().trace_id != span.get_span_context().trace_id:
                context = trace.set_span_in_context(span, context)
            if "baggage" in carrier:
                context = _baggage.extract(carrier, context)
            _traceparent.inject(carrier, context)
            _baggage.inject(
                carrier, baggage.set_baggage(_BAGGAGE_KEY, _encode(_about(span)).decode(), context)
            )
    return carrier


class ContextBlock(Activation[None]):
    """Makes the span that a carrier names current."""

    def __init__(self, carrier: Mapping[Any, Any] | None) -> None:
        self._carrier = carrier

    def open(self) -> None:
        headers = _trace_headers(self._carrier or {})
        parent = trace.get_current_span(_traceparent.extract(headers, Context())).get_span_context()
        if not parent.is_valid:
            if "traceparent" in headers:
                warn_once("use_context was given a traceparent that is not valid; it is ignored.")
            return
        outside = get_current()
        inside = _baggage.extract(headers, outside)
        about = _read_baggage(baggage.get_baggage(_BAGGAGE_KEY, _baggage.extract(headers, Context())))
        ids = f"{parent.trace_id:032x}", f"{parent.span_id:016x}"
        scope = _remote(_Carried(*ids, not parent.trace_flags.sampled, about))
        self.activate(scope, outside, baggage.remove_baggage(_BAGGAGE_KEY, inside))


def use_context(carrier: Mapping[Any, Any] | None) -> ContextBlock:
    """Within this `with` or `async with` block, the span that `carrier` names is the current one."""
    return ContextBlock(carrier)


def pack(scope: Scope, arguments: Iterable[Any]) -> bytes:
    """The spans that a call with these arguments may need as parents."""
    spans = scope.spans if scope.has_rollouts else ()
    if not _is_one_rollout(scope):
        # Where a call hands one sample of a list on, the others are not its business.
        given = [samples.Guess(value) for value in arguments if samples.holds_samples(value)]
        named = [span for value in given for span in spans_of(value, scope)]
        spans = named or (spans if len(spans) <= _MAX_UNNAMED else ())
    if (enclosing := scope.enclosing_span) is not None:
        spans = (*spans, enclosing)
    role, _ = current_role(scope)
    return _encode([_Carried(s.otel.trace, s.otel.span, s.otel.unsampled, _about(s), role) for s in spans])


def unpack(data: bytes) -> Context:
    return context_with(Scope.of([_remote(carried) for carried in _decode_spans(data)]), _EMPTY)


def _is_one_rollout(scope: Scope) -> bool:
    """Whether no other rollout is open here, which a call's arguments could name."""
    own = scope.rollout and scope.rollout.id
    outer: Scope | None = scope
    while outer is not None:
        if outer.members or (outer.rollout is not None and outer.rollout.id != own):
            return False
        outer = outer.outer
    return True


def _about(span: Scope) -> _About:
    anchor = None if span.anchor is None else int(span.anchor.span, 16)
    return _About(span.rollout, span.otel.subject, span.train_step, anchor, span.trial)


def _read_baggage(text: object) -> _About:
    """Anyone can send a header, so clean it like any other input."""
    try:
        about = msgspec.json.decode(str(text), type=_About)
    except BAD_JSON as error:
        raise_interruption(error)
        return _About()
    rollout = about.rollout and samples.read(about.rollout, {})
    subject = clean_text(about.subject or "other", 32)
    trial = about.trial and Trial(clean_text(about.trial.id))
    anchor = about.anchor if about.anchor and 0 < about.anchor < 2**64 else None
    return _About(
        rollout and samples.complete(rollout), subject, clean_integer(about.train_step), anchor, trial
    )


def _remote(carried: _Carried) -> Scope:
    about = carried.about
    otel = Otel(FORMAT_VERSION, "start", None, None, carried.trace_id, carried.span_id)
    otel.unsampled = carried.unsampled
    span = Scope(otel, about.rollout, about.trial)
    span.name = carried.role or ""
    if about.rollout is not None:
        about.rollout.worker_rank = None  # it is the sender's
        return span
    otel.subject = about.subject
    span.train_step = about.train_step
    if about.anchor and carried.trace_id:
        span.anchor = Link(carried.trace_id, f"{about.anchor:016x}")
    return span


def _trace_headers(carrier: Mapping[Any, Any]) -> dict[str, str]:
    """Servers give names in any case, and some give bytes."""
    headers = {}
    for name, value in carrier.items():
        name = _header_text(name).lower()
        if name in _HEADERS:
            headers[name] = _header_text(value)
    return headers


def _header_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode("latin-1")
    return value if isinstance(value, str) else ""
