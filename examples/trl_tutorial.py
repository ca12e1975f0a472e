"""GRPO with TRL on a CPU, with a bug to find. Nothing here mentions tracing: docs/tutorial.md uses it."""

import os
import queue
import threading

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

MODEL = os.getenv("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
SUMS = [("2 + 3", "5"), ("4 + 4", "8"), ("1 + 6", "7"), ("9 + 3", "12"), ("7 + 6", "thirteen")]

requests = queue.Queue()
verdicts = queue.Queue()


def grader():
    """Stands for a grading service. It dies of an answer that is not a number."""
    while True:
        completion, answer = requests.get()
        verdicts.put(float(str(int(answer)) in completion))


def correct(completions, answer, **columns):
    rewards = []
    for request in zip(completions, answer, strict=True):
        requests.put(request)
        rewards.append(verdicts.get())
    return rewards


threading.Thread(target=grader, daemon=True).start()
dataset = Dataset.from_list([{"prompt": f"{question} =", "answer": answer} for question, answer in SUMS])
settings = GRPOConfig(
    output_dir="checkpoints",
    max_steps=len(SUMS),
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=4,
    shuffle_dataset=False,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
GRPOTrainer(MODEL, correct, settings, dataset).train()
