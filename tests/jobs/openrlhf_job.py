"""OpenRLHF's command on Ray, with two policy ranks and one engine. It takes more of its arguments."""

import json
import os
import runpy
import sys
from pathlib import Path

import openrlhf_stand_ins
from stand_in_engine import Engine

from otel_rl_trace.demo.cluster import private_ray

JOBS = Path(__file__).parent
COMMAND = """
    --actor.model_name_or_path none --actor.num_gpus_per_node 2 --vllm.num_engines 1
    --vllm.tensor_parallel_size 2 --algo.kl.init_coef 0 --algo.advantage.estimator group_norm
    --data.prompt_dataset train.json --data.label_key label --data.max_len 30 --eval.dataset eval.json
    --eval.steps 2 --eval.n_samples_per_prompt 2 --ckpt.save_steps 2 --ckpt.path .
    --rollout.batch_size 2 --rollout.n_samples_per_prompt 4 --rollout.micro_batch_size 2
    --rollout.max_new_tokens 5 --train.batch_size 8 --logger.tensorboard_dir .
"""


def write_prompts(file, labels):
    rows = []
    for number, label in enumerate(labels):
        rows.append({"input": f"6 {30 + number}", "label": label, "datasource": ("even", "odd")[number % 2]})
    Path(file).write_text(json.dumps(rows))


def judge(body):
    return {"rewards": len(body["query"][0].split()) / 16}


hopeless = ["hopeless"] * ("--algo.dynamic_filtering_enable" in sys.argv)
write_prompts("train.json", hopeless + ["fair"] * 6)
write_prompts("eval.json", ["fair"] * 2)
os.environ |= {"PYTHONPATH": str(JOBS), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# Or Ray starts an idle worker for each CPU.
os.environ |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
os.environ |= {"RAY_worker_niceness": "0"}  # or they starve on a busy machine
setup = {"worker_process_setup_hook": "openrlhf_stand_ins.install"}
with Engine({"/judge": judge}) as server, private_ray(num_cpus=8, num_gpus=4, runtime_env=setup):
    openrlhf_stand_ins.install()
    sys.argv[1:] = [*COMMAND.split(), *(each.replace("SERVER", server.url) for each in sys.argv[1:])]
    runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")
Path("requests.json").write_text(json.dumps(server.requests))
