"""TRL on a CPU, with a one-layer random model: `trl_job.py FILE SCENARIO...` writes all that it can observe.

One word of the vocabulary is a whole tool call, so the model makes such calls by chance.
"""

import copy
import hashlib
import json
import os
import pickle
import random
import sys
import tempfile
from contextlib import ExitStack

import numpy
import torch
import trl_task
import trl_vllm
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.chat_template_utils import qwen3_chat_template

STEPS = int(os.getenv("TRL_STEPS", "3"))
CALL = {"name": "run_code", "arguments": {"code": "print(6 * 7)"}}
TOOL_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
ASYNC_CALL = TOOL_CALL.replace("run_code", "look_up")
SPECIAL = ["<pad>", "<|im_end|>", "<|im_start|>"]
WORDS = ["<unk>", "assistant", "\n", "42", "7", trl_task.ENDLESS, TOOL_CALL, ASYNC_CALL]


def make_tokenizer():
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated")]
    )
    words.decoder = decoders.Fuse()
    words.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<|im_end|>", chat_template=qwen3_chat_template
    )


def digest(data):
    return hashlib.sha256(data).hexdigest()


def weights(model):
    return digest(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))


def dataset(rows):
    prompts = [[{"role": "user", "content": "7 " * length}] for length in range(1, rows + 1)]
    return Dataset.from_dict({"prompt": prompts, "task": ["odd", "even"] * (rows // 2)})


def shortness(completion_ids, task, **columns):
    """It applies to one task alone."""
    return [1 / len(ids) if name == "odd" else None for ids, name in zip(completion_ids, task, strict=True)]


def with_tools(model, tokenizer, common, stack):
    # A call counts only as a message's last word.
    bias = [[tokenizer.convert_tokens_to_ids([call, "<|im_end|>"]), 50.0] for call in (TOOL_CALL, ASYNC_CALL)]
    settings = GRPOConfig(
        **common,
        max_completion_length=64,
        max_tool_calling_iterations=2,
        generation_kwargs={"sequence_bias": bias},
        save_strategy="no",
    )
    tools = [trl_task.run_code, trl_task.look_up]
    return GRPOTrainer(model, trl_task.reward, settings, dataset(6), processing_class=tokenizer, tools=tools)


def with_everything(trainer, config, model, tokenizer, common, **more):
    """Two micro-batches a step, three reward functions, validation and a checkpoint."""
    settings = config(
        **common | {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4},
        **more,
        gradient_accumulation_steps=2,
        max_completion_length=4,
        reward_weights=[1.0, 0.5, 2.0],
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
    )
    rewards = [trl_task.reward, shortness, trl_task.remote_judge]
    return trainer(model, rewards, settings, dataset(6), dataset(2), processing_class=tokenizer)


def rloo(model, tokenizer, common, stack):
    # It loads a reference model from where the policy came from.
    model.config._name_or_path = stack.enter_context(tempfile.TemporaryDirectory())
    model.save_pretrained(model.config._name_or_path)
    return with_everything(RLOOTrainer, RLOOConfig, model, tokenizer, common)


def on_a_cluster(model, tokenizer, common, stack):
    settings = GRPOConfig(**common, max_completion_length=4, save_strategy="no")
    return GRPOTrainer(model, trl_task.patient_reward, settings, dataset(32), processing_class=tokenizer)


def with_a_server(model, tokenizer, common, stack):
    url = stack.enter_context(trl_vllm.server())
    server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
    return with_everything(GRPOTrainer, GRPOConfig, model, tokenizer, common, **server)


def asynchronous(model, tokenizer, common, stack):
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer

    url = stack.enter_context(trl_vllm.server_for_the_asynchronous_trainer())
    model.config._name_or_path = "tiny"
    own = {key: value for key, value in common.items() if key != "per_device_train_batch_size"}
    settings = AsyncGRPOConfig(**own, max_completion_length=4, vllm_server_base_url=url, save_strategy="no")
    return AsyncGRPOTrainer(model, trl_task.by_length, settings, dataset(32), processing_class=tokenizer)


def colocated(model, tokenizer, common, stack):
    """In a real vLLM, whose attention needs wider heads."""
    shape = {"hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, **shape))
    model.config._name_or_path = model.name_or_path = stack.enter_context(tempfile.TemporaryDirectory())
    model.save_pretrained(model.name_or_path)
    tokenizer.save_pretrained(model.name_or_path)
    from vllm.model_executor.layers import utils

    # On a CPU it would pack its weights, and could then load no new ones.
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: setattr(
        layer, "cpu_linear", torch.nn.functional.linear
    )
    # vLLM would make a TCP store, which listens on every address.
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    engine = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 128}
    settings = GRPOConfig(**common, **engine, max_completion_length=4, save_strategy="no")
    return GRPOTrainer(model, trl_task.by_length, settings, dataset(6), processing_class=tokenizer)


def preferences(model, tokenizer, common, stack):
    from trl import DPOConfig, DPOTrainer

    own = {key: value for key, value in common.items() if key != "num_generations"}
    pairs = Dataset.from_dict({"prompt": ["7 "] * 8, "chosen": ["42"] * 8, "rejected": ["7"] * 8})
    settings = DPOConfig(**own, save_strategy="no")
    return DPOTrainer(model, copy.deepcopy(model), settings, train_dataset=pairs, processing_class=tokenizer)


def train(scenario, stack):
    set_seed(0)
    trl_task.verdicts.clear()
    trl_task.tool_outputs.clear()
    tokenizer = make_tokenizer()
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, **shape))
    first_weights = weights(model)
    common = {
        "output_dir": stack.enter_context(tempfile.TemporaryDirectory()),
        "max_steps": STEPS,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = scenario(model, tokenizer, common, stack)
    trainer.train()
    logs = trainer.state.log_history
    results = {
        "steps": [
            {key: log.get(key) for key in ("loss", "grad_norm", "reward")} for log in logs if "loss" in log
        ],
        "first_weights": first_weights,
        "weights": weights(model),
        "verdicts": list(trl_task.verdicts),
        "tool_outputs": list(trl_task.tool_outputs),
        "random": digest(repr(random.getstate()).encode()),
        "numpy": digest(pickle.dumps(numpy.random.get_state())),
        "torch": digest(torch.get_rng_state().numpy().tobytes()),
    }
    return {"results": results, "logs": logs, "requests": trl_vllm.requests}


torch.set_num_threads(1)
if __name__ == "__main__":
    observed = {}
    for name in sys.argv[2:]:
        with ExitStack() as stack:
            observed[name] = train(globals()[name], stack)
    if os.getenv("RANK", "0") == "0":
        with open(sys.argv[1], "w") as file:
            json.dump(observed, file)
