"""A toy RL job with one planted fault, which needs no Ray, PyTorch or GPU. The how-to pages in docs/ use it.

otel-rl-trace run -- python faulty_job.py crash|slow|reward|leak|gpu
"""

import argparse
import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import otel_rl_trace as rl

STEPS = 12
PROMPTS = 4
GROUP_SIZE = 4
GIB = 2**30


class OutOfMemoryError(RuntimeError):
    """Stands in for torch's, with the same words."""


def score(sample, completion):
    return float(completion == sample["answer"])


def rollout(sample, score=score, token_s=0.00005):
    draw = random.Random(sample["uid"])
    tokens = draw.randint(20, 60)
    with rl.trace_span(sample, "rollout"):
        with rl.trace_span(None, "generate", output_tokens=tokens):
            time.sleep(tokens * token_s)
            completion = draw.choice([sample["answer"], "42"])
        prompt = {"role": "user", "content": sample["prompt"]}
        rl.trace_transcript(sample, [prompt, {"role": "assistant", "content": completion}])
        with rl.trace_span(None, "reward") as span:
            span.set(reward=score(sample, completion))


def samples_of(step):
    size = PROMPTS * GROUP_SIZE
    for uid in range(step * size, (step + 1) * size):
        group = uid // GROUP_SIZE
        question = {"prompt": f"{group + 2} + 3 =", "answer": str(group + 5)}
        yield {"task_name": "math", "uid": uid, "group_id": group, **question}


def train(update=lambda step, span: time.sleep(0.01), roll_out=lambda samples: map(rollout, samples)):
    for step in range(STEPS):
        with rl.trace_step(step):
            list(roll_out(samples_of(step)))
            with rl.trace_span(None, "train.update") as span:
                update(step, span)


def learner(driver):
    learning_rates = [1e-6] * 5
    while True:
        step = driver.recv()
        with rl.trace_span(None, "learner.update", train_step=step):
            driver.send(learning_rates[step])


def crash():
    """The learner's process fails, and the driver then fails because it has gone."""
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=learner, args=[theirs], name="learner").start()
    theirs.close()

    def update(step, span):
        ours.send(step)
        ours.recv()

    train(update)


def slow():
    """The verifier takes very long over a few answers, and their steps wait."""

    def verify(sample, completion):
        time.sleep({37: 1.8, 120: 1.3}.get(sample["uid"], 0.005))
        return score(sample, completion)

    with ThreadPoolExecutor(PROMPTS * GROUP_SIZE) as pool:
        train(roll_out=partial(pool.map, partial(rollout, score=verify, token_s=0.002)))


def reward():
    """Rollouts run in a thread, where the verifier cannot set a signal's handler."""

    def verify(sample, completion):
        try:
            signal.signal(signal.SIGALRM, signal.default_int_handler)  # for a time limit
            return score(sample, completion)
        except Exception:
            return 0.0

    with ThreadPoolExecutor(1) as pool:
        train(roll_out=partial(pool.map, partial(rollout, score=verify)))


def leak():
    """Every batch is kept. The last step stands in for the kernel, which kills with SIGKILL."""
    batches = []

    def update(step, span):
        batches.append(b"x" * 25_000_000)
        time.sleep(0.15)
        if step == STEPS - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    train(update)


def gpu():
    """There is no GPU: the count of memory and the error stand in for torch's."""

    def update(step, span):
        allocated_gib = 22 + 5 * step
        if step == STEPS - 1:
            raise OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB of "
                "which 1.00 GiB is free. Including non-PyTorch memory, this process has 78.15 GiB memory in "
                f"use. Of the allocated memory {allocated_gib}.00 GiB is allocated by PyTorch, and 100.00 "
                "MiB is reserved by PyTorch but unallocated."
            )
        span.set_attribute("rl.gpu.allocated_bytes", allocated_gib * GIB)

    train(update)


if __name__ == "__main__":
    faults = {job.__name__: job for job in (crash, slow, reward, leak, gpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=faults)
    faults[parser.parse_args().fault]()
