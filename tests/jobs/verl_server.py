"""Stands in for vLLM's server. It imports neither torch nor verl, which take seconds in each process."""

import asyncio
import json
import os
import zlib
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer

FOLDER = Path(os.environ["VERL_JOB_FOLDER"])
END = "<|im_end|>"


class Server:
    """Calls the tool that the prompt spells out, then repeats its answer, or every other time gives up.

    To a prompt with `ramble` it answers at length. With `slow`, version 0 goes on until it is aborted.
    """

    def __init__(self, model):
        self.tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
        self.state = "running"
        self.aborts = 0

    async def generate(self, prompt_ids, **unused):
        while self.state == "paused":
            await asyncio.sleep(0.02)
        version = self.version
        text = self.tokenizer.decode(prompt_ids, skip_special_tokens=False)
        role, said = text.split("<|im_start|>")[-2].removesuffix(f"{END}\n").split("\n", 1)
        stop_reason = "completed"
        if self.state == "rejecting" or ("slow" in said and version == 0):
            aborts = self.aborts
            while self.aborts == aborts and self.state == "running":
                await asyncio.sleep(0.02)
            answer = "Well."
            stop_reason = "aborted"
        elif role == "user":
            answer = f"<tool_call>{said}</tool_call>{END}"
        elif "ramble" in text:
            answer = "and so on " * 200
        elif times_asked(text.replace("Well.", "")) % 2:
            answer = f"It is {said}{END}"
        else:
            answer = f"No idea{END}"
        tokens = self.tokenizer.encode(answer).ids
        with (FOLDER / "tokens.jsonl").open("a") as file:
            print(json.dumps({"input": len(prompt_ids), "output": len(tokens)}), file=file)
        return SimpleNamespace(
            token_ids=tokens,
            log_probs=[self.log_probs[token % len(self.log_probs)] for token in tokens],
            stop_reason=stop_reason,
            extra_fields={"global_steps": version},
            routed_experts=None,
            num_preempted=0,
        )

    async def load(self, version, log_probs):
        if version is not None:
            self.version = version
        self.log_probs = log_probs

    async def abort_all_requests(self, reject_request=False):
        self.state = "rejecting" if reject_request else "paused"
        self.aborts += 1

    async def resume_generation(self):
        self.state = "running"

    async def sleep(self):
        pass

    wake_up = release_kv_cache = resume_kv_cache = sleep


def times_asked(text):
    """Of any replica."""
    with (FOLDER / f"asked-{zlib.crc32(text.encode())}").open("ab", buffering=0) as file:
        file.write(b".")
        return file.tell()
