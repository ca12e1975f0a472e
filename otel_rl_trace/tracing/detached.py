"""Starts one of our helpers beside the job."""

import os
import subprocess
import sys

from otel_rl_trace.config import environment


def start(module: str, *arguments: object) -> None:
    """Not as our child: Ray ends a worker's children with it, and a job may wait for all of its own."""
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-m", module, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment.OFF,
        start_new_session=True,
    )
