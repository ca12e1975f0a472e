"""What each public call does inside code that `torch.compile` compiles. `refit` marks its own."""

from collections.abc import Callable
from typing import Any

from otel_rl_trace.tracing import compiler, runtime
from otel_rl_trace.tracing.decorator import trace_function
from otel_rl_trace.tracing.handle import NO_SPAN, SpanHandle
from otel_rl_trace.tracing.points import AlreadyRecorded, trace_event
from otel_rl_trace.tracing.propagation import inject_context, use_context
from otel_rl_trace.tracing.scope import current_span
from otel_rl_trace.tracing.spans import no_span, trace_span, trace_step
from otel_rl_trace.tracing.stats import trace_stats
from otel_rl_trace.tracing.transcripts import trace_transcript
from otel_rl_trace.xtuner import current
from otel_rl_trace.xtuner.recorder import NoopTraceRecorder, TraceRecorder, build_trace_event

_NO_CONTEXT = NO_SPAN.get_span_context()
_NO_EVENT = AlreadyRecorded([])
_NO_RECORDER = NoopTraceRecorder()
_SPAN_CHANGES = "set set_attribute set_attributes add_event add_link set_status record_exception"

_STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    trace_span: no_span,
    trace_step: no_span,
    trace_function: lambda *args, **kwargs: lambda function: function,
    trace_event: lambda *args, **kwargs: _NO_EVENT,
    trace_transcript: compiler.nothing,
    current_span: lambda target=None: NO_SPAN,
    inject_context: lambda carrier=None, target=None: {} if carrier is None else carrier,
    use_context: no_span,
    runtime.flush_trace: lambda timeout_s=0: False,
    **{getattr(SpanHandle, name): compiler.nothing for name in _SPAN_CHANGES.split()},
    SpanHandle.is_recording: lambda self: False,
    SpanHandle.get_span_context: lambda self: _NO_CONTEXT,
    current.get_tracer: lambda: _NO_RECORDER,
    current.current_trace_recorder: lambda: _NO_RECORDER,
    current.use_trace_recorder: no_span,
    TraceRecorder.record: compiler.nothing,
    TraceRecorder.record_many: lambda *args, **kwargs: [],
}

# A wrong answer from these would be worse than a graph break.
_ALWAYS_RUN: tuple[Callable[..., Any], ...] = (
    current.configure_trace,
    runtime.close_trace,
    runtime.get_trace_env_vars,
    trace_stats,
    build_trace_event,
)


def mark_public_calls() -> None:
    """Called once, as the package is imported."""
    for function, stand_in in _STAND_INS.items():
        compiler.replaced_by(stand_in)(function)
    for function in _ALWAYS_RUN:
        compiler.breaks_graph(function)
    compiler.skipped(runtime.active)  # every wrapper calls it
