"""Stand-ins for Megatron, SGLang and the GPU in each process of slime_job.py, and its own functions."""

import argparse
import dataclasses
import json
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from absent_packages import replace, stand_in_for

_MEGATRON = "slime.backends.megatron_utils"
_DEFAULTS = {
    "sglang_dp_size": 1,
    "sglang_pp_size": 1,
    "sglang_ep_size": 1,
    "sglang_server_concurrency": 64,
    "sglang_enable_deterministic_inference": True,
    "sglang_speculative_algorithm": None,
    "debug_rollout_only": False,
    "debug_train_only": False,
    "load_debug_rollout_data": None,
    "train_backend": "megatron",
    "use_pytorch_profiler": False,
    "record_memory_history": False,
    "async_save": False,
    "fp16": False,
    "vocab_size": None,
    "q_lora_rank": None,
    "ckpt_step": None,
    "finetune": False,
    "no_load_optim": False,
    "no_load_rng": False,
    "context_parallel_size": 1,
}


@dataclasses.dataclass
class ServerArgs:
    host: str
    port: int
    node_rank: int


def install():
    stand_in_for("megatron", "sglang", "sglang_router", "torch_memory_saver", "wandb")
    replace("sglang.srt.server_args", "ServerArgs", ServerArgs)
    replace("megatron.core", "mpu", _ParallelState())
    replace("slime.utils.accelerator", "_ACCELERATOR", _processor())
    # These would listen on every address.
    replace("slime.utils.misc", "get_free_port", lambda **keywords: 0)
    replace("slime.ray.train_actor", "TrainRayActor.init", _join_the_ranks)
    distributed = f"{_MEGATRON}.update_weight.update_weight_from_distributed"
    replace(distributed, "connect_rollout_engines_from_distributed", _group_of_one)
    replace(f"{_MEGATRON}.update_weight.common", "named_params_and_buffers", _parameters)
    replace(f"{_MEGATRON}.checkpoint", "load_checkpoint", lambda *args, **keywords: (0, 0))
    replace(f"{_MEGATRON}.initialize", "init", lambda args: None)
    replace(f"{_MEGATRON}.model", "initialize_model_and_optimizer", lambda args, role: ([], None, None, -1))
    replace(f"{_MEGATRON}.model", "forward_only", lambda *args, **keywords: {})
    replace(f"{_MEGATRON}.model", "train", lambda *args: time.sleep(0.2))
    replace(f"{_MEGATRON}.model", "save", lambda *args: None)
    replace(f"{_MEGATRON}.loss", "compute_advantages_and_returns", lambda *args: None)
    replace("slime.utils.flops_utils", "calculate_fwd_flops", lambda **keywords: 0)
    replace("slime.utils.tensor_backper", "_TensorBackuperNormal.backup", lambda self, tag: self.get(tag))
    replace("slime.utils.tensor_backper", "_TensorBackuperNormal.restore", lambda self, tag: None)
    replace("slime.observability.train_metric_utils", "log_rollout_data", lambda *args: None)
    replace("slime.observability.logging_utils", "log", _log)


def parse(flags, router):
    """slime's own flags and checks, without those of Megatron and SGLang."""
    from slime.utils import arguments

    parser = arguments.get_slime_extra_args_provider()(argparse.ArgumentParser())
    args = parser.parse_args(flags)
    vars(args).update(_DEFAULTS, sglang_router_ip="127.0.0.1", sglang_router_port=router.port)
    arguments.slime_validate_args(args)
    args.rank = 0
    args.over_sampling_batch_size = 1  # with no group to spare, timing does not decide which are kept
    return args


class _ParallelState:
    """Data parallelism alone."""

    def __getattr__(self, name):
        import torch.distributed as dist

        def answer(**keywords):
            if name == "get_data_parallel_rank":
                return dist.get_rank()
            if name == "get_data_parallel_world_size":
                return dist.get_world_size()
            return 0 if name.endswith("_rank") else 1

        return answer


def _processor():
    cpu = MagicMock()
    cpu.current_device.return_value = "cpu"
    cpu.resolve_visible_device_id.side_effect = int
    cpu.mem_get_info.return_value = (1, 1)
    cpu.memory_allocated.return_value = 0
    cpu.memory_reserved.return_value = 0
    return cpu


def _join_the_ranks(self, args, role, with_ref=False, with_opd_teacher=False):
    import torch.distributed as dist
    from slime.utils.distributed_utils import init_gloo_group

    self.args = args
    self.role = role
    store = f"file://{args.save}.store"
    dist.init_process_group("gloo", store, rank=self._rank, world_size=self._world_size)
    init_gloo_group()
    args.rank = self._rank


def _group_of_one(*args, **keywords):
    import torch.distributed as dist

    return dist.new_group([0], use_local_synchronization=True)


def _parameters(*args, **keywords):
    import torch

    weight = torch.ones(8)
    weight.tensor_model_parallel = False
    return [("module.module.decoder.final_layernorm.weight", weight)]


def _log(args, metrics, step_key):
    note(args, "logged", metrics)


def note(args, kind, what):
    with Path(f"{args.save}.{kind}.jsonl").open("a") as file:
        file.write(json.dumps(what, default=float) + "\n")


def note_samples(rollout_id, args, samples, *rest):
    """What slime trains on."""
    for sample in samples:
        facts = SimpleNamespace(step=rollout_id, index=sample.index, group=sample.group_index)
        facts.tokens = sample.tokens
        facts.output_tokens = sample.response_length
        facts.reward = sample.reward
        facts.status = sample.status.value
        facts.versions = sample.weight_versions
        note(args, "samples", vars(facts))


async def length_reward(args, sample):
    if isinstance(sample, list):
        return [each.response_length / 10 for each in sample]
    return sample.response_length / 10


def not_the_second_group(args, group):
    return group[0].group_index != 1


def look_up(sample):
    return sample.tokens[:2]


async def two_turns(args, sample, sampling_params):
    from slime.utils.http_utils import post

    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    sample.tokens = [5, 6, sample.index]
    for _ in range(2):
        request = {"input_ids": sample.tokens + look_up(sample), "sampling_params": sampling_params}
        answer = await post(url, request)
        tokens = answer["output_ids"]
        sample.append_response_tokens(
            args, tokens=tokens, log_probs=[0.0] * len(tokens), meta_info=answer["meta_info"], text="."
        )
    return sample
