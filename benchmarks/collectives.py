"""What keeping the latest collectives costs: `.tools/torch/bin/python benchmarks/collectives.py`.

One gloo rank reduces one number, which is the cheapest collective that there is.
"""

import os
import time

import torch
import torch.distributed as dist

import otel_rl_trace as rl
from measure import compare, configure

COUNT = 20_000


def reducing(collectives):
    def work():
        configure(collectives=collectives)
        number = torch.zeros(1)
        began = time.process_time()
        for _ in range(COUNT):
            dist.all_reduce(number)
        took = time.process_time() - began
        rl.close_trace()
        return took

    return work


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
compare({"all_reduce, not kept": reducing(False), "all_reduce, kept": reducing(True)}, rounds=7, count=COUNT)
