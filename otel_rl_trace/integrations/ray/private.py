"""Every private name of Ray's that we use. A new version of Ray is checked against this file.

Only what runs before this is loaded has more: the start-up file and config/notices.py know a worker by its
script, and a submitted job by its variable. Ray is not imported here, except by the functions for Train.
"""

import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.interruptions import ignoring
from otel_rl_trace.integrations.ray.demands import Cluster, PendingActor
from otel_rl_trace.integrations.signatures import Known
from otel_rl_trace.tracing import ids

VERSIONS = ">=2.49"
WRITTEN_FOR = f"Ray {VERSIONS}"

_WORKER = "ray._private.worker"
_SERIALIZER = "ray._private.serialization:SerializationContext"
SIGNATURE_MODULE = "ray._common.signature"
TRAINABLE_MODULE = "ray.tune.trainable.trainable"

CONNECT = Known(f"{_WORKER}:connect")
DISCONNECT = Known(f"{_WORKER}:disconnect")
BEFORE_TASK = Known(f"{_WORKER}:Worker.record_task_log_start")
FLATTEN_ARGS = Known(f"{SIGNATURE_MODULE}:flatten_args", "signature_parameters, args, kwargs")
RECOVER_ARGS = Known(f"{SIGNATURE_MODULE}:recover_args", "flattened_args")
SUBMIT_TASK = Known("ray.remote_function:RemoteFunction._remote", "self, args, kwargs, ...")
CALL_ACTOR = Known("ray.actor:ActorMethod._remote", "self, args, kwargs, ...")
CREATE_ACTOR = Known("ray.actor:ActorClass._remote", "self, args, kwargs, ...")
SUBMISSIONS = (
    Known(SUBMIT_TASK.name),
    Known(CALL_ACTOR.name),
    Known("ray.util.placement_group:PlacementGroup.ready"),
)
SERIALIZE = Known(f"{_SERIALIZER}.serialize", "self, value")
DESERIALIZE = Known(f"{_SERIALIZER}._deserialize_object", "self, data, metadata, ...")
TRAIN_TRAINABLE = Known(f"{TRAINABLE_MODULE}:Trainable.train", "self, ...")
RUN_TRAINING_LOOP = Known(
    "ray.train.v2._internal.execution.worker_group.thread_runner:ThreadRunner.run", "self, target"
)

GROUP = "a placement group"
NSIGHT_KEY = "_nsight"  # where a RuntimeEnv object keeps `nsight`
OBJECT_HEADER_BYTES = 16  # of a serialized object, with padding that differs from one copy to the next
LATER_TRAIN_CALLBACKS = ("before_controller_abort",)  # which Ray 2.51 does not have
TRAIN_ENDINGS = {"FinishedState": "FINISHED", "ErroredState": "ERRORED", "AbortedState": "ABORTED"}

_NAMESPACE = b"otel_rl_trace"
TIMEOUT_S = 2.0
_forks_at_import = ids.forks


def is_forked() -> bool:
    """A forked child has its parent's connections, and none of the threads that serve them."""
    return ids.forks != _forks_at_import


def connected_worker() -> Any:
    """Ray's state for this process, or None. Unlike `get_runtime_context`, this never starts Ray."""
    worker = _global_worker()
    if not getattr(worker, "connected", False) or is_forked() or not hasattr(worker, "core_worker"):
        return None
    return worker


def is_driver(worker: Any) -> bool:
    """Whether this is the process that started its job."""
    return bool(worker.mode == sys.modules[_WORKER].SCRIPT_MODE)


def ids_of(worker: Any) -> dict[str, str]:
    """The resource attributes that name a process's job and node, and itself."""
    return {
        names.RAY_JOB_ID: worker.current_job_id.hex(),
        names.RAY_NODE_ID: worker.current_node_id.hex(),
        names.RAY_WORKER_ID: worker.worker_id.hex(),
    }


