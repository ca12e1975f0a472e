"""Runs verl's own `main_ppo` as a user would, with the stand-ins in tests/jobs/verl_*.py."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jobs.stand_in_engine import Engine
from otel_rl_trace.demo.cluster import short_temporary_folder
from support.common import ROOT, ends, name_of
from support.programs import environment_python

MODEL = ROOT / ".tools" / "smollm"
JOBS = ROOT / "tests" / "jobs"

_ROLLOUT = {
    "name": "vllm",
    "n": 2,
    "calculate_log_probs": True,
    "log_prob_micro_batch_size_per_gpu": 4,
    "agent.num_workers": 1,
    "agent.default_agent_loop": "tool_agent",
    "multi_turn.enable": True,
    "multi_turn.function_tool_path": JOBS / "verl_tools.py",
}
_SETTINGS = {f"actor_rollout_ref.rollout.{key}": value for key, value in _ROLLOUT.items()} | {
    "actor_rollout_ref.model.path": MODEL,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 2,
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 2,
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 2,
    "data.max_response_length": 200,
    "data.shuffle": False,
    "data.filter_overlong_prompts": False,
    "data.dataloader_num_workers": 0,
    "reward.num_workers": 1,
    "reward.custom_reward_function.path": JOBS / "verl_reward.py",
    "trainer.total_epochs": 1,
    "trainer.val_before_train": False,
    "trainer.logger": "[file]",
    "++transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
}
_VARIABLES = {
    "PYTHONPATH": str(JOBS),
    "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    # Or Ray starts an idle process for each CPU that it is told of.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "180",  # for a busy machine
}
_HOLD = """
import json, os, sys
from otel_rl_trace.demo.cluster import private_ray
with private_ray(num_cpus=16, num_gpus=4):
    import ray
    env = {name: value for name, value in os.environ.items() if name.startswith("RAY_") or name == "HOME"}
    print(json.dumps(env | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}), flush=True)
    sys.stdin.read()
"""
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def asking(tool, answer=None, note=None, **arguments):
    """A row of the dataset. verl_server.py says what a note does."""
    content = json.dumps({"name": tool, "arguments": arguments, "note": note})
    return {
        "prompt": [{"role": "user", "content": content}],
        "data_source": "sums" if tool == "divide" else "others",
        "reward_model": {"ground_truth": str(answer)},
    }


@dataclass
class Job:
    work: Path
    engine: Engine
    process: subprocess.Popen

    @property
    def folder(self):
        return self.work / "traces"

    @property
    def log(self):
        return (self.work / "log").read_text()

    @property
    def logged(self):
        """verl's own metrics, by step."""
        return {row["step"]: row["data"] for row in self.read("metrics.jsonl")}

    def read(self, name):
        return [json.loads(line) for line in (self.work / name).read_text().splitlines()]

    def named(self, name):
        return [line for line in ends(self.folder) if name_of(line) == name]


@dataclass
class Setup:
    python: list  # a command that does what the environment's Python does, and starts sooner
    cluster: dict  # the variables that lead to it


@contextmanager
def cluster_with_gpus():
    """verl asks Ray for GPUs, and the session's cluster claims none."""
    for _ in range(3):  # Ray allows its agents a fixed time to start, which a busy machine can miss
        with subprocess.Popen([sys.executable, "-c", _HOLD], env=os.environ | _VARIABLES, **_PIPES) as holder:
            if said := next((line for line in holder.stdout if line.startswith("{")), None):
                yield json.loads(said)
                return
    raise RuntimeError("Ray did not start")


@contextmanager
def set_up(environment, cluster):
    python = environment_python(environment)
    with short_temporary_folder() as folder:
        arguments = [str(JOBS / "verl_forks.py"), f"{folder}/socket"]
        variables = os.environ | _VARIABLES | {"HOME": folder}
        with subprocess.Popen([python, *arguments], env=variables, **_PIPES) as server:
            assert server.stdout.readline()
            yield Setup([python, "-S", *arguments], cluster)


@contextmanager
def main_ppo(setup, work, rows, settings, *, ranks=1, traced=True, driver=None, update=None, code=0):
    """Gives the running job, and waits for its end. `update(body)` is called for each rank's weights.

    A setting of None is left to verl. `driver` is the command for the driver's Python, if not the workers'.
    """
    _write_rows(work / "train.jsonl", rows)
    _write_rows(work / "val.jsonl", [asking("divide", 5, a=10, b=2), asking("divide", 1, a=7, b=7)])
    command = [*(driver or setup.python), "-m", "verl.trainer.main_ppo"]
    if traced:
        command = [sys.executable, "-m", "otel_rl_trace", "run", "--output-dir", "traces", "--", *command]
    routes = {"/update_weights": update or (lambda body: {}), "/classify": _classify}
    with Engine(routes) as engine, (work / "log").open("w") as log:
        every = _SETTINGS | _own_settings(setup, work, engine, ranks) | settings
        command += [f"{key}={value}" for key, value in every.items() if value is not None]
        variables = os.environ | _VARIABLES | setup.cluster | {"OTEL_RL_TRACE_MIN_FREE_MB": "0"}
        with subprocess.Popen(command, env=variables, cwd=work, stdout=log, stderr=log) as process:
            job = Job(work, engine, process)
            try:
                yield job
                (work / "release").touch()
                assert process.wait(600) == code, job.log[-3000:]
            finally:
                process.terminate()


def _own_settings(setup, work, engine, ranks):
    runtime_env = {
        "py_executable": " ".join(setup.python),
        "env_vars.VERL_FILE_LOGGER_PATH": work / "metrics.jsonl",
        "env_vars.VERL_JOB_FOLDER": work,
        "env_vars.VERL_JOB_ENGINE": engine.address,
    }
    return {
        f"++ray_kwargs.ray_init.runtime_env.{key}": f"'{value}'" for key, value in runtime_env.items()
    } | {
        "data.train_files": work / "train.jsonl",
        "data.val_files": work / "val.jsonl",
        "trainer.default_local_dir": work / "checkpoints",
        "trainer.n_gpus_per_node": ranks,
        "actor_rollout_ref.rollout.tensor_model_parallel_size": ranks,
    }


def _write_rows(file, rows):
    indexed = [row | {"extra_info": {"index": index}} for index, row in enumerate(rows)]
    file.write_text("".join(json.dumps(row) + "\n" for row in indexed))


def _classify(body):
    """A reward model that likes long answers."""
    return {"data": [{"probs": [len(body["input"]) / 256]}]}
