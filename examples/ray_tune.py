"""A Tune grid in which one trial saves checkpoints, one fails on purpose and is retried, and one is slow.

pip install ".[tune]"
python examples/ray_tune.py [FOLDER]
otel-rl-trace report [FOLDER]
"""

import sys
import tempfile
import time

import ray
from ray import tune

from otel_rl_trace import TraceConfig, configure_trace, trace_runtime_env, trace_span, trace_step
from otel_rl_trace.integrations.ray.tune import TraceCallback


def train(config):
    for step in range(2):
        with trace_step(step), trace_span({"task_name": "gsm8k", "uid": step}, "rollout"):
            time.sleep(0.5 if config["kind"] == "slow" else 0)
        if config["kind"] == "fails":
            raise RuntimeError("the loss diverged")
        with tempfile.TemporaryDirectory() as weights:
            checkpoint = tune.Checkpoint.from_directory(weights) if config["kind"] == "saves" else None
            tune.report({"reward": step / 2}, checkpoint=checkpoint)


configure_trace(TraceConfig(enabled=True, output_dir=sys.argv[1] if len(sys.argv) > 1 else "traces"))
ray.init(runtime_env=trace_runtime_env())
with tempfile.TemporaryDirectory() as storage:
    run_config = tune.RunConfig(
        storage_path=storage,
        callbacks=[TraceCallback()],
        failure_config=tune.FailureConfig(max_failures=1),
        verbose=0,
    )
    space = {"kind": tune.grid_search(["saves", "fails", "slow"]), "wandb_api_key": "not-for-traces"}
    tune.Tuner(train, param_space=space, run_config=run_config).fit()
