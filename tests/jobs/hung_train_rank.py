"""Rank 1 of a Train run stays in a phase until `stuck`, asked from the driver, has listed it."""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import ray
from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from otel_rl_trace import TraceConfig, configure_trace, trace_runtime_env, trace_span
from otel_rl_trace.analysis import InputError, Run
from otel_rl_trace.integrations.ray.train import TraceCallback

folder, answer = map(Path, sys.argv[1:])


def loop():
    if train.get_context().get_world_rank() == 1:
        with trace_span(None, "load_batch"):
            while not answer.exists():
                time.sleep(0.05)


def watch():
    listed = []
    deadline = time.monotonic() + 100
    while not listed and time.monotonic() < deadline:
        time.sleep(1)
        try:
            with Run.open(folder) as run:
                listed = run.stuck()["stuck"]
        except InputError:  # nothing has been written yet
            continue
    answer.write_text(json.dumps(listed))


configure_trace(TraceConfig(enabled=True, output_dir=folder, min_free_mb=0))
ray.init(runtime_env=trace_runtime_env())
threading.Thread(target=watch).start()
with tempfile.TemporaryDirectory() as scratch:
    DataParallelTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=scratch, callbacks=[TraceCallback()]),
    ).fit()
