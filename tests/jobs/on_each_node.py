"""Traces one rollout on each live node."""

import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import otel_rl_trace as rl

ray.init(runtime_env=rl.trace_runtime_env())


@ray.remote(num_cpus=0)
def work(uid):
    rl.trace_event({"uid": uid}, "work")


for node in ray.nodes():
    if node["Alive"]:
        here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ray.get(work.options(scheduling_strategy=here).remote(f"{sys.argv[1]} {node['NodeID']}"))
