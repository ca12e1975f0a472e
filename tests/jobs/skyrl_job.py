"""SkyRL's trainer, generator, inference client and dispatcher in one process, with no Ray cluster.

The arguments are SkyRL's own overrides. The policy is one rank with no model, called where Ray would be.
"""

# ruff: noqa: E402
import os
import typing

import typing_extensions

typing.TypedDict = typing_extensions.TypedDict  # all that SkyRL needs of Python 3.12, through pydantic
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a stray call would start a cluster

import asyncio
import json
import sys
from collections import defaultdict
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import ray.util.metrics
import skyrl_gym
import stand_ins
import torch
from skyrl.backends.skyrl_train.distributed.dispatch import ActorInfo, MeshRank, WorkerOutput
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.backends.skyrl_train.weight_sync.control_plane import SkyrlWeightSyncClient
from skyrl.backends.skyrl_train.workers.worker import Worker
from skyrl.backends.skyrl_train.workers.worker_dispatch import WorkerDispatch
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.dataset import PromptDataset
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer
from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.tracking import Tracking
from skyrl_gym.envs.base_text_env import BaseTextEnv
from skyrl_gym.tools.core import ToolGroup, tool
from stand_in_engine import Engine, completion

SETTINGS = """
    trainer.train_batch_size=2 trainer.policy_mini_batch_size=2 trainer.epochs=1 trainer.eval_interval=2
    trainer.ckpt_interval=2 trainer.hf_save_interval=3 trainer.ckpt_path=ckpt trainer.export_path=export
    trainer.resume_mode=none trainer.enable_ray_gpu_monitor=false trainer.algorithm.use_kl_loss=false
    trainer.placement.colocate_all=false trainer.placement.colocate_policy_ref=false
    data.dataloader.num_workers=0 environment.env_class=count generator.n_samples_per_prompt=4
    generator.eval_n_samples_per_prompt=2 generator.max_turns=2 generator.sampling_params.logprobs=1
    generator.sampling_params.max_generate_length=5 generator.eval_sampling_params.max_generate_length=5
    generator.inference_engine.enable_ray_prometheus_stats=false
"""


class Tools(ToolGroup):
    @tool
    def count(self, text):
        return len(text.split())


class Count(BaseTextEnv):
    """It scores a completion by its length, which a tool finds."""

    def __init__(self, env_config, extras):
        super().__init__()
        self.init_tool_groups([Tools("tools")])
        self.extras = extras

    def step(self, action):
        self.turns += 1
        words = self._execute_tool("tools", "count", [action])
        reward = 0.0 if self.extras["is_hopeless"] else words / 16
        done = self.turns == self.extras["max_turns"]
        replies = [] if done else [{"role": "user", "content": str(30 + words)}]
        return {"observations": replies, "reward": reward, "done": done, "metadata": {}}


class OwnGenerator(SkyRLGymGenerator):
    async def agent_loop(self, *args, trajectory_id, **kwargs):
        output = await super().agent_loop(*args, trajectory_id=trajectory_id, **kwargs)
        output.step_outputs[-1].reward[-1] += 1
        return output


class Policy(Worker):
    """Its weight sync is SkyRL's, down to the transport, which sends the requests and no weights."""

    def __init__(self, config, client):
        self.cfg = config.trainer
        self.client = client
        self.control = SkyrlWeightSyncClient(client.server_urls)
        self._weight_sync_engine = SimpleNamespace(
            send_weights=lambda: self.control.update_weights({}),
            skyrl_handles_prefix_cache_reset=True,
            skyrl_force_disable_expandable_segments=False,
            skyrl_empty_cache_after_send=False,
        )

    def broadcast_to_inference_engines(self, client, config, model_id):
        asyncio.run(self._sync_weights_to_inference_engines(self.client, config))

    def forward(self, data, **options):
        row = {"logprobs": [-0.5] * data.metadata["response_length"]}
        return WorkerOutput(loss_fn_outputs=[row] * len(data))

    def forward_backward(self, data, **options):
        advantage = float(data["advantages"].abs().sum())
        return WorkerOutput(metrics={"advantage": advantage, "policy_loss": advantage / 7})


