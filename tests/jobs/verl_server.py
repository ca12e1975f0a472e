"""Stands in for vLLM's server. It imports neither torch nor verl, which take seconds in each process."""

import asyncio
import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer

END = "<|im_end|>"


class Server:
    """Calls the tool that the prompt spells out, then repeats its answer, or every other time gives up.

    To a prompt with `ramble` it answers at length. With `slow`, its first answer lasts until it is aborted.
    """

    def __init__(self, model):
        self.tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
        self.answers = Counter()
        self.running = asyncio.Event()
        self.running.set()
        self.aborts = 0

    async def generate(self, prompt_ids, **unused):
        await self.running.wait()
        version = self.version
        text = self.tokenizer.decode(prompt_ids, skip_special_tokens=False)
        *_, last, begun = text.split("<|im_start|>")
        role, said = last.removesuffix(f"{END}\n").split("\n", 1)
        begun = begun.removeprefix("assistant\n")
        stop_reason = "completed"
        if role == "user" and "slow" in said and not begun:
            aborts = self.aborts
            while self.aborts == aborts:
                await asyncio.sleep(0.02)
            answer = "Well. "
            stop_reason = "aborted"
        elif role == "user":
            answer = f"<tool_call>{said}</tool_call>{END}"
        elif "ramble" in text:
            answer = "and so on " * 200
        else:
            self.answers[text] += 1
            answer = (f"It is {said}" if self.answers[text] % 2 else "No idea") + END
        tokens = self.tokenizer.encode(answer).ids
        with Path(os.environ["VERL_JOB_FOLDER"], "tokens.jsonl").open("a") as file:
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
        self.running.clear()
        self.aborts += 1

    async def resume_generation(self):
        self.running.set()

    async def sleep(self):
        pass

    wake_up = release_kv_cache = resume_kv_cache = sleep
