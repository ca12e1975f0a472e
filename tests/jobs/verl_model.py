"""Stands in for FSDP and its model: one score for each token, really trained with verl's own losses."""

from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from verl.utils import tensordict_utils
from verl.workers.engine.base import BaseEngine, EngineRegistry

SIZE = 64


@EngineRegistry.register(model_type="language_model", backend="fsdp", device="cpu")
@EngineRegistry.register(model_type="value_model", backend="fsdp", device="cpu")
class Model(BaseEngine):
    is_param_offload_enabled = False
    is_optimizer_offload_enabled = False

    def __init__(self, **configs):
        self.scores = torch.linspace(0, 1, SIZE, requires_grad=True)

    def initialize(self):
        pass

    def to(self, device, **parts):
        pass

    def train_mode(self, **options):
        return nullcontext()

    eval_mode = train_mode

    def forward_backward_batch(self, data, loss_function, forward_only=False):
        tokens = torch.as_tensor(data["loss_mask"].sum())
        dist.all_reduce(tokens)
        tensordict_utils.assign_non_tensor(
            data, batch_num_tokens=tokens.item(), dp_size=dist.get_world_size()
        )
        ids = data["input_ids"]
        following = ids.values().roll(-1) % SIZE
        log_probs = self.scores.log_softmax(0)[following]
        flat = {"log_probs": log_probs, "entropy": -log_probs, "values": self.scores[following]}
        output = {name: torch.nested.nested_tensor_from_jagged(flat[name], ids.offsets()) for name in flat}
        if forward_only:
            return {"model_output": output, "loss": [0.0], "metrics": {}}
        loss, metrics = loss_function(model_output=output, data=data)
        loss.backward()
        listed = {name: value if hasattr(value, "aggregate") else [value] for name, value in metrics.items()}
        return {"model_output": {}, "loss": [loss.item()], "metrics": listed}

    def optimizer_zero_grad(self):
        self.scores.grad = None

    def optimizer_step(self):
        dist.all_reduce(self.scores.grad)
        self.scores.data -= self.scores.grad
        return self.scores.grad.norm().item()

    def lr_scheduler_step(self):
        return 1.0

    def get_per_tensor_param(self, **options):
        return iter([("scores", self.scores.detach())]), None

    def save_checkpoint(self, local_path, *rest):
        Path(local_path).mkdir(parents=True, exist_ok=True)
        torch.save(self.scores.detach(), Path(local_path, f"rank{dist.get_rank()}.pt"))

    def get_data_parallel_size(self):
        return dist.get_world_size()

    def get_data_parallel_rank(self):
        return dist.get_rank()

    def get_data_parallel_group(self):
        return dist.group.WORLD

    def is_mp_src_rank_with_outputs(self):
        return True
