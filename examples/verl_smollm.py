"""verl's agent loop on a CPU, with a real small model generating. Nothing here mentions tracing.

It needs verl, torch and transformers; `make tools` puts them in .tools/verl.

otel-rl-trace run -- python examples/verl_smollm.py [MODEL]
otel-rl-trace report traces
"""

import asyncio
import sys
from pathlib import Path

import numpy as np
import ray
import torch
import verl
from hydra import compose, initialize_config_dir
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.experimental.agent_loop import AgentLoopManager
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

QUESTIONS = {"What is the capital of France?": "Paris", "What is 2 + 2?": "4"}
SAMPLES_EACH = 2


@ray.remote
class Engine(GlobalRequestLoadBalancer):
    """Takes the place of vLLM. To save memory it is the router and the reward worker too."""

    def __init__(self, model):
        super().__init__({"engine": ray.get_runtime_context().current_actor})
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.turn = asyncio.Lock()

    async def generate(self, prompt_ids, **unused):
        prompt = torch.tensor([prompt_ids])
        async with self.turn:
            whole = await asyncio.to_thread(
                self.model.generate, prompt, max_new_tokens=12, do_sample=True, temperature=0.5
            )
        tokens = whole[0, len(prompt_ids) :].tolist()
        return TokenOutput(token_ids=tokens, stop_reason="completed", extra_fields={"global_steps": 0})

    async def compute_score(self, data):
        said = self.tokenizer.decode(data.batch["responses"][0])
        return {"reward_score": float(data.non_tensor_batch["answer"][0] in said), "reward_extra_info": {}}


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    overrides = [
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.rollout.name=vllm",
        "actor_rollout_ref.rollout.agent.num_workers=1",
    ]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        config = compose("ppo_trainer", overrides)
    ray.init(runtime_env={"py_executable": sys.executable})
    engine = Engine.remote(model)
    manager = AgentLoopManager.create(config, LLMServerClient(config, engine), None, [engine])

    prompts = np.empty(len(QUESTIONS), dtype=object)
    prompts[:] = [[{"role": "user", "content": question}] for question in QUESTIONS]
    columns = {
        "raw_prompt": prompts,
        "answer": np.array([*QUESTIONS.values()], dtype=object),
        "index": np.arange(len(QUESTIONS)),
        "data_source": np.array(["trivia"] * len(QUESTIONS), dtype=object),
    }
    batch = verl.DataProto(non_tensor_batch=columns, meta_info={"global_steps": 1}).repeat(SAMPLES_EACH)
    done = manager.generate_sequences(batch).batch
    tokenizer = AutoTokenizer.from_pretrained(model)
    for response, scores in zip(done["responses"], done["rm_scores"], strict=True):
        print(f"reward {scores.sum():.0f}: {tokenizer.decode(response, skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
