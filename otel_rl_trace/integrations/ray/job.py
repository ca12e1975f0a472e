"""This process's place in its Ray job, and the few values that a job's processes share."""

import sys
from typing import Any

import msgspec

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.ray import nsight
from otel_rl_trace.tracing import ids
from otel_rl_trace.tracing.pipeline import Pipeline

WORKER_MODULE = "ray._private.worker"

_NAMESPACE = b"otel_rl_trace"
_TIMEOUT_S = 2.0
_guard = Guard("sharing the run id with the Ray job")
_forks_at_import = ids.forks
_known: dict[str, str] = {}


def connected_worker() -> Any:
    """Ray's state for this process, or None. Unlike `get_runtime_context`, this never starts Ray."""
    worker = getattr(sys.modules.get(WORKER_MODULE), "global_worker", None)
    # A forked child has its parent's connections, and none of the threads that serve them.
    usable = worker is not None and worker.connected and ids.forks == _forks_at_import
    return worker if usable and hasattr(worker, "core_worker") else None


def is_driver(worker: Any) -> bool:
    return bool(worker.mode == sys.modules[WORKER_MODULE].SCRIPT_MODE)


class Board:
    """The job's corner of the key-value store in Ray's head node."""

    def __init__(self, worker: Any) -> None:
        self._client = worker.gcs_client
        self._prefix = f"{worker.current_job_id.hex()}/".encode()

    def put(self, key: bytes, value: bytes, *, overwrite: bool = True) -> None:
        self._client.internal_kv_put(self._prefix + key, value, overwrite, _NAMESPACE, _TIMEOUT_S)

    def get(self, key: bytes) -> bytes:
        return bytes(self._client.internal_kv_get(self._prefix + key, _NAMESPACE, _TIMEOUT_S) or b"")

    def delete(self, key: bytes) -> None:
        self._client.internal_kv_del(self._prefix + key, False, _NAMESPACE, _TIMEOUT_S)

    def under(self, prefix: bytes) -> dict[bytes, bytes]:
        keys = self._client.internal_kv_keys(self._prefix + prefix, _NAMESPACE, _TIMEOUT_S)
        return dict(self._client.internal_kv_multi_get(keys, _NAMESPACE, _TIMEOUT_S)) if keys else {}


def agree_on_ids(run_id: str, launch_id: str, overrule: bool) -> tuple[str, str]:
    """The first process of a job to trace names the run, unless the driver does so in code."""
    worker = connected_worker()
    if worker is None:
        return run_id, launch_id
    board = Board(worker)
    board.put(b"ids", msgspec.json.encode((run_id, launch_id)), overwrite=overrule and is_driver(worker))
    return msgspec.json.decode(board.get(b"ids"), type=tuple[str, str])


def publish_ids(pipeline: Pipeline) -> None:
    """Called on a thread of the job's, whenever this process may have just joined one."""
    with _guard:
        worker = connected_worker()
        if worker is None:
            return
        # Read here, since asking Ray's core from our threads could race with its shutdown.
        _known[names.RAY_JOB_ID] = worker.current_job_id.hex()
        _known[names.RAY_NODE_ID] = worker.current_node_id.hex()
        _known[names.RAY_WORKER_ID] = worker.worker_id.hex()
        _known[names.RAY_ROLE] = "driver" if is_driver(worker) else "worker"
        if (report := nsight.report_path(worker)) is not None:
            _known[names.RAY_NSIGHT_REPORT] = report
        if is_driver(worker):
            if pipeline.writer is not None:
                pipeline.writer.start()  # the driver's close tells readers that the run ended
            agree_on_ids(pipeline.run_id, pipeline.launch_id, overrule=True)


def attributes() -> dict[str, str]:
    if ids.forks != _forks_at_import:  # or readers would take the child for the driver, or a restarted actor
        return {key: value for key, value in _known.items() if key in (names.RAY_JOB_ID, names.RAY_NODE_ID)}
    found = dict(_known)
    worker = getattr(sys.modules.get(WORKER_MODULE), "global_worker", None)
    for actor_id, actor in list(getattr(worker, "actors", {}).items()):
        if not actor_id.is_nil():
            found[names.RAY_ACTOR_ID], found[names.RAY_ACTOR_CLASS] = actor_id.hex(), type(actor).__name__
    return found
