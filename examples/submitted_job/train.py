"""A job with no tracing set-up of its own. Variables on the submitted job turn it on: see docs/ray.md.

otel-rl-trace run -- python examples/submitted_job/train.py    # the same, without submitting it
"""

import os
import sys

import ray

from otel_rl_trace import trace_event, trace_runtime_env, trace_span


@ray.remote
def tool():
    trace_event(None, "tool")


@ray.remote(max_restarts=1, max_task_retries=-1)
class Agent:
    def run(self):
        with trace_span(None, "agent"):
            ray.get(tool.remote())

    def pid(self):
        return os.getpid()


ray.init(runtime_env=trace_runtime_env() if "--explicit" in sys.argv else None)
agent = Agent.remote()
with trace_span({"uid": 1}, "rollout"):
    ray.get(agent.run.remote())
    first = ray.get(agent.pid.remote())
    ray.kill(agent, no_restart=False)  # a restarted actor keeps its earlier events
    while ray.get(agent.pid.remote()) == first:  # the kill takes a moment
        pass
    ray.get(agent.run.remote())
