"""Calls, from inside a span, a worker that cannot import us and one where tracing is off."""

import json
import sys

import ray

import otel_rl_trace as rl

folder, blocker = sys.argv[1:]
rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=folder, min_free_mb=0))
ray.init()


@ray.remote
class Echo:
    def echo(self, *args, **kwargs):
        return [args, kwargs, "otel_rl_trace" in sys.modules]


with rl.trace_span({"uid": 1}, "root"):
    without = Echo.options(
        **rl.merge_trace_runtime_env({"runtime_env": {"env_vars": {"PYTHONPATH": blocker}}})
    )
    actors = [without.remote(), Echo.remote()]
    results = ray.get([call for actor in actors for call in (actor.echo.remote(1, a=2), actor.echo.remote())])
results += ray.get([actor.echo.remote(3) for actor in actors])
print(json.dumps(results))
