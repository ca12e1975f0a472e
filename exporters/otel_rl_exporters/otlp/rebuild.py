"""From a line back to an SDK span. Live OTLP goes this way too, so files and OTLP cannot disagree."""

from functools import lru_cache

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.schema import FAILED_OUTCOMES, LIBRARY, Line, Rollout, RolloutLine
from otel_rl_exporters.format.values import Attributes

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_UNSET = Status(StatusCode.UNSET)


def span_attributes(
    rollout: Rollout | None,
    train_step: int | None,
    attrs: Attributes | None,
    outcome: str | None,
    trial: str | None,
) -> Attributes:
    """All attributes of a span: those that its line keeps in keys of their own, then the rest."""
    found = rollout.attributes() if rollout is not None else {}
    if rollout is None and train_step is not None:
        found[names.TRAIN_STEP] = train_step
    if outcome not in (None, "ok"):
        found[names.OUTCOME] = outcome or ""
    if trial is not None:
        found[names.TRIAL_ID] = trial
    if attrs:
        found.update(attrs)
    return found


def rebuild_span(line: Line, resource: Resource) -> ReadableSpan:
    """The span that an end or point line records."""
    otel = line.otel
    if otel is None or otel.trace is None or otel.span is None or line.stage is None:
        raise ValueError("the line has no span ids")
    end = _nanoseconds(line.timestamp_s)
    if otel.kind == "point":
        name = line.stage
        start = end
        failed = line.error_msg is not None or otel.outcome in FAILED_OUTCOMES
    else:
        name = line.stage.rpartition(".")[0]
        start = max(end - _nanoseconds(line.elapsed_s or 0), 0)
        failed = otel.outcome in FAILED_OUTCOMES
    rollout = _rollout(line, otel.group) if isinstance(line, RolloutLine) else None
    return ReadableSpan(
        name=name,
        context=_context(otel.trace, otel.span),
        parent=_context(otel.trace, otel.parent) if otel.parent else None,
        resource=resource,
        attributes=span_attributes(rollout, line.train_step, otel.attrs, otel.outcome, otel.trial),
        events=[Event(e.name, e.attrs or {}, _nanoseconds(e.timestamp_s)) for e in otel.events or ()],
        links=[Link(_context(link.trace, link.span), link.attrs) for link in otel.links or ()],
        kind=SpanKind[(otel.span_kind or "internal").upper()],
        status=Status(StatusCode.ERROR, line.error_msg) if failed else _UNSET,
        start_time=start,
        end_time=end,
        instrumentation_scope=instrumentation_scope(otel.library or LIBRARY),
    )


@lru_cache(maxsize=64)
def instrumentation_scope(name: str) -> InstrumentationScope:
    return InstrumentationScope(name)


def _nanoseconds(seconds: float) -> int:
    # Times are whole microseconds, which a float holds exactly enough to get back.
    return round(seconds * 1e6) * 1000


def _context(trace: str, span: str) -> SpanContext:
    return SpanContext(int(trace, 16), int(span, 16), is_remote=False, trace_flags=_SAMPLED)


def _rollout(line: RolloutLine, group: str | None) -> Rollout:
    return Rollout(
        line.trace_id,
        line.uid,
        line.task_name,
        line.status,
        line.session_uid,
        group,
        line.train_step,
        line.model_step,
        line.producer_future_step,
        line.produce_batch_id,
        line.worker_rank,
    )
