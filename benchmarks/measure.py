"""What the cases of overhead.py share."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import otel_rl_trace as rl

SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(SCRATCH.name, "traces")


def configure(**settings):
    rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=FOLDER, min_free_mb=0, **settings))


def compare(cases, rounds, clock=time.process_time, count=1, unit=("us", 1e6)):
    """Run the cases in turn, and print each one's median and its median ratio to the first."""

    def timed(work):
        began = clock()
        own = work()
        took = clock() - began if own is None else own
        if not rl.trace_stats()["enabled"]:
            shutil.rmtree(FOLDER, ignore_errors=True)
        return took / count

    show(cases, [[timed(work) for work in cases.values()] for _ in range(rounds)], unit)


def show(names, rounds, unit):
    for number, name in enumerate(names):
        each = statistics.median(times[number] for times in rounds)
        ratio = statistics.median(times[number] / times[0] for times in rounds)
        print(f"{name:52} {each * unit[1]:9.2f} {unit[0]}  {ratio:.3f}x")
    print(flush=True)
