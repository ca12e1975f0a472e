"""A Train run on two workers that fails once, on purpose, and is retried.

pip install ".[train]"
python examples/ray_train.py [FOLDER]
otel-rl-trace report [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import ray
from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from otel_rl_trace import TraceConfig, configure_trace, trace_runtime_env, trace_span
from otel_rl_trace.integrations.ray.train import TraceCallback


def loop(config):
    rank, failed_once = train.get_context().get_world_rank(), Path(config["scratch"]) / "failed"
    with trace_span(None, "forward"), trace_span({"uid": f"{rank}-{failed_once.exists()}"}, "rollout"):
        pass
    train.report({"loss": 1.0})
    if rank == 0 and not failed_once.exists():
        failed_once.touch()
        raise RuntimeError("injected failure")


configure_trace(TraceConfig(enabled=True, output_dir=sys.argv[1] if len(sys.argv) > 1 else "traces"))
ray.init(runtime_env=trace_runtime_env())
with tempfile.TemporaryDirectory() as scratch:
    DataParallelTrainer(
        loop,
        train_loop_config={"epochs": 1, "scratch": scratch, "hf_token": "not-for-traces"},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="retry_once",
            storage_path=scratch,
            failure_config=train.FailureConfig(max_failures=1),
            worker_runtime_env={"env_vars": {"PLAIN": "not-for-traces"}},
            callbacks=[TraceCallback()],
        ),
    ).fit()
