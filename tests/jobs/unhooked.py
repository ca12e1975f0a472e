"""The parent hook is turned off, or Ray lacks something that it needs."""

import sys

import ray

import otel_rl_trace as rl

folder, why = sys.argv[1:]
if why == "changed":
    from ray._common import signature

    flatten = signature.flatten_args
    signature.flatten_args = lambda renamed, args, kwargs: flatten(renamed, args, kwargs)

rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=folder, min_free_mb=0, propagate_ray=why != "off"))
ray.init()


@ray.remote
@rl.trace_function("child")
def child(sample):
    return 42


with rl.trace_span({"uid": 1}, "root"):
    assert ray.get(child.options(**rl.merge_trace_runtime_env({})).remote({"uid": 1})) == 42
