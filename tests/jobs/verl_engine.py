"""Stands in for vLLM: its replicas, the adapter that gives it weights, and NCCL between the two."""

import asyncio
import os
from pathlib import Path

import ray
import requests
import torch
from verl.checkpoint_engine.base import CheckpointEngineRegistry
from verl.workers.rollout.replica import RolloutReplica
from verl.workers.rollout.utils import ensure_async_iterator
from verl_server import Server

ADDRESS = os.environ["VERL_JOB_ENGINE"]
FOLDER = Path(os.environ["VERL_JOB_FOLDER"])


class Replica(RolloutReplica):
    async def launch_servers(self):
        options = {"name": f"server-{self.replica_rank}", "num_cpus": 0}
        self._server_handle = ray.remote(Server).options(**options).remote(self.model_config.path)
        self._server_address = f"server-{self.replica_rank}"
        self.servers = [self._server_handle]

    async def init_colocated(self, resource_pool):
        """A reward model, which verl asks over HTTP."""
        self._server_address = ADDRESS


class Adapter:
    def __init__(self, config, replica_rank=0, **rest):
        self.replica_rank = replica_rank

    async def resume(self, tags):
        pass

    async def update_weights(self, weights, global_steps=None, **options):
        tensors = dict([pair async for pair in ensure_async_iterator(weights)])
        rank = os.environ["RANK"]
        # The test's server may be slow for a rank, or fail.
        body = {"weight_version": global_steps, "rank": int(rank)}
        requests.post(f"http://{ADDRESS}/update_weights", json=body, timeout=60).raise_for_status()
        server = ray.get_actor(f"server-{self.replica_rank}")
        await server.load.remote(global_steps, tensors["scores"].log_softmax(0).tolist())


@CheckpointEngineRegistry.register("files")
class Transport:
    def __init__(self, bucket_size, is_master=False):
        self.is_master = is_master

    @classmethod
    def build_topology(cls, senders, receivers, metadata):
        return {}, {}

    def prepare(self):
        pass

    init_process_group = finalize = prepare

    async def send_weights(self, weights, global_steps=None):
        if self.is_master:
            torch.save(dict(weights), FOLDER / "sending")
            (FOLDER / "sending").rename(FOLDER / f"weights-{global_steps}")

    async def receive_weights(self, global_steps=None):
        file = FOLDER / f"weights-{global_steps}"
        while not file.exists():
            await asyncio.sleep(0.02)
        for pair in torch.load(file).items():
            yield pair