class Ranks:
    """In place of the group of Ray actors."""

    def __init__(self, policy):
        self.policy = policy
        methods = {
            name: SimpleNamespace(remote=getattr(policy, name)) for name in ("forward", "forward_backward")
        }
        self.actor_infos = [ActorInfo(SimpleNamespace(**methods), MeshRank(0, 0, 0, 0, 1, 1, 1))]

    def async_run_ray_method(self, dispatch, method, *args, **kwargs):
        if method in vars(Policy):
            return [getattr(self.policy, method)(*args, **kwargs)]
        return [] if method == "get_ray_node_id" else [None]

    def get_dp_size(self):
        return 1

    def offload_to_cpu(self, **parts):
        pass

    backload_to_gpu = offload_to_cpu


class Prompts(PromptDataset):
    def __init__(self, count, hopeless=()):
        self.prompt_key = "prompt"
        self.env_class_key = "env_class"
        self.count = count
        self.hopeless = hopeless

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        extras = {"data_source": ("even", "odd")[number % 2], "is_hopeless": number in self.hopeless}
        return [{"role": "user", "content": f"{self.count} {30 + number}"}], None, extras, str(number)


class Logged(Tracking):
    def log(self, data, step, commit=False):
        stand_ins.log("logged.jsonl", step=step, **data)
        super().log(data, step, commit)


def generate(body):
    """vLLM's token route."""
    prompt = tuple(body["token_ids"])
    tokens, is_cut = completion(prompt, body["sampling_params"]["max_tokens"], next(seeds[prompt]))
    stand_ins.log("generated.jsonl", prompt=prompt, tokens=tokens, is_cut=is_cut)
    logprobs = {"content": [{"logprob": -0.5}] * len(tokens)}
    reason = "length" if is_cut else "stop"
    return {"choices": [{"token_ids": tokens, "logprobs": logprobs, "finish_reason": reason}]}


async def train(engine):
    config = SkyRLTrainConfig.from_cli_overrides([*SETTINGS.split(), *sys.argv[1:]])
    tokenizer = stand_ins.tokenizer()
    client = RemoteInferenceClient(engine.url, [engine.url], 1, tokenizer=tokenizer)
    make = OwnGenerator if config.generator.step_wise_trajectories else SkyRLGymGenerator
    generator = make(config.generator, config.environment.skyrl_gym, client, tokenizer)
    algorithm = config.trainer.algorithm
    prompts = Prompts(6)
    if algorithm.dynamic_sampling.type or algorithm.zero_variance_filter:
        prompts = Prompts(8, hopeless=[3])  # among the first that it draws
    kind = FullyAsyncRayPPOTrainer if config.trainer.fully_async.enabled else RayPPOTrainer
    trainer = kind(config, Logged("", ""), tokenizer, prompts, client, generator, eval_dataset=Prompts(2))
    trainer.dispatch = WorkerDispatch(config, Ranks(Policy(config, client)), inference_engine_client=client)
    await trainer.train()
    await client.teardown()


seeds = defaultdict(count)
os.environ |= {"RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
stand_ins.stand_in({"skyrl.backends.skyrl_train.weight_sync.weight_senders": {}})  # they stand on vLLM
ray.get = ray.put = lambda value: value
ray.util.metrics.Gauge.__init__ = ray.util.metrics.Gauge.set = lambda *args, **kwargs: None
skyrl_gym.register("count", Count)
routes = {"/inference/v1/generate": generate, "/finish_session": dict}
routes["/is_sleeping"] = lambda body: {"is_sleeping": True}
with Engine(routes) as engine:
    asyncio.run(train(engine))
Path("requests.json").write_text(json.dumps(engine.requests))
