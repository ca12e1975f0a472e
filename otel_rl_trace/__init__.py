"""OpenTelemetry tracing for reinforcement-learning jobs on Ray."""

import importlib as _importlib
import typing as _typing

from otel_rl_trace import exits as _exits  # noqa: F401 (first, to report an import that fails)

# isort: split
from otel_rl_exporters.format.schema import build_produce_batch_id, build_trace_id
from otel_rl_trace import compiled as _compiled
from otel_rl_trace import integrations as _integrations
from otel_rl_trace.config.environment import (
    TRACE_ENV_ENABLED,
    TRACE_ENV_MAX_EVENTS,
    TRACE_ENV_MAX_EVENTS_PER_TRACE,
    TRACE_ENV_OUTPUT_DIR,
)
from otel_rl_trace.config.settings import (
    TRACE_VIEWER_SCOPE_ALL,
    TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH,
    TraceConfig,
    TraceViewerScope,
)
from otel_rl_trace.integrations.ray.env import merge_trace_runtime_env, trace_runtime_env
from otel_rl_trace.samples.shapes import (
    TRACE_EXTRA_MODEL_STEP,
    TRACE_EXTRA_PRODUCE_BATCH_ID,
    TRACE_EXTRA_PRODUCER_FUTURE_STEP,
    TRACE_EXTRA_TRAIN_STEP,
    register_sample_type,
)
from otel_rl_trace.tracing.decorator import trace_function
from otel_rl_trace.tracing.event import TraceEvent
from otel_rl_trace.tracing.handle import SpanHandle
from otel_rl_trace.tracing.points import trace_event
from otel_rl_trace.tracing.propagation import inject_context, use_context
from otel_rl_trace.tracing.runtime import close_trace, flush_trace, get_trace_env_vars, reset_trace_for_test
from otel_rl_trace.tracing.scope import current_span
from otel_rl_trace.tracing.spans import trace_span, trace_step
from otel_rl_trace.tracing.stats import trace_stats
from otel_rl_trace.tracing.transcripts import trace_transcript
from otel_rl_trace.xtuner.current import (
    configure_trace,
    current_trace_recorder,
    get_tracer,
    use_trace_recorder,
)
from otel_rl_trace.xtuner.recorder import NoopTraceRecorder, TraceRecorder, build_trace_event
from otel_rl_trace.xtuner.store import InMemoryTraceStore

if _typing.TYPE_CHECKING:
    from otel_rl_trace.viewer import tracing_session

__all__ = [
    "TRACE_ENV_ENABLED",
    "TRACE_ENV_MAX_EVENTS",
    "TRACE_ENV_MAX_EVENTS_PER_TRACE",
    "TRACE_ENV_OUTPUT_DIR",
    "TRACE_EXTRA_MODEL_STEP",
    "TRACE_EXTRA_PRODUCER_FUTURE_STEP",
    "TRACE_EXTRA_PRODUCE_BATCH_ID",
    "TRACE_EXTRA_TRAIN_STEP",
    "TRACE_VIEWER_SCOPE_ALL",
    "TRACE_VIEWER_SCOPE_LATEST_PRODUCE_BATCH",
    "InMemoryTraceStore",
    "NoopTraceRecorder",
    "SpanHandle",
    "TraceConfig",
    "TraceEvent",
    "TraceRecorder",
    "TraceViewerScope",
    "build_produce_batch_id",
    "build_trace_event",
    "build_trace_id",
    "close_trace",
    "configure_trace",
    "current_span",
    "current_trace_recorder",
    "flush_trace",
    "get_trace_env_vars",
    "get_tracer",
    "inject_context",
    "merge_trace_runtime_env",
    "register_sample_type",
    "reset_trace_for_test",
    "trace_event",
    "trace_function",
    "trace_runtime_env",
    "trace_span",
    "trace_stats",
    "trace_step",
    "trace_transcript",
    "tracing_session",
    "use_context",
    "use_trace_recorder",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        """What a job that only makes spans has no need to load."""
        if name == "tracing_session":
            return __getattr__("viewer").tracing_session
        if name in ("refit", "viewer"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_compiled.mark_public_calls()
_integrations.register()
