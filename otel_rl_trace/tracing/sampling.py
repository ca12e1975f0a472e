"""Which rollouts OTLP gets. The files get all."""

import os
from hashlib import md5

from otel_rl_exporters.format.schema import Rollout
from otel_rl_exporters.guard import warn_once


def is_sampled(rollout: Rollout, ratio: float) -> bool:
    """A rollout's whole group gets the same answer, in every process and from `ship --keep-share`."""
    if ratio >= 1:
        return True
    if rollout.group_id is None:
        name = rollout.id
    elif rollout.task_name is None:
        name = str(rollout.group_id)
    else:
        name = f"{rollout.task_name}:{rollout.group_id}"
    # DuckDB's `md5_number_lower`, with which `ship` draws.
    digest = md5(name.encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest[8:], "little") / 2**64 < ratio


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
