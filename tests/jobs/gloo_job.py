"""Two gloo ranks. Rank 1 stays away from the last collective until rank 0's heartbeat shows it waiting."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import all_reduce  # before tracing starts

import otel_rl_trace as rl


def wait_for_a_heartbeat(is_wanted):
    while True:
        for shard in Path(sys.argv[1]).glob("rl_trace_*.jsonl"):
            for line in shard.read_text().split("\n")[:-1]:
                if is_wanted(json.loads(line)["otel"].get("data", {}).get("collectives", ())):
                    return
        time.sleep(0.05)


def summed(tensor):
    dist.all_reduce(tensor, op=dist.ReduceOp.SUM)
    return tensor + 1


def is_in_the_barrier(groups):
    return any(one["op"] == "barrier" for group in groups for one in group["last"])


rl.configure_trace(
    rl.TraceConfig(enabled=True, output_dir=sys.argv[1], heartbeat_interval_s=0.1, min_free_mb=0)
)
dist.init_process_group("gloo")
rank = int(os.environ["RANK"])
pair = dist.new_group([0, 1])
alone = dist.new_group([0])
with rl.trace_step(0):
    assert torch.compile(summed, backend="eager", fullgraph=True)(torch.ones(1)).item() == 3
    total = torch.ones(1)
    for _ in range(10):
        all_reduce(total, group=pair)
    assert total.item() == 2**10
    dist.broadcast(total, 0, alone)
    if rank == 1:
        wait_for_a_heartbeat(is_in_the_barrier)
        wait_for_a_heartbeat(
            lambda groups: any(
                group["rank"] == 1 and group["seq"] >= 10 and group["last"] for group in groups
            )
        )
    dist.barrier(pair)
dist.destroy_process_group()
