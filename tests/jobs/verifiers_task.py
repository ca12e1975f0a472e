"""A taskset for `verifiers`, and a harness that needs nothing installed: its own would fetch `uv`."""

import sys

import verifiers.v1 as vf
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.harness import Harness

__all__ = ["AskingHarness", "CountingTaskset"]

AGENT = """
import json, sys, urllib.request
url, secret, prompt = sys.argv[1:]
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": prompt}]}).encode()
headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}
urllib.request.urlopen(urllib.request.Request(f"{url}/chat/completions", body, headers)).read()
"""


class CountingTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=2.0)
    async def length(self, trace: vf.Trace) -> float:
        return len(trace.last_reply) / 100


class CountingTaskset(vf.Taskset[CountingTask, vf.TasksetConfig]):
    def load(self):
        return [
            CountingTask(vf.TaskData(idx=idx, prompt=f"Count from {idx}."), self.config.task)
            for idx in range(2)
        ]


class AskingHarness(Harness[HarnessConfig]):
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, tool_interception_url=None):
        return await runtime.run([sys.executable, "-S", "-c", AGENT, endpoint, secret, data.prompt], {})
