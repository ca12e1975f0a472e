"""Which rollouts OTLP gets. The files get all."""

import os

from otel_rl_exporters.format.schema import Rollout
from otel_rl_exporters.guard import warn_once
from otel_rl_trace.tracing.ids import TraceIds


def is_sampled(rollout: Rollout, trace_ids: TraceIds, ratio: float) -> bool:
    """A rollout's whole group gets the same answer, in every process."""
    if ratio >= 1:
        return True
    if rollout.group_id is None:
        return trace_ids.share("rollout", rollout.id) < ratio
    return trace_ids.share("group", f"{rollout.task_name}:{rollout.group_id}") < ratio


def standard_ratio() -> float:
    """The share that OpenTelemetry's own variables ask for."""
    sampler = os.getenv("OTEL_TRACES_SAMPLER", "").strip().lower()
    kind = sampler.removeprefix("parentbased_")
    if kind == "always_off":
        return 0.0
    if kind == "traceidratio":
        text = os.getenv("OTEL_TRACES_SAMPLER_ARG", "").strip() or "1"
        try:
            if 0 <= float(text) <= 1:
                return float(text)
        except ValueError:
            pass
        warn_once(f"OTEL_TRACES_SAMPLER_ARG={text[:80]!r} is ignored: it must be a number from 0 to 1.")
    elif kind not in ("", "always_on"):
        warn_once(f"OTEL_TRACES_SAMPLER={sampler[:80]!r} is not supported, so OTLP gets every span.")
    return 1.0
