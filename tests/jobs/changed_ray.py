"""Real Ray, with one private function changed as a later version might change it, callers and all."""

import json
import sys

import ray
from ray._common import signature
from ray._private.serialization import SerializationContext

folder, change = sys.argv[1:]


def alter(change):
    flatten, recover = signature.flatten_args, signature.recover_args
    remote, serialize = ray.remote_function.RemoteFunction._remote, SerializationContext.serialize
    function = ray.remote_function.RemoteFunction
    if change == "flatten_args added":
        signature.flatten_args = lambda signature_parameters, args, kwargs, strict=True: flatten(
            signature_parameters, args, kwargs
        )
    elif change == "recover_args added":
        signature.recover_args = lambda flattened_args, strict=True: recover(flattened_args)
    elif change == "_remote reordered":
        function._remote = lambda self, kwargs=None, args=None, **more: remote(self, args, kwargs, **more)
    elif change == "_remote by keyword":
        function._remote = lambda self, *, args=None, kwargs=None, **more: remote(self, args, kwargs, **more)
    elif change == "_remote added":
        function._remote = lambda self, args=None, kwargs=None, new=1, **more: remote(
            self, args, kwargs, **more
        )
    elif change == "serialize added":
        SerializationContext.serialize = lambda self, value, new=1: serialize(self, value)


def child(sample, key):
    """It ends with the calls that the changed Ray would make."""
    from ray._common import signature

    import otel_rl_trace as rl

    rl.trace_event(sample, "child")
    if change.endswith("recover_args added"):
        assert signature.recover_args([], strict=False) == ([], {})
    return [sample, key]


def alter_worker():
    from ray._common import signature

    recover = signature.recover_args
    signature.recover_args = lambda flattened_args, strict=True: recover(flattened_args)


alter(change)

import otel_rl_trace as rl  # noqa: E402

rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=folder, min_free_mb=0))
setup = {"worker_process_setup_hook": alter_worker} if change.endswith("recover_args added") else {}
ray.init(runtime_env=rl.trace_runtime_env(setup))
with rl.trace_span({"uid": 1}, "root"):
    if change == "flatten_args added":
        assert signature.flatten_args([], (), {}, strict=False) == []
    if change == "serialize added":
        ray._private.worker.global_worker.get_serialization_context().serialize(1, new=2)
    print(json.dumps(ray.get(ray.remote(child).remote({"uid": 1}, key=2))))
assert rl.trace_stats()["faults"] == 0
