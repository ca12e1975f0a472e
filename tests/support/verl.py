"""Runs verl's own `main_ppo` as a user would, with the stand-ins in tests/jobs/verl_*.py."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jobs.stand_in_engine import Engine
from otel_rl_trace.demo.cluster import loopback_environment, short_temporary_folder
from support.common import ROOT, ends, name_of
from support.programs import environment_python

MODEL = ROOT / ".tools" / "smollm"
JOBS = ROOT / "tests" / "jobs"

_AT_IMPORT = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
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
    "data.train_files": "train.jsonl",
    "data.val_files": "val.jsonl",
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
_RAY = {
    "address": "local",
    "num_cpus": 16,
    "num_gpus": 4,
    "resources": "{TPU:0}",
    "object_store_memory": 200 * 2**20,
    "include_dashboard": False,
    "dashboard_host": "127.0.0.1",
    "_node_ip_address": "127.0.0.1",
}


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


@contextmanager
def forking_python(name):
    """A command that does what the Python of this environment does, and starts sooner."""
    python = environment_python(name)
    with short_temporary_folder() as folder:
        arguments = [str(JOBS / "verl_forks.py"), f"{folder}/socket"]
        environment = os.environ | _AT_IMPORT | {"HOME": folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([python, *arguments], env=environment, **pipes) as server:
            assert server.stdout.readline()
            yield [python, "-S", *arguments]


@contextmanager
def main_ppo(python, work, rows, settings, *, ranks=1, traced=True, driver=None, update=None, code=0):
    """Gives the running job, and waits for its end. `update(body)` is called for each rank's weights.

    A setting of None is left to verl. `python` is the command for Ray's workers, and for the driver unless that is given.
    """
    _write_rows(work / "train.jsonl", rows)
    _write_rows(work / "val.jsonl", [asking("divide", 5, a=10, b=2), asking("divide", 0, a=7, b=7)])
    command = [*(driver or python), "-m", "verl.trainer.main_ppo"]
    if traced:
        command = [sys.executable, "-m", "otel_rl_trace", "run", "--output-dir", "traces", "--", *command]
    routes = {"/update_weights": update or (lambda body: {}), "/classify": _classify}
    with short_temporary_folder() as home, Engine(routes) as engine, (work / "log").open("w") as log:
        sizes = {
            "trainer.n_gpus_per_node": ranks,
            "actor_rollout_ref.rollout.tensor_model_parallel_size": ranks,
        }
        options = _RAY | {"_temp_dir": home, "runtime_env.py_executable": repr(" ".join(python))}
        ray = {f"++ray_kwargs.ray_init.{key}": value for key, value in options.items()}
        every = _SETTINGS | sizes | ray | settings
        command += [f"{key}={value}" for key, value in every.items() if value is not None]
        environment = os.environ | loopback_environment(Path(home)) | _variables(work, engine)
        with subprocess.Popen(command, env=environment, cwd=work, stdout=log, stderr=log) as process:
            job = Job(work, engine, process)
            try:
                yield job
                (work / "release").touch()
                assert process.wait(600) == code, job.log[-3000:]
            finally:
                process.terminate()


def _variables(work, engine):
    return _AT_IMPORT | {
        "PYTHONPATH": str(JOBS),
        "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
        "VERL_FILE_LOGGER_PATH": str(work / "metrics.jsonl"),
        "VERL_JOB_FOLDER": str(work),
        "VERL_JOB_ENGINE": engine.address,
        "GLOO_SOCKET_IFNAME": "lo",
        "OTEL_RL_TRACE_MIN_FREE_MB": "0",
        # Or Ray starts an idle process for each CPU that it is told of.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        # For a busy machine.
        "RAY_raylet_start_wait_time_s": "180",
        "RAY_agent_register_timeout_ms": "180000",
        "RAY_worker_register_timeout_seconds": "180",
    }


def _write_rows(file, rows):
    indexed = [row | {"extra_info": {"index": index}} for index, row in enumerate(rows)]
    file.write_text("".join(json.dumps(row) + "\n" for row in indexed))


def _classify(body):
    """A reward model that likes long answers."""
    return {"data": [{"probs": [len(body["input"]) / 256]}]}
