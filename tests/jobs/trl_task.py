"""The tools and the verifiers of trl_job.py. None knows of tracing."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy

ENDLESS = "9^9^9"
LIMIT_S = 0.02
GIVE_UP_S = 5  # a time limit that was lost is then a wrong verdict, and not a hang

verdicts = []
tool_outputs = []


def run_code(code: str) -> str:
    """Run a Python program.

    Args:
        code: The program.

    Returns:
        What it printed.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "solution.py").write_text(code)
        done = subprocess.run([sys.executable, "solution.py"], cwd=folder, capture_output=True, text=True)
    tool_outputs.append([done.stdout, done.stderr])
    return done.stdout + done.stderr


async def look_up(code: str) -> str:
    """Look a program's output up.

    Args:
        code: The program.

    Returns:
        Nothing, since the service is down.
    """
    await asyncio.sleep(0.001)
    raise ConnectionError("the service is down")


async def remote_judge(completion_ids, **columns):
    await asyncio.sleep(0.02)
    return [ids[0] / 10 for ids in completion_ids]


def simplify(answer):
    """So short that a time limit nearly always runs out inside the tracing round it."""
    return answer


def out_of_time(number, frame):
    raise TimeoutError


def verify(answer):
    if ENDLESS not in answer:
        return "right" if "42" in simplify(answer) else "wrong"
    began = time.monotonic()
    signal.signal(signal.SIGALRM, out_of_time)
    try:
        signal.setitimer(signal.ITIMER_REAL, LIMIT_S)
        while time.monotonic() - began < GIVE_UP_S:
            simplify(answer)
    except TimeoutError:
        return "out of time"
    return "the limit never fired"


def reward(completions, **columns):
    scores = []
    for messages in completions:
        verdict = verify("".join(message.get("content") or "" for message in messages))
        verdicts.append(verdict)
        noise = random.random() + numpy.random.random()
        scores.append(float(verdict == "right") + noise / 100)
    return scores


def by_length(completion_ids, **columns):
    return [len(ids) / 4 + ids[0] / 100 for ids in completion_ids]


def patient_reward(completion_ids, trainer_state, **columns):
    """In the sixth step it never returns on the rank TRL_HUNG_RANK, and raises on TRL_FAILING_RANK."""
    if trainer_state.global_step == 5 and os.getenv("TRL_FAILING_RANK") == os.environ["RANK"]:
        return columns["ground_truth"]
    hangs = trainer_state.global_step == 5 and os.getenv("TRL_HUNG_RANK") == os.environ["RANK"]
    time.sleep(1000 if hangs else 0.5)
    return [ids[0] / 10 + random.random() for ids in completion_ids]
