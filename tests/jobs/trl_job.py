"""TRL's GRPOTrainer on a CPU, with a one-layer random model. It writes all that it can observe to a file.

One word of the vocabulary is a whole tool call, so the model makes such calls by chance.
"""

import hashlib
import json
import pickle
import random
import sys
import tempfile

import numpy
import torch
import trl_task
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

STEPS = 3
CALL = {"name": "run_code", "arguments": {"code": "print(6 * 7)"}}
TOOL_CALL = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
SPECIAL = ["<pad>", "<|im_end|>", "<|im_start|>"]
WORDS = ["<unk>", "assistant", "\n", "42", "7", trl_task.ENDLESS, TOOL_CALL]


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


torch.set_num_threads(1)
set_seed(0)
tokenizer = make_tokenizer()
shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, **shape))


def weights():
    return digest(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))


first_weights = weights()
prompts = [[{"role": "user", "content": "7 " * length}] for length in range(1, 7)]
with tempfile.TemporaryDirectory() as scratch:
    settings = GRPOConfig(
        scratch,
        max_steps=STEPS,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=32,
        max_tool_calling_iterations=1,
        # A call counts only as a message's last word.
        generation_kwargs={
            "sequence_bias": [[tokenizer.convert_tokens_to_ids([TOOL_CALL, "<|im_end|>"]), 50.0]]
        },
        learning_rate=1e-2,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model,
        trl_task.reward,
        settings,
        Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        tools=[trl_task.run_code],
    )
    trainer.train()

logged = [entry for entry in trainer.state.log_history if "loss" in entry]
observed = {
    "steps": [{key: entry[key] for key in ("loss", "grad_norm", "reward")} for entry in logged],
    "first_weights": first_weights,
    "weights": weights(),
    "verdicts": trl_task.verdicts,
    "tool_outputs": trl_task.tool_outputs,
    "random": digest(repr(random.getstate()).encode()),
    "numpy": digest(pickle.dumps(numpy.random.get_state())),
    "torch": digest(torch.get_rng_state().numpy().tobytes()),
}
with open(sys.argv[1], "w") as file:
    json.dump(observed, file)
