"""One real Ray cluster for the session. Each test's driver is a process of its own, as a job's is."""

import json
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from support.common import ROOT, python

_HOLD = """
import json, os, sys
from otel_rl_trace.demo.cluster import private_ray
with private_ray(num_cpus=8):
    import ray
    env = {k: v for k, v in os.environ.items() if k.startswith("RAY_") or k in ("HOME", "PYTHONUSERBASE")}
    print(json.dumps(env | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}), flush=True)
    sys.stdin.read()
"""


@dataclass
class Cluster:
    env: dict

    def run(self, job, *arguments, env=None, **options):
        """Run a script, by default one in tests/jobs, as a driver."""
        return python(ROOT / "tests" / "jobs" / job, *arguments, env=self.env | (env or {}), **options)


@contextmanager
def ray_cluster():
    command = [sys.executable, "-c", _HOLD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        said = next(line for line in holder.stdout if line.startswith("{"))
        try:
            yield Cluster(json.loads(said))
        finally:
            holder.communicate(timeout=60)
