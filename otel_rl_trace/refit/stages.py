"""The ten stages, and what one of them has added up to."""

from collections.abc import Mapping
from typing import Any

MX_REFIT_TIMING_PREFIX = "MX_REFIT_TIMING"
REFIT_TIMING_STAGES = (
    "control_discovery",
    "source_preparation",
    "setup_registration",
    "transfer_planning",
    "wire_transfer",
    "receive_sync",
    "transformation",
    "installation",
    "post_install",
    "rollout_readiness",
)


class StageTotal:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.count = 0
        self.statuses: dict[str, None] = {}  # a set that keeps its order
        self.metadata: dict[str, Any] = {}

    def note(self, metadata: Mapping[str, Any], accumulate: bool) -> None:
        for key, value in metadata.items():
            so_far = self.metadata.get(key, 0)
            adds_up = accumulate and all(isinstance(each, (int, float)) for each in (so_far, value))
            self.metadata[key] = so_far + value if adds_up else value

    def summary(self) -> dict[str, Any]:
        several = len(self.statuses) > 1
        status = "mixed" if several else next(iter(self.statuses), "not_recorded")
        summary = {"status": status, "duration_ms": milliseconds(self.seconds), "count": self.count}
        if several:
            summary["statuses"] = list(self.statuses)
        if self.metadata:
            summary["metadata"] = self.metadata.copy()
        return summary


def milliseconds(seconds: float) -> float:
    return round(seconds * 1e3, 3)
