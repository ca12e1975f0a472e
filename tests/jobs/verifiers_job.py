"""`vf-eval` on two tasks, twice each: `verifiers_job.py URL`. It ends with the rewards that that saved."""

import json
import os
import sys
from pathlib import Path

from verifiers.v1.cli.eval.main import main

os.environ |= {"NO_KEY": "none", "HOME": os.getcwd()}
flags = {
    "env.taskset.id": "verifiers_task",
    "env.agent.harness.id": "verifiers_task",
    "env.agent.runtime.type": "subprocess",
    "client.base-url": f"{sys.argv[1]}/v1",
    "client.api-key-var": "NO_KEY",
    "model": "m",
    "sampling.max-tokens": 8,
    "num-rollouts": 2,
}
main(
    [*(word for name, value in flags.items() for word in (f"--{name}", str(value))), "--no-push", "--no-rich"]
)
for file in Path().glob("outputs/**/traces.jsonl"):
    for line in file.read_text().splitlines():
        print(2 * json.loads(line)["traces"][0]["rewards"]["length"]["score"])
