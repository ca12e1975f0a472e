"""vLLM, DeepSpeed, the model and its tokenizer, for every process of the OpenRLHF job."""

import asyncio
import json
import os
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import wrapt
from stand_in_engine import completion
from stand_ins import Anything, log, stand_in


class Tokenizer:
    pad_token = "0"
    pad_token_id = 0

    @classmethod
    def from_pretrained(cls, *args, **kwargs):
        return cls()

    def __call__(self, text, **options):
        return {"input_ids": sys.modules["torch"].tensor([[int(word) for word in text.split()]])}

    def decode(self, tokens, **options):
        return " ".join(map(str, tokens))


class Rows(list):
    def select(self, numbers):
        return Rows(self[number] for number in numbers)


class Scalars(Anything):
    def add_scalar(self, name, value, step):
        log("logged.jsonl", step=step, **{name.removeprefix("train/").removeprefix("eval/"): value})

    def add_text(self, *args):
        pass

    def close(self):
        pass


class Llm:
    """vLLM's `AsyncLLMEngine`. It logs what it generates, with the count of the syncs that it has had."""

    output_processor = SimpleNamespace(get_num_unfinished_requests=lambda: 0)

    def __init__(self):
        self.seen = Counter()
        self.syncs = 0

    @classmethod
    def from_engine_args(cls, args):
        return cls()

    async def generate(self, prompt, sampling, request_id):
        prompt = tuple(prompt["prompt_token_ids"])
        self.seen[prompt] += 1
        tokens, is_cut = completion(prompt, sampling.max_tokens, self.seen[prompt])
        log("generated.jsonl", prompt=prompt, tokens=tokens, is_cut=is_cut, syncs=self.syncs)
        await asyncio.sleep(0.02)
        reason = "length" if is_cut else "stop"
        output = SimpleNamespace(token_ids=tokens, text=Tokenizer().decode(tokens), finish_reason=reason)
        yield SimpleNamespace(outputs=[output])

    async def collective_rpc(self, method, args):
        self.syncs += args[0] == "bias"

    async def accept(self, *args, **kwargs):
        pass

    is_sleeping = sleep = wake_up = pause_generation = resume_generation = accept


class Policy:
    """A policy rank, but for OpenRLHF's own `broadcast_to_vllm`."""

    @staticmethod
    def _get_current_node_ip():
        return "127.0.0.1"

    @staticmethod
    def _get_free_port():
        return 1  # not used: the ranks meet through a file

    def init_model_from_pretrained(self, strategy, pretrain, max_steps, vllm_engines):
        import torch
        from openrlhf.trainer.ray import ppo_actor

        meeting = f"file://{os.getcwd()}/ranks-{os.getppid()}"
        torch.distributed.init_process_group("gloo", meeting, rank=self._rank, world_size=self._world_size)
        self.strategy = strategy
        self.trainer = object.__new__(ppo_actor.ActorPPOTrainer)
        self.trainer.strategy = strategy
        self.trainer.actor = SimpleNamespace(model=SimpleNamespace(module=torch.nn.Linear(2, 2)))
        self.trainer.vllm_engines = vllm_engines
        self.trainer.use_cuda_ipc = strategy.args.train.colocate_all
        self.trainer._model_update_group = Anything
        ppo_actor.get_physical_gpu_id = os.getpid
        torch.cuda.synchronize = torch.cuda.current_stream = Anything
        torch.multiprocessing.reductions.reduce_tensor = torch.Tensor.tolist

    def forward(self, action_mask, **inputs):
        return action_mask * -0.5

    def append(self, experience):
        pass

    def fit(self, kl_ctl):
        return {"policy_loss": 0.25}

    def broadcast_to_vllm(self):
        self.trainer.broadcast_to_vllm()

    def save_checkpoint(self, tag, client_states, **options):
        pass

    def get_checkpoint_states(self):
        return {"episode": 0, "global_step": 10, "total_consumed_prompts": 20, "data_loader_state_dict": {}}

    def empty_cache(self):
        pass

    def save_model(self):
        pass


def _prepare_torch(torch):
    torch.default_generator.manual_seed(0)
    torch.compile = lambda function: function  # importing its compiler would double each process's cost


def _replace_policy(module):
    import ray

    module.PolicyModelActor = ray.remote(type("PolicyModelActor", (Policy, module.BaseModelActor), {}))


def install():
    datasets = {
        "Dataset": Rows,
        "load_dataset": lambda kind, data_files: Rows(json.loads(Path(data_files).read_text())),
        "concatenate_datasets": lambda every: every[0],
    }
    stand_in(
        {name: {} for name in ("deepspeed", "flash_attn", "peft", "pylatexenc", "openrlhf.utils.math_utils")}
        | {
            "datasets": datasets,
            "transformers": {"AutoTokenizer": Tokenizer},
            "torch.utils.tensorboard": {"SummaryWriter": Scalars},
            "vllm": {"__version__": "0.20", "AsyncLLMEngine": Llm, "SamplingParams": SimpleNamespace},
            "vllm.inputs": {"TokensPrompt": dict},
        }
    )
    wrapt.register_post_import_hook(_prepare_torch, "torch")
    wrapt.register_post_import_hook(_replace_policy, "openrlhf.trainer.ray.ppo_actor")
