"""The attributes of a Train run's spans, for the callback and for imported events alike."""

from typing import Any

from otel_rl_trace.integrations.ray.settings import public

SUBJECT = "train"
RUN_SPAN = "train.run"
ATTEMPT_SPAN = "train.attempt"
STATUS = "rl.train.status"


def run_attributes(
    run_id: str, name: str | None, *, loop: Any, scaling: Any, failures: Any
) -> dict[str, Any]:
    """A run's names, and its settings without their secrets."""
    settings = (
        public("rl.train.scaling", scaling)
        | public("rl.train.failure", failures)
        | public("rl.train.config", loop)
    )
    return {"rl.train.run.id": run_id, "rl.train.run.name": name} | settings


def attempt_attributes(
    run_id: str, name: str | None, attempt_id: str, number: int, workers: int
) -> dict[str, Any]:
    """An attempt's names and size, with those of its run."""
    own = {"rl.train.attempt.id": attempt_id, "rl.train.attempt": number, "rl.train.workers": workers}
    return {"rl.train.run.id": run_id, "rl.train.run.name": name} | own