def actor_attributes() -> dict[str, str]:
    """The resource attributes of the actor that this process is, if it is one."""
    for actor_id, actor in dict(getattr(_global_worker(), "actors", {})).items():
        if not actor_id.is_nil():
            return {names.RAY_ACTOR_ID: actor_id.hex(), names.RAY_ACTOR_CLASS: type(actor).__name__}
    return {}


def gpus_of_live_nodes(client: Any) -> float:
    """Asks the head node, through a worker's `gcs_client`."""
    nodes = client.get_all_node_info(timeout=TIMEOUT_S).values()
    return float(sum(node.resources_total.get("GPU", 0) for node in nodes if node.state == node.ALIVE))


def called(owner: Any) -> tuple[str, str | None]:
    """The name of what a function, a method or a placement group does remotely, and the group's id."""
    state = vars(owner)
    if "_method_name" in state:
        descriptor = vars(state["_actor"]).get("_ray_actor_creation_function_descriptor")
        return f"{getattr(descriptor, 'class_name', 'an actor')}.{state['_method_name']}", None
    if "_function_name" in state:
        return f"the task {state['_function_name'].rpartition('.')[2]}", None
    return GROUP, owner.id.hex()


def asked(options: Mapping[str, Any]) -> dict[str, float]:
    """The resources in the options of a task's `_remote`."""
    cpus = options.get("num_cpus")
    usual = {"CPU": 1 if cpus is None else cpus, "GPU": options.get("num_gpus") or 0}
    return usual | dict(options.get("resources") or {})


def awaited_in(innermost: Sequence[FrameType], future: Any) -> tuple[str | None, list[Any]]:
    """The placement group, or else the references, that a thread or a task waits for."""
    if hasattr(future, "object_ref"):
        return None, [future.object_ref]
    for frame in innermost:
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("ray.util.placement_group", "_call_placement_group_ready"):
            return frame.f_locals["pg_id"].hex(), []
        if place in ((_WORKER, "get_objects"), (_WORKER, "wait")):
            waited = frame.f_locals.get("object_refs") or frame.f_locals.get("ray_waitables") or ()
            return None, [each for each in waited if hasattr(each, "binary")]
    return None, []


def is_ready(worker: Any, reference: Any) -> bool:
    return bool(worker.core_worker.object_exists(reference))


def actor_of(reference: Any) -> str | None:
    """The id of a method's result holds that of its actor."""
    actor: str = reference.hex()[16:48]
    return None if actor.startswith("f" * 24) else actor


def cluster_state(client: Any) -> Cluster:
    """Asks the head node, through a worker's `gcs_client`."""
    import asyncio

    async def pending_actors() -> Any:
        return await client.async_get_all_actor_info(actor_state_name="PENDING_CREATION", timeout=TIMEOUT_S)

    messages = importlib.import_module("ray.core.generated.autoscaler_pb2")
    reply = client.get_cluster_resource_state(timeout_s=TIMEOUT_S)
    state = messages.GetClusterResourceStateReply.FromString(reply).cluster_resource_state
    nodes = [node for node in state.node_states if node.status != messages.NodeStatus.DEAD]
    groups = {}
    for gang in state.pending_gang_resource_requests:
        group, _, strategy = gang.details.partition("|")[0].partition(":")
        groups[group] = strategy, [dict(request.resources_bundle) for request in gang.requests]
    requests = [dict(each.request.resources_bundle) for each in state.pending_resource_requests]
    actors = asyncio.run(pending_actors()).values() if requests or groups else ()
    return Cluster(
        totals=[dict(node.total_resources) for node in nodes],
        free=[dict(node.available_resources) for node in nodes],
        requests=list(requests),
        groups=dict(groups),
        actors={
            actor.actor_id.hex(): PendingActor(
                actor.class_name, dict(actor.required_resources), actor.placement_group_id.hex() or None
            )
            for actor in actors
        },
        may_grow=any(node.ray_node_type_name for node in nodes),
    )


