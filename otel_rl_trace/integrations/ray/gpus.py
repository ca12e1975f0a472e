"""The number of GPUs in the driver's cluster, which readers turn into GPU-hours."""

import threading
from typing import Any

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.ray import private

_INTERVAL_S = 60.0  # an autoscaler adds nodes after the driver has joined
_LONGEST_COUNT_S = 3.0

_guard = Guard("counting the GPUs of the Ray cluster")
_most: dict[str, float] = {}
_watch: "_Watch | None" = None


class _Watch(threading.Thread):
    def __init__(self, client: Any) -> None:
        super().__init__(name="otel-rl-trace-gpus", daemon=True)
        self.client = client
        self.leaving = threading.Event()

    def run(self) -> None:
        while not self.leaving.wait(_INTERVAL_S):
            _count(self.client)


def start() -> None:
    """In a driver that has joined its job, count now and then from time to time."""
    global _watch
    with _guard:
        worker = private.connected_worker()
        if _watch is None and worker is not None and private.is_driver(worker):
            _most.clear()
            _count(worker.gcs_client)
            _watch = _Watch(worker.gcs_client)
            _watch.start()


def stop() -> None:
    """Waits for a count in progress, so that it cannot race with Ray's shutdown."""
    global _watch
    watch = _watch
    _watch = None
    if watch is not None and not private.is_forked():
        with _guard:
            watch.leaving.set()
            watch.join(_LONGEST_COUNT_S)


def attributes() -> dict[str, float]:
    """The most that were seen, as a resource attribute. Nothing if the cluster has none."""
    return dict(_most)


def _count(client: Any) -> None:
    with _guard:
        gpus = private.gpus_of_live_nodes(client)
        if gpus > _most.get(names.CLUSTER_GPUS, 0):
            _most[names.CLUSTER_GPUS] = gpus
