"""One of slime's own train scripts against the stand-in engine: slime_job.py FOLDER MODEL SCRIPT FLAG..."""

import json
import os
import runpy
import sys
from pathlib import Path

import slime_parts
from stand_in_engine import Engine

from otel_rl_trace.demo.cluster import private_ray

folder = Path(sys.argv[1])
model, script, *more_flags = sys.argv[2:]
for name, count in (("sums", 16), ("held_out", 2)):
    rows = [{"input": f"What is {number} and {count}?", "label": "10"} for number in range(count)]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "SLIME_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
# Or on a busy machine its actors take minutes to start.
os.environ |= {"RAY_prestart_worker_first_driver": "0", "RAY_worker_niceness": "0"}
slime_parts.install()
routes = {
    "/server_info": lambda body: {},
    "/workers": lambda body: {"workers": [{"url": engine.url}]},
    "/v1/loads": lambda body: [],
}
workers = {"worker_process_setup_hook": "slime_parts.install"}
with Engine(routes) as engine, private_ray(num_cpus=5, num_gpus=2, runtime_env=workers):
    import slime

    flags = f"""--hf-checkpoint {model} --prompt-data {folder}/sums.jsonl --label-key label
        --num-rollout 3 --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size 2
        --rollout-max-response-len 5 --actor-num-gpus-per-node 2 --num-gpus-per-node 2
        --save {folder}/run --save-interval 2 --ref-load {model}
        --rollout-external-engine-addrs {engine.address}
        --custom-rollout-log-function-path slime_parts.note_samples"""
    args = slime_parts.parse([*flags.split(), *more_flags], engine)
    runpy.run_path(str(Path(slime.__file__).parents[1] / script))["train"](args)
(folder / "requests.json").write_text(json.dumps(engine.requests))
