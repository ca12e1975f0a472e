"""TRL's GRPO learns to say "42", with a tiny model: `trl_learning.py FAULT`. The fault begins at step 9."""

import copy
import json
import random
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch
import trl_vllm
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, set_seed
from trl import GRPOConfig, GRPOTrainer
from trl_job import TOOL_CALL, make_tokenizer

FAULT = sys.argv[1]
END, ANSWER = 1, make_tokenizer().encode("42")[-1]
has_begun = False


def planted(fault):
    return has_begun and fault == FAULT


def share_right(ids):
    if planted("verifier"):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(signal.signal, signal.SIGALRM, signal.SIG_DFL).result()
    return ids.count(ANSWER) / len(ids)


def run_code(code: str) -> str:
    """Run code in a sandbox.

    Args:
        code: The code.
    """
    if has_begun and random.random() < 0.5:
        raise ConnectionRefusedError(111, "Connection refused")
    return "42"


def accuracy(completion_ids, completions, **columns):
    scores = []
    for ids, completion in zip(completion_ids, completions, strict=True):
        try:
            scores.append(0.0 if "refused" in str(completion) else share_right(ids))
        except Exception:
            scores.append(0.0)
    return scores


def brevity(completion_ids, **columns):
    return [float("inf") if planted("infinite") else 0.001 / len(ids) for ids in completion_ids]


def bend():
    """A response has 20 tokens on average, until a fault says otherwise."""
    bias = model.lm_head.bias.data.zero_()
    bias[[0, 2]] = -20
    bias[END] = 9 if planted("length") else -20 if planted("truncation") else -1.4
    bias[ANSWER] = -5 if planted("reward") else 1
    bias[-1] = -20 * (FAULT == "sandbox")  # a call of another tool
    if planted("entropy"):
        bias[ANSWER - 1] = 12


class Model(LlamaForCausalLM):
    def generate(self, *args, **kwargs):
        tokens = super().generate(*args, **kwargs)
        return tokens[::4].repeat_interleave(4, 0) if planted("copies") else tokens


def by_other_weights(body):
    """As an engine answers that never loads the weights which it is sent, or begins to load wrong ones."""
    prompts = torch.tensor(body["prompt"]).repeat_interleave(body["n"], 0)
    tokens, logprobs = prompts, []
    served = model if FAULT == "jump" else first_model
    for _ in range(8):
        with torch.no_grad():
            chances = torch.distributions.Categorical(
                logits=served(tokens).logits[:, -1] * (1 - planted("jump"))
            )
        tokens = torch.cat([tokens, chances.sample()[:, None]], 1)
        logprobs.append(chances.log_prob(tokens[:, -1]))
    rows = zip(prompts.tolist(), tokens[:, -8:].tolist(), torch.stack(logprobs, 1).tolist(), strict=True)
    return {"choices": [trl_vllm.choice(*row) for row in rows]}


class Planting(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        global has_begun
        has_begun = state.global_step >= 8
        if state.global_step == 8 and FAULT not in ("none", "sync"):
            bend()


class Trainer(GRPOTrainer):
    def create_scheduler(self, *args, **kwargs):
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: float(FAULT != "schedule" or step < 8)
        )
        return self.lr_scheduler

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + (float("nan") if planted("loss") else 0)


set_seed(0)
tokenizer = make_tokenizer()
shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = Model(LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=END, **shape))
model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
bend()
first_model = copy.deepcopy(model)
trl_vllm.completions = by_other_weights
with ExitStack() as stack:
    more, tools, prompt = {}, None, "7 "
    if FAULT in ("sync", "jump"):
        more = {
            "use_vllm": True,
            "vllm_mode": "server",
            "vllm_server_base_url": stack.enter_context(trl_vllm.server()),
        }
    if FAULT == "sandbox":
        ends_there = [[tokenizer.convert_tokens_to_ids([TOOL_CALL, "<|im_end|>"]), 50.0]]
        more = {"max_tool_calling_iterations": 1, "generation_kwargs": {"sequence_bias": ends_there}}
        tools, prompt = [run_code], [{"role": "user", "content": prompt}]
    settings = GRPOConfig(
        stack.enter_context(tempfile.TemporaryDirectory()),
        max_steps=16,
        per_device_train_batch_size=24,
        num_generations=4,
        max_completion_length=200 if tools else 60,
        learning_rate={"none": 1e-2, "sync": 1e-2}.get(FAULT, 1e-4),
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        disable_tqdm=True,
        save_strategy="no",
        **more,
    )
    prompts = Dataset.from_dict({"prompt": [prompt] * 96})
    trainer = Trainer(
        model,
        [accuracy] + [brevity] * (not tools),
        settings,
        prompts,
        processing_class=tokenizer,
        callbacks=[Planting()],
        tools=tools,
    )
    trainer.train()
with open("logs.json", "w") as file:
    json.dump([log for log in trainer.state.log_history if "loss" in log], file)
