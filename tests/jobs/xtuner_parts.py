"""Stand-ins for the model, SGLang and the GPU in each process of xtuner_job.py, and its own functions."""

import os
import time

from absent_packages import replace, stand_in_for

_RL = "xtuner.v1.rl"


def install():
    import wrapt

    stand_in_for("sglang", "lagent", "vllm", "deep_ep", "deep_ep_cpp", "torch.utils.tensorboard")
    stand_in_for("xtuner.v1.datasets.mllm_tokenize_fn.intern_s1_vl_process")  # these two need torchvision
    stand_in_for("transformers.models.qwen2_vl.image_processing_qwen2_vl")
    # Not before torch and transformers have seen that these are absent.
    wrapt.register_post_import_hook(_stand_in_for_kernels, "xtuner.v1")
    replace("deep_ep", "Buffer.set_num_sms", lambda count: None)
    replace("torch.cpu", "empty_cache", lambda: None)
    replace("mmengine.utils.package_utils", "is_installed", lambda package: False)
    replace("sglang.srt.model_executor.model_runner", "FlattenedTensorBucket", _Bucket)
    replace("sglang.srt.utils", "MultiprocessingSerializer.serialize", lambda data, output_str: "weights")
    replace("xtuner.v1.utils.update_weights_utils", "monkey_unpatch_torch_reductions", lambda: None)
    # These would listen on every address.
    workers = f"{_RL}.utils.ray_accelerator_worker"
    replace(workers, "AutoAcceleratorWorkers.get_spmd_info", staticmethod(_placement))
    replace(workers, "AcceleratorResourcesConfig.validate_available_resources", lambda self: None)
    replace(f"{_RL}.rollout.worker", "RolloutWorker._start_session_server", _no_session_server)
    wrapt.register_post_import_hook(_any_port_and_more_time, f"{_RL}.trace.runtime")
    replace(f"{_RL}.rollout.worker", "RolloutWorker._launch_server", _use_the_stand_in_engine)
    replace(f"{_RL}.weight_update.weight_iterator", "WeightIterator.iter_hf_batches", _weights)
    replace(f"{_RL}.weight_update.transport", "NCCLWeightTransport.ensure_nccl_weight_update_group", _connect)
    trainer = f"{_RL}.trainer.worker"
    replace(trainer, "TrainingWorker.__init__", _start_training_worker)
    replace(trainer, "TrainingWorker.fit", _fit)
    replace(trainer, "TrainingWorker.get_data_replicate_size", lambda self: 1)
    for method in (
        "offload_model",
        "offload_optimizer",
        "onload_model",
        "onload_optimizer",
        "save",
        "save_hf",
    ):
        replace(trainer, f"TrainingWorker.{method}", lambda self, *args: None)


def _stand_in_for_kernels(module):
    import torch._dynamo  # noqa: F401
    import transformers.utils  # noqa: F401

    stand_in_for("triton")


class _Bucket:
    def __init__(self, named_tensors):
        self._tensors = dict(named_tensors)

    def get_flattened_tensor(self):
        return self._tensors["weight"]

    def get_metadata(self):
        return []


def _placement(group):
    return list(range(group.bundle_count)), "127.0.0.1", 0, group.bundle_count


def _any_port_and_more_time(runtime):
    runtime._READY_TIMEOUT_S = 60
    find_free_ports = runtime.find_free_ports
    runtime.find_free_ports = lambda **wishes: find_free_ports(host="127.0.0.1")


def _use_the_stand_in_engine(self):
    self.server_url = os.environ["STAND_IN_ENGINE"]


def _no_session_server(self):
    self.session_server_url = self.server_url


def _start_training_worker(self, config, rank, master_addr, master_port, world_size, accelerator="GPU"):
    import torch.distributed as dist
    from xtuner.v1.rl.weight_update import WeightUpdater
    from xtuner.v1.utils import get_logger

    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", f"file://{config.log_dir}/store", rank=rank, world_size=world_size)
    self.update_weighter = WeightUpdater(rank=rank, logger=get_logger(), config=config, engine=None)


def _fit(self, data_batches, rollout_idx):
    time.sleep(0.2)
    return {"train_entropy": 0.0, "train_metrics": [], "sft_train_metrics": {}}


def _weights(self, submodule=None, final_update=False):
    import torch
    from xtuner.v1.rl.weight_update.data import WeightUpdateBatch

    yield WeightUpdateBatch({"weight": torch.ones(8)})


def _connect(self):
    from concurrent.futures import ThreadPoolExecutor

    import torch.distributed as dist

    if self.group is None:
        self.group = dist.new_group([0], use_local_synchronization=True)
        self.group_name = "weights"
        self.executor = ThreadPoolExecutor()
        self.engine_urls = [url for _, url, _ in self.rollout_info.nccl_engine_infos]


def length_reward(response, label, extra_info):
    from xtuner.v1.rl.trace import set_trace_attributes, trace_event

    set_trace_attributes({"judge": "length"})
    trace_event("counted")
    return {"score": len(response.split()) / 10}


def not_the_second_group(group):
    return group[0].group_id != 1
