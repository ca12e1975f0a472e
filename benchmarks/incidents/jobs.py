"""What the jobs are made of. Sleeps stand for an engine's, a tool's and a learner's time."""

import asyncio
import inspect
import itertools
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

from otel_rl_trace import inject_context, trace_span, trace_step, use_context

forking = multiprocessing.get_context("fork")


class Plan:
    """The names, sizes and culprit of one job, drawn from its seed. Some names say nothing of a role."""

    def __init__(self, scene):
        pick = scene.random.choice
        self.scene = scene
        self.random = scene.random
        self.task = pick(["math", "swe", "webshop", "sql", "kernel"]) + scene.task_suffix
        self.root = pick(["rollout", "episode", "trajectory"])
        self.generate = pick(["generate", "llm.call", "policy.act", "sample_turn"])
        self.tool = pick(["tool", "sandbox.exec", "env.act", "browser"])
        self.reward = pick(["reward", "judge", "check_answer", "unit_tests"])
        self.queue = pick(["acquire_slot", "pool.wait", "queue"])
        self.buffer = pick(["wait_for_buffer", "get_batch", "collect"])
        self.update = pick(["update_policy", "learn", "fit_batch"])
        self.collective = pick(["forward_backward", "all_reduce", "sync_grads"])
        self.load = pick(["load_batch", "next_shard", "prepare"])
        self.group_size = pick([2, 4, 8])
        self.size = self.group_size * scene.random.randint(2, 4)
        self.ranks = scene.random.randint(3, 5)
        self.turns = scene.random.randint(2, 4)
        self.unit_s = scene.random.uniform(0.02, 0.05)
        self.bad_step = scene.random.randint(2, 4)
        self.bad_uid = self.bad_step * self.size + scene.random.randrange(self.size)
        self.bad_rank = scene.random.randrange(self.ranks)
        self.gives_groups = pick([True, False])

    def steps(self):
        """Step numbers, until a healthy job has been asked about often enough."""
        return itertools.takewhile(lambda step: not self.scene.enough_file.exists(), itertools.count())

    def samples(self, step, size=None, task=None):
        size = size or self.size
        uids = range(step * size, (step + 1) * size)
        if not self.gives_groups:
            return [{"task_name": task or self.task, "uid": uid} for uid in uids]
        return [
            {"task_name": task or self.task, "uid": uid, "group_id": uid // self.group_size} for uid in uids
        ]

    def is_bad(self, sample):
        return sample["uid"] == self.bad_uid

    def length_s(self, sigma=0.2, units=1):
        return units * self.unit_s * self.random.lognormvariate(0, sigma)

    async def stage(self, name, sigma=0.2, units=1, sample=None):
        with trace_span(sample, name):
            await asyncio.sleep(self.length_s(sigma, units))

    def blocking_stage(self, name, sigma=0.2, units=1, sample=None):
        with trace_span(sample, name):
            time.sleep(self.length_s(sigma, units))

    def blame_rollout(self, stage=None, **truth):
        """The bad sample is the culprit, and every other one of the job at most a victim."""
        culprit = {"rollout": f"{self.task}:{self.bad_uid}"}
        if stage is not None:
            culprit["stage"] = stage
        others = [uid for uid in range(self.bad_uid + 4 * self.size) if uid != self.bad_uid]
        victims = [{"rollout": f"{self.task}:{uid}"} for uid in others]
        self.scene.planted(culprit=culprit, victims=victims, **truth)

    def blame_rank(self, **truth):
        victims = [{"rank": rank} for rank in range(self.ranks) if rank != self.bad_rank]
        self.scene.planted(culprit={"rank": self.bad_rank}, victims=victims, **truth)

    def blame_this_process(self, **truth):
        self.scene.planted(culprit={"pid": os.getpid()}, victims=[{"pid": os.getppid()}], **truth)


def started(scene):
    scene.trace()
    return Plan(scene)


def next_line():
    """What a headline must hold if it is to name the line after the caller's."""
    caller = inspect.currentframe().f_back
    return [f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno + 1})"]


def write_for(seconds, path):
    """As a checkpoint does."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        path.write_bytes(bytes(2**20))
        time.sleep(0.1)


async def train(plan, rollout, *, size=None, gives_steps=True):
    """Each step gathers its rollouts on one event loop, and then learns."""
    for step in plan.steps():
        with trace_step(step) if gives_steps else nullcontext():
            with trace_span(None, plan.buffer):
                await asyncio.gather(*map(rollout, plan.samples(step, size)))
            await plan.stage(plan.update)


def train_in_threads(plan, rollout, *, gives_steps=True):
    with ThreadPoolExecutor(plan.size) as pool:
        for step in plan.steps():
            with trace_step(step) if gives_steps else nullcontext():
                list(pool.map(rollout, plan.samples(step)))
                plan.blocking_stage(plan.update)


def in_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def in_process(function, *arguments):
    process = forking.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


class Ranks:
    """A driver's ranks, as processes or threads. In each step they all run `work(rank, step)`."""

    def __init__(self, plan, work, start=in_process):
        self._orders = [forking.SimpleQueue() for _ in range(plan.ranks)]
        self._done = forking.Semaphore(0)
        self._plan = plan
        self.started = [start(self._serve, rank, work) for rank in range(plan.ranks)]

    def train(self, steps=None):
        plan = self._plan
        for step in itertools.islice(plan.steps(), steps):
            with trace_step(step):
                plan.blocking_stage(plan.generate, sample=plan.samples(step))
                with trace_span(None, "run_on_ranks"):
                    for orders in self._orders:
                        orders.put((step, inject_context()))
                    for _ in self._orders:
                        self._done.acquire()

    def _serve(self, rank, work):
        while True:
            step, headers = self._orders[rank].get()
            # As in a server, whose handler's error nobody reads.
            with suppress(MemoryError), use_context(headers):
                work(rank, step)
                self._done.release()
