"""The browser viewer. Importing this package loads no web library and no DuckDB."""

from otel_rl_trace.viewer.launch import ViewerHandle, start_trace_viewer
from otel_rl_trace.viewer.session import tracing_session

__all__ = ["ViewerHandle", "start_trace_viewer", "tracing_session"]
