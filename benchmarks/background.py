"""What tracing costs beside a job's spans: an idle process, the sampler, and the account of locks.

python benchmarks/background.py
"""

import asyncio
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import otel_rl_trace as rl
from measure import FOLDER, compare, configure
from support.common import DATA
from support.serving import Serving

SECONDS = 40
ENGINES = 64
TAKES = 100_000


def share_of_a_core(clock):
    time.sleep(10)  # for its start
    began = clock()
    time.sleep(SECONDS)
    return f"{(clock() - began) / SECONDS:.2%} of a core"


def idle():
    configure()
    with rl.trace_span({"uid": 1}, "generate"):
        print("An idle process, with a span open:", share_of_a_core(time.process_time))
    rl.close_trace()


def sampler():
    metrics = (DATA / "engines/vllm-metrics.txt").read_bytes()
    with ExitStack() as stack:
        engines = [stack.enter_context(Serving({"/metrics": metrics})) for _ in range(ENGINES)]
        configure(engine_urls=",".join(each.url for each in engines))
        rl.trace_event({"uid": 1}, "begun")
        time.sleep(5)
        (process,) = [
            each
            for each in psutil.process_iter(["cmdline"])
            if f"sampler {FOLDER}" in " ".join(each.info["cmdline"] or ())
        ]
        share = share_of_a_core(lambda: sum(process.cpu_times()[:2]))
        rounds = len(engines[0].asked)
        print(
            f"The sampler, {ENGINES} engines of {len(metrics):,} bytes: {share}, {rounds} rounds in "
            f"{SECONDS + 15} s"
        )
        rl.close_trace()


def taking(is_tracked):
    async def take():
        slots = asyncio.Semaphore(8)
        with rl.trace_span({"uid": 1}, "generate"):
            for _ in range(TAKES):
                async with slots:
                    pass

    def work():
        configure(track_locks=is_tracked)
        began = time.process_time()
        asyncio.run(take())
        took = time.process_time() - began
        rl.reset_trace_for_test()
        return took

    return work


idle()
sampler()
compare({"a semaphore's slot, no account": taking(False), "with it": taking(True)}, rounds=5, count=TAKES)
