"""Times weight refits in ten stages, with ModelExpress's API and log line, and turns them into spans."""

from otel_rl_trace.refit.current import (
    active,
    add_refit_bytes,
    add_refit_duration,
    add_refit_metadata,
    attribute_transfer,
    current_refit_timing,
    emit,
    refit_span,
    set_refit_cold,
    start_cycle,
    use_refit_timing,
)
from otel_rl_trace.refit.cycle import refit_phase
from otel_rl_trace.refit.recorder import RefitTimingRecorder
from otel_rl_trace.refit.stages import MX_REFIT_TIMING_PREFIX, REFIT_TIMING_STAGES

__all__ = [
    "MX_REFIT_TIMING_PREFIX",
    "REFIT_TIMING_STAGES",
    "RefitTimingRecorder",
    "active",
    "add_refit_bytes",
    "add_refit_duration",
    "add_refit_metadata",
    "attribute_transfer",
    "current_refit_timing",
    "emit",
    "refit_phase",
    "refit_span",
    "set_refit_cold",
    "start_cycle",
    "use_refit_timing",
]
