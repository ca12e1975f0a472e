"""Real verl on a CPU. It never imports otel_rl_trace, and writes all that it computed to outputs.json.

verl's own: the v1 trainer's loop, both agent-loop workers, the tool loop, the router, the transfer queue and
the weight-sync manager. Stand-ins, for what needs a GPU: the engine, the optimiser and the weight transport.
"""

import asyncio
import json
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import ray
import transfer_queue as tq
import verl
from hydra import compose, initialize_config_dir
from transformers import AutoTokenizer
from verl.checkpoint_engine.base import CheckpointEngineManager, CheckpointEngineRegistry
from verl.experimental.agent_loop import AgentLoopManager
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.workers.config import CheckpointEngineConfig
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import RolloutReplica, TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

MODEL, WORK = sys.argv[1], Path(sys.argv[2])


@ray.remote
class Engine(GlobalRequestLoadBalancer):
    """Calls the tool that the prompt spells out, then repeats its answer. It routes and scores too."""

    def __init__(self, model):
        super().__init__({"engine": ray.get_runtime_context().current_actor})
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.version, self.calls, self.tokens = None, [], Counter()

    async def generate(self, prompt_ids, **unused):
        *_, (role, said), _ = (
            turn.removesuffix("<|im_end|>\n").split("\n", 1)
            for turn in self.tokenizer.decode(prompt_ids).split("<|im_start|>")[1:]
        )
        text = f"<tool_call>{said}</tool_call>" if role == "user" else f"v{self.version} says {said}"
        tokens = self.tokenizer.encode(text + "<|im_end|>")
        self.tokens.update(input=len(prompt_ids), output=len(tokens))
        extra = {"global_steps": self.version}
        return TokenOutput(
            token_ids=tokens, log_probs=[-0.5] * len(tokens), stop_reason="completed", extra_fields=extra
        )

    async def compute_score(self, data):
        said = self.tokenizer.decode(data.batch["responses"][0])
        return {"reward_score": float("Error" not in said and "Unknown" not in said), "reward_extra_info": {}}

    async def update_weights(self, global_steps=None, mode=None):
        if global_steps == 99:
            raise RuntimeError("the link is down")
        self.version = global_steps

    async def execute_checkpoint_engine(self, method):
        self.calls.append(method)

    async def abort_all_requests(self, reject_request):
        self.calls.append("abort")

    async def release_kv_cache(self):
        self.calls.append("release")

    async def resume_kv_cache(self):
        self.calls.append("resume")

    async def resume_generation(self):
        self.calls.append("generate")

    async def sleep(self):
        self.calls.append("sleep")

    async def told(self):
        return {"calls": self.calls, "tokens": dict(self.tokens)}


class Replica(RolloutReplica):
    def __init__(self, engine):
        self.servers = self.workers = [engine]

    async def launch_servers(self):
        raise NotImplementedError


@CheckpointEngineRegistry.register("loopback")
class Transport:
    @classmethod
    def build_topology(cls, trainers, engines, metadata):
        return {}, {}


class Optimiser:
    """The trainer's worker group. It keeps each batch that it is given."""

    world_size = 1

    def __init__(self, engine):
        self.engine, self.batches, self._dispatch_info = engine, [], {"actor": [0]}

    def update_actor(self, batch):
        fields = ["responses", "response_mask", "rm_scores", "advantages"]
        data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=fields)
        self.batches.append(sorted([data[name][i].tolist() for name in fields] for i in range(len(batch))))
        return {"metrics": {"mfu": [0.0]}}

    def update_weights(self, global_steps, mode):
        return [self.engine.update_weights.remote(global_steps, mode)]

    def execute_checkpoint_engine(self, method):
        return [self.engine.execute_checkpoint_engine.remote(name) for name in method]


class Trainer(PPOTrainerSync):
    def _setup(self):
        self._init_tokenizer()
        self._init_dataloader()
        self._init_dump_executor()
        self.global_steps, self.actor_rollout_wg = 0, optimiser
        self.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: 1)
        self.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=[engine])
        self.checkpoint_manager = weight_sync("naive")


def weight_sync(backend):
    return CheckpointEngineManager(CheckpointEngineConfig(backend=backend), optimiser, [Replica(engine)])


def asking(tool, **arguments):
    return [{"role": "user", "content": json.dumps({"name": tool, "arguments": arguments})}]


def make_config():
    prompts = [asking("divide", a=a, b=b) for a, b in ((8, 2), (1, 0), (9, 3), (6, 2))]
    rows = [{"prompt": p, "data_source": "sums", "extra_info": {"index": i}} for i, p in enumerate(prompts)]
    pandas.DataFrame(rows).to_parquet(WORK / "data.parquet")
    rollout = {
        "name": "vllm",
        "n": 2,
        "calculate_log_probs": True,
        "agent.num_workers": 1,
        "agent.default_agent_loop": "tool_agent",
        "multi_turn.enable": True,
        "multi_turn.function_tool_path": Path(__file__).with_name("verl_tools.py"),
    }
    settings = {f"actor_rollout_ref.rollout.{key}": value for key, value in rollout.items()} | {
        "actor_rollout_ref.model.path": MODEL,
        "actor_rollout_ref.actor.ppo_mini_batch_size": 2,
        "algorithm.adv_estimator": "grpo",
        "algorithm.rollout_correction.bypass_mode": True,
        "data.train_files": WORK / "data.parquet",
        "data.val_files": WORK / "data.parquet",
        "data.train_batch_size": 2,
        "data.shuffle": False,
        "data.filter_overlong_prompts": False,
        "data.dataloader_num_workers": 0,
        "trainer.total_epochs": 1,
        "trainer.val_before_train": False,
        "trainer.logger": "[console]",
        "transfer_queue.enable": True,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    }
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        return compose("ppo_trainer", [f"{key}={value}" for key, value in settings.items()])


def classic_batch():
    prompts = np.empty(3, dtype=object)
    prompts[:] = [asking("divide", a=4, b=2), asking("a_secret"), asking("wait_for", file="release")]
    columns = {"raw_prompt": prompts, "index": np.arange(3), "uid": np.array([*"abc"], dtype=object)}
    columns["data_source"] = np.array(["classic"] * 3, dtype=object)
    return verl.DataProto(non_tensor_batch=columns, meta_info={"global_steps": 5}).repeat(2)


async def sync_from_a_coroutine(manager):
    pending = manager.update_weights(4)
    assert asyncio.iscoroutine(pending), "update_weights blocked the event loop"
    return await pending


ray.init(runtime_env={"py_executable": sys.executable, "env_vars": {"VERL_JOB_FOLDER": str(WORK)}})
config = make_config()
engine = Engine.remote(MODEL)
optimiser, client = Optimiser(engine), LLMServerClient(config, engine)
classic = AgentLoopManager.create(config, client, None, [engine])
tq.init(config.transfer_queue)
try:
    manager = AgentLoopManagerTQ.create(config, client, None, [engine])
    trainer = Trainer(config)
    trainer.init()
    trainer.fit(manager)
finally:
    tq.close()

separate = weight_sync("loopback")
outputs = {"v1": optimiser.batches, "syncs": [separate.update_weights(3)]}
try:
    separate.update_weights(99)
except RuntimeError as error:
    outputs["syncs"].append(str(error.cause))
outputs["syncs"].append(asyncio.run(sync_from_a_coroutine(separate)))

done = classic.generate_sequences(classic_batch())
outputs["classic"] = {name: tensor.tolist() for name, tensor in done.batch.items()}
(WORK / "outputs.json").write_text(json.dumps(outputs | ray.get(engine.told.remote())))
