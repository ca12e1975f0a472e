"""An incident's own process: `python -m benchmarks.incidents.play MODULE.JOB SEED FOLDER`."""

import importlib
import sys

from .incident import Scene

if __name__ == "__main__":
    name, seed, folder = sys.argv[1:]
    module, job = name.split(".")
    incident = getattr(importlib.import_module(f"{__package__}.{module}"), job)
    incident.job(Scene(name, int(seed), folder))
