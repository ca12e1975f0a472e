"""Another name for `otel_rl_exporters.otlp.sender`, which programs import."""

from otel_rl_exporters.otlp.outlook import EXIT_WAIT_S as LONGEST_WAIT_S
from otel_rl_exporters.otlp.outlook import FAILING_S as PATIENCE_S
from otel_rl_exporters.otlp.sender import (
    BATCH_BYTES,
    BATCH_SPANS,
    QUEUE_BYTES,
    SEND_DELAY_S,
    Backlog,
    OtlpSender,
)

__all__ = [
    "BATCH_BYTES",
    "BATCH_SPANS",
    "LONGEST_WAIT_S",
    "PATIENCE_S",
    "QUEUE_BYTES",
    "SEND_DELAY_S",
    "Backlog",
    "OtlpSender",
]