def nsight_options(worker: Any) -> Any:
    """None unless Ray started this worker under `nsys`."""
    if worker is None or worker.mode != sys.modules[_WORKER].WORKER_MODE:
        return None
    return json.loads(worker.runtime_env or "{}").get(NSIGHT_KEY) or None


def logs_folder(worker: Any) -> str:
    """Where this node keeps Ray's logs."""
    return str(worker.node.get_logs_dir_path())


def variables_of_the_submitted_job() -> set[str]:
    """The names that `ray job submit` was given in its runtime env."""
    with ignoring(KeyError, TypeError, ValueError):
        return set(json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])["runtime_env"]["env_vars"])
    return set()


def calls_python(owner: Any) -> bool:
    """Whether a `.remote()` of this function, method or class reaches the user's Python code."""
    state = vars(owner)
    if "_method_name" in state:
        is_foreign = vars(state["_actor"]).get("_ray_is_cross_language")
        return not is_foreign and state["_method_name"] != "__ray_terminate__"
    metadata = state.get("__ray_metadata__")
    return not (state.get("_is_cross_language") or getattr(metadata, "is_cross_language", False))


def class_sent_to_workers(value: Any) -> Any:
    """What holds the methods of a `@ray.remote` class. Any other value is returned as it is."""
    if _is_rays(value, "ActorClass"):
        return value.__ray_metadata__.modified_class
    return value


def function_attribute(value: Any) -> str | None:
    """The attribute in which a `@ray.remote` function keeps the user's. None for any other value."""
    if _is_rays(value, "RemoteFunction"):
        return "_function"
    return None


def train_callback_bases() -> tuple[type, ...]:
    """Imports Train's internal callbacks. Where they are gone, it gives the public one instead."""
    from ray.train.v2.api.callback import UserCallback

    with ignoring(ImportError, AttributeError):
        from ray.train.v2._internal.execution import callback

        return callback.ControllerCallback, callback.WorkerGroupCallback, callback.WorkerCallback
    return (UserCallback,)


def train_worker() -> tuple[Any, int]:
    """In a Train worker: what will start the training loop's thread, and the worker's rank."""
    from ray.train.v2._internal.execution.context import get_train_context

    context = get_train_context()
    return context.execution_context.training_thread_runner, context.get_world_rank()


def failure_of_group(worker_group: Any) -> str | None:
    """Why a group of Train workers is being shut down, if it failed."""
    status = worker_group.get_latest_poll_status()
    if status and status.errors:
        return str(status.get_error_string())
    return None


class Board:
    """The job's corner of the key-value store in Ray's head node."""

    def __init__(self, worker: Any) -> None:
        self._client = worker.gcs_client
        self._prefix = f"{worker.current_job_id.hex()}/".encode()

    def put(self, key: bytes, value: bytes, *, overwrite: bool = True) -> None:
        self._client.internal_kv_put(self._prefix + key, value, overwrite, _NAMESPACE, TIMEOUT_S)

    def get(self, key: bytes) -> bytes:
        return bytes(self._client.internal_kv_get(self._prefix + key, _NAMESPACE, TIMEOUT_S) or b"")

    def delete(self, key: bytes) -> None:
        self._client.internal_kv_del(self._prefix + key, False, _NAMESPACE, TIMEOUT_S)

    def under(self, prefix: bytes) -> dict[bytes, bytes]:
        keys = self._client.internal_kv_keys(self._prefix + prefix, _NAMESPACE, TIMEOUT_S)
        if not keys:
            return {}
        return dict(self._client.internal_kv_multi_get(keys, _NAMESPACE, TIMEOUT_S))


def _global_worker() -> Any:
    return getattr(sys.modules.get(_WORKER), "global_worker", None)


def _is_rays(value: Any, class_name: str) -> bool:
    kinds = type(value).__mro__
    return any(kind.__name__ == class_name and kind.__module__.startswith("ray.") for kind in kinds)
