"""Where a new span belongs: its trace, its parent and its links."""

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanContext

from otel_rl_exporters.format.lines import Details, Trial
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.sampling import is_sampled
from otel_rl_trace.tracing.scope import SPAN_KEY
from otel_rl_trace.tracing.span import AnySpan, RlSpan


def child_of(ours: AnySpan, details: Details, pipeline: Pipeline, current: Context) -> RlSpan:
    """A span in the trace of `ours`. If another library's span has come between, that is its parent."""
    context = ours.get_span_context()
    parent = None
    if current.get(SPAN_KEY) is not ours:
        parent = _foreign_parent(current, context.trace_id)
    if parent is not None:
        details.origin.within = context[1]
    elif context[1]:  # a trial with no callback has a trace but no span
        parent = context
    return pipeline.new_span(details, context[0], bool(context[3] & 1), parent)


def first_of_rollout(frame: AnySpan | None, details: Details, pipeline: Pipeline, current: Context) -> RlSpan:
    """A span of a rollout that has no other around it."""
    rollout = details.rollout
    assert rollout is not None
    key: object = rollout.id
    if frame is not None and frame.details.origin.trial is not None:
        key = _within_trial(frame, key)
    trace_id = pipeline.trace_ids.of("rollout", key)
    parent = _foreign_parent(current, trace_id)
    deciding = parent
    if parent is None and frame is not None:
        deciding = frame.get_span_context()
    sampled = is_sampled(rollout, pipeline.sample_ratio)
    if deciding is not None and not deciding.trace_flags.sampled:
        sampled = False
    span = pipeline.new_span(details, trace_id, sampled, parent)
    if parent is None and frame is not None:
        _link(span, frame)
    return span


def first_of_frame(frame: AnySpan | None, details: Details, pipeline: Pipeline, key: object) -> RlSpan | None:
    """The root of the trace of a step, a refit or a trial. None if `frame` is already in that trace."""
    trace_id = pipeline.trace_ids.of(details.origin.subject or "", _within_trial(frame, key))
    if frame is not None and frame.get_span_context().trace_id == trace_id:
        return None
    span = pipeline.new_span(details, trace_id, pipeline.sample_ratio > 0)
    span.anchor = span.context
    if details.origin.subject == "trial":
        details.origin.trial = Trial(str(key), trace_id, span.context.span_id)
    if frame is not None:
        _link(span, frame)
    return span


def _foreign_parent(current: Context, trace_id: int) -> SpanContext | None:
    """Another library's current span, if it is in this trace and will be exported."""
    span: Span | None = current.get(SPAN_KEY)  # type: ignore[assignment]
    if span is None or (context := span.get_span_context()).trace_id != trace_id:
        return None
    return context if context.is_remote or span.is_recording() else None


def _within_trial(frame: AnySpan | None, key: object) -> object:
    """Each trial counts its rollouts and steps from the start, so their keys are its own."""
    if frame is None or frame.details.origin.trial is None:
        return key
    return f"{frame.details.origin.trial.id}\0{key}"


def _link(root: RlSpan, frame: AnySpan) -> None:
    """A root links to the step, refit or attempt that it began in, and to its trial."""
    anchor = frame.anchor
    trial = frame.details.origin.trial
    if anchor is not None:
        root.link_to(anchor)
    if trial is not None and trial.span_id and not (anchor and anchor.span_id == trial.span_id):
        root.link_to(SpanContext(trial.trace_id, trial.span_id, True))
