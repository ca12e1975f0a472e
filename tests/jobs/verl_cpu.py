"""Lets verl run on a CPU and on loopback. Each of its processes loads this through VERL_USE_EXTERNAL_MODULES.

It never imports otel_rl_trace, and nothing that a process would not import anyway.
"""

import importlib
import os
import uuid

import torch
import verl
import wrapt

# verl asks torch.cuda for these even where there is no GPU.
torch.cpu.empty_cache = lambda: None
for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"):
    setattr(torch.cpu, name, lambda: 0)

if verl.__version__ >= "0.9":
    from verl.plugin.platform import set_platform
    from verl.plugin.platform.platform_cuda import PlatformCUDA

    class Cpu(PlatformCUDA):
        """Ray still counts GPUs, which are only numbers to it."""

        device_name = "cpu"
        device_module = torch.cpu

        def current_device(self):
            return "cpu"

        def set_allocator_settings(self, settings):
            pass

    set_platform(Cpu())
else:

    @wrapt.when_imported("verl.utils.attention_utils")
    def do_without_flash_attn(module):
        def unpad_input(values, mask):
            kept = mask.flatten().nonzero().flatten()
            return values.flatten(0, 1)[kept], kept, torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))

        module.unpad_input = unpad_input


@wrapt.patch_function_wrapper("torch.distributed", "init_process_group")
def meet_in_a_file(init, instance, args, kwargs):
    """torch's own store would listen on every interface."""
    file = os.path.join(os.environ["VERL_JOB_FOLDER"], f"group-{os.environ['MASTER_PORT']}")
    return init(**kwargs | {"backend": "gloo", "init_method": f"file://{file}"})


@wrapt.when_imported("verl.single_controller.ray.base")
def name_each_group(module):
    def choose(group, *args, **kwargs):
        group._master_addr = "127.0.0.1"
        group._master_port = str(uuid.uuid4().int % 10**9)

    module.RayWorkerGroup._get_master_addr_port = choose


@wrapt.when_imported("verl.workers.rollout.replica")
def use_our_engine(module):
    module.RolloutReplicaRegistry.register("vllm", lambda: importlib.import_module("verl_engine").Replica)


@wrapt.when_imported("verl.workers.rollout.base")
def use_our_adapter(module):
    module._ROLLOUT_REGISTRY["vllm", "async"] = "verl_engine.Adapter"


@wrapt.when_imported("verl.workers.engine")
def use_our_model(module):
    importlib.import_module("verl_model")
