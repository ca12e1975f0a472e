"""AReaL's `PPOTrainer`, which trains a one-layer Qwen with FSDP on the CPU.

By default it is one process, as under AReaL's launchers. `--controller` has its scheduler start workers.
Other arguments are AReaL's own overrides.
"""

import argparse
import json
import os
from collections import defaultdict
from functools import partial, partialmethod
from itertools import count
from pathlib import Path

import areal_stand_ins
import stand_ins
from stand_in_engine import Engine

CONFIG = """
experiment_name: test
trial_name: test
total_train_epochs: 1
total_train_steps: 3
tokenizer_path: tokenizer
enable_offload: false
cluster: {n_gpus_per_node: 4, fileroot: files, name_resolve: {nfs_record_root: names}}
scheduler: {type: local}
gconfig: {n_samples: 4, max_new_tokens: 5}
eval_gconfig: {n_samples: 2, max_new_tokens: 5}
train_dataset: {path: none, type: rl, batch_size: 2, num_workers: 0, shuffle: false}
valid_dataset: {path: none, type: rl, batch_size: 2, num_workers: 0}
rollout: {<<: &names {experiment_name: test, trial_name: test}, backend: "sglang:d1", consumer_batch_size: 2,
  pause_grace_period: 0}
actor:
  <<: &model {<<: *names, path: model, backend: "fsdp:d1", attn_impl: sdpa, dtype: float32,
    mb_spec: {max_tokens_per_mb: 12}}  # one sequence each: packed ones would attend to each other
  weight_update_mode: disk
  kl_ctl: 0.0
  ppo_n_minibatches: 1
  recompute_logprob: true
  use_decoupled_loss: true
  optimizer: {lr: 0.001}
sglang: {model_path: model}
saver: {<<: &files {<<: *names, fileroot: files}, freq_steps: 3}
recover: {<<: *files}
evaluator: {<<: *files, freq_steps: 2}
stats_logger: {<<: *files}
"""
CRITIC = """
ref: {<<: *model}
critic: {<<: *model, is_critic: true, ppo_n_minibatches: 1, optimizer: {lr: 0.001}}
"""

seeds = defaultdict(count)


def generate(body):
    prompt = tuple(body["input_ids"])
    body["sampling_params"]["sampling_seed"] = next(seeds[prompt])
    answer = engine.generate(body)
    is_cut = answer["meta_info"]["finish_reason"]["type"] == "length"
    if not is_cut:
        answer["meta_info"]["output_token_logprobs"][-1][1] = stand_ins.WORDS.index("<eos>")
    stand_ins.log("generated.jsonl", prompt=prompt, tokens=answer["output_ids"], is_cut=is_cut)
    return answer


def prompts(count, hopeless=()):
    rows = []
    for number in range(count):
        row = {"messages": [{"role": "user", "content": f"{count + 6} {30 + number}"}]}
        rows.append(row | {"data_source": ("even", "odd")[number % 2], "is_hopeless": number in hopeless})
    return rows


def save_model():
    import torch
    from transformers import Qwen2Config, Qwen2ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    Qwen2ForCausalLM(Qwen2Config(vocab_size=40, num_key_value_heads=2, **sizes)).save_pretrained("model")
    for folder in ("model", "tokenizer"):  # beside a model, it is loaded as that model's kind
        stand_ins.tokenizer().save_pretrained(folder)


def chat_workflow():
    """A user's own, with AReaL's OpenAI client, which calls the engine directly."""
    from areal.api import RolloutWorkflow
    from areal.experimental.openai import ArealOpenAI

    class Chat(RolloutWorkflow):
        async def arun_episode(self, engine, data):
            client = ArealOpenAI(engine, stand_ins.tokenizer(), api_key="none", base_url="http://127.0.0.1:1")
            await client.chat.completions.create(messages=data["messages"], max_completion_tokens=5)
            client.set_last_reward(0.75)
            return client.export_interactions("individual")

    return Chat()


def train(options, overrides):
    from areal import PPOTrainer
    from areal.api.cli_args import PPOConfig, load_expr_config
    from areal.utils import name_resolve

    Path("config.yaml").write_text(CONFIG + CRITIC * options.critic)
    config, _ = load_expr_config(["--config", "config.yaml", *overrides], PPOConfig)
    name_resolve.wait = partial(name_resolve.wait, poll_frequency=0.02)  # or each sync sleeps for a second
    rlvr = "areal.workflow.rlvr.RLVRWorkflow"
    settings = {"reward_fn": "areal_stand_ins.length", "gconfig": config.gconfig, "tokenizer": "tokenizer"}
    validating = chat_workflow() if options.chat else rlvr
    with PPOTrainer(config, prompts(10, hopeless=[1]), prompts(2)) as trainer:
        if options.agent:
            trainer.train("areal_stand_ins.Agent", "areal_stand_ins.Agent")
        else:
            trainer.train(rlvr, validating, settings, settings, "areal_stand_ins.is_hopeful")


parser = argparse.ArgumentParser()
for flag in ("--controller", "--critic", "--chat", "--agent"):
    parser.add_argument(flag, action="store_true")
options, overrides = parser.parse_known_args()
areal_stand_ins.install()
save_model()
if options.controller:
    Path("sitecustomize.py").write_text("import areal_stand_ins; areal_stand_ins.install()")
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [os.getcwd(), os.path.dirname(__file__), os.getenv("PYTHONPATH", "")]
    )
    from areal.infra import LocalScheduler

    LocalScheduler.__init__ = partialmethod(LocalScheduler.__init__, [0, 1, 2], startup_timeout=300)
    LocalScheduler._wait_for_fork_ready = staticmethod(
        partial(LocalScheduler._wait_for_fork_ready, timeout=300)
    )
else:
    os.environ |= {"AREAL_SPMD_MODE": "1", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
with Engine({"/generate": generate}) as engine:
    os.environ["AREAL_LLM_SERVER_ADDRS"] = engine.address
    train(options, overrides)
Path("requests.json").write_text(json.dumps(engine.requests))
