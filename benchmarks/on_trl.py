"""What tracing adds to a whole GRPO step of TRL, with SmolLM2-135M. Run it with .tools/trl/bin/python."""

import time
from pathlib import Path

from datasets import Dataset
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer

import otel_rl_trace as rl
from measure import SCRATCH, compare, configure

MODEL = Path(__file__).parents[1] / ".tools" / "smollm"


def length(completions, **columns):
    return [float(len(completion)) for completion in completions]


settings = GRPOConfig(
    output_dir=SCRATCH.name,
    max_steps=1,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=16,
    learning_rate=0,  # so that every round generates the same
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    save_strategy="no",
    logging_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
prompts = Dataset.from_dict({"prompt": ["The sum of 2 and 3 is", "The capital of France is"]})
trainer = GRPOTrainer(str(MODEL), length, settings, prompts)


def step():
    set_seed(0)
    began = time.perf_counter()
    trainer.train()
    return time.perf_counter() - began


def traced():
    configure()
    took_s = step()
    assert rl.trace_stats()["events_written"] > 16
    rl.reset_trace_for_test()
    return took_s


step()
compare({"a step of 8 completions of 16 tokens": step, "traced": traced}, rounds=15, unit=("s", 1))
