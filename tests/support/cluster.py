"""One real Ray cluster for the session. Each test's driver is a process of its own, as a job's is."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from support.common import ROOT, free_port, python
from support.programs import program

_HOLD = """
import functools, json, os, sys, wrapt

@wrapt.when_imported("ray._private.parameter")
def own_agent_port(module):  # the Jobs API needs it, and by default all clusters on a machine want the same
    init = module.RayParams.__init__
    module.RayParams.__init__ = functools.partialmethod(init, dashboard_agent_listen_port=int(sys.argv[3]))

from otel_rl_trace.demo.cluster import private_ray
with private_ray(num_cpus=8, include_dashboard=sys.argv[2] == "True", dashboard_port=int(sys.argv[1])):
    import ray
    env = {k: v for k, v in os.environ.items() if k.startswith("RAY_") or k in ("HOME", "PYTHONUSERBASE")}
    print(json.dumps(env | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}), flush=True)
    sys.stdin.read()
"""


@dataclass
class Cluster:
    env: dict
    dashboard: str
    enter: list  # what puts a command in the cluster's mount namespace

    def run(self, job, *arguments, env=None, executable=sys.executable, **options):
        """Run a script, by default one in tests/jobs, as a driver."""
        first, *rest = *self.enter, executable, ROOT / "tests" / "jobs" / job
        return python(*rest, *arguments, executable=first, env=self.env | (env or {}), **options)

    def inside(self, *command):
        subprocess.run([*self.enter, *command], check=True)


def unshare():
    """What gives a command a mount namespace of its own."""
    return [program("unshare"), "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]


@contextmanager
def ray_cluster(dashboard=True, own_mounts=False):
    port = free_port()
    command = unshare() if own_mounts else []
    command += [sys.executable, "-c", _HOLD, str(port), str(dashboard), str(free_port())]
    # Ray runs a profiled worker as `nsys profile ... python`, and finds both on the PATH.
    path = os.pathsep.join(
        [str(ROOT / "tests/support/bin"), os.path.dirname(sys.executable), os.environ["PATH"]]
    )
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | {"PATH": path}
    ) as holder:
        said = next(line for line in holder.stdout if line.startswith("{"))
        as_user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        enter = [program("nsenter"), "--target", str(holder.pid), "--mount", *as_user] if own_mounts else []
        try:
            yield Cluster(json.loads(said), f"http://127.0.0.1:{port}", enter)
        finally:
            holder.communicate(timeout=60)
