"""The v1 trainer's step and its phases."""

from otel_rl_trace.integrations.attach.hook import Arguments, Spanned
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.spans import trace_span, trace_step


def step(stage: str, arguments: Arguments) -> Block[None]:
    return Spanned(trace_step(arguments["self"].global_steps, stage))


def phase(stage: str, arguments: Arguments) -> Block[None]:
    return Spanned(trace_span(None, stage))
