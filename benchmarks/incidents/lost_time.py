"""Faults that the time budget finds, and healthy runs that look like them.

What a fault cost is measured by the job's own clock, since a sleep on a busy machine runs over.
"""

import asyncio
import logging
import multiprocessing
import random
import statistics
import time

import otel_rl_trace as rl
from otel_rl_trace import refit

from .incident import fault, healthy, names_the_culprit

_FORK = multiprocessing.get_context("fork")


def _among(code):
    """Checks the diagnosis of this code, for a fault that is not the costliest thing in its run."""

    def check(answer, truth):
        return names_the_culprit({"diagnoses": [d for d in answer["diagnoses"] if d["code"] == code]}, truth)

    return check


def _timed_sleep(seconds):
    began_s = time.monotonic()
    time.sleep(seconds)
    return time.monotonic() - began_s


def _train_on_ranks(scene, ranks, steps, load_s):
    """Each rank has the step. Returns the names of its stages, and how long each rank loaded in each step."""
    load = scene.random.choice(["load_batch", "dataloader.next", "fetch_shard"])
    meet = scene.random.choice(["all_reduce", "sync_grads", "barrier"])
    collective = _FORK.Barrier(ranks)
    loaded = _FORK.Array("d", ranks * steps)

    def train(rank):
        with rl.trace_span({"uid": rank}, "start_up"):  # a process's first span takes longer
            pass
        collective.wait()
        for step in range(steps):
            with rl.trace_step(step, worker_rank=rank):
                with rl.trace_span(None, load):
                    loaded[step * ranks + rank] = _timed_sleep(load_s(step, rank))
                with rl.trace_span(None, "forward"):
                    time.sleep(0.2)
                with rl.trace_span(None, meet):
                    collective.wait()
                    time.sleep(0.05)
        rl.close_trace()

    scene.trace()
    processes = [_FORK.Process(target=train, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return load, meet, [loaded[step * ranks : (step + 1) * ranks] for step in range(steps)]


def _plant_late_rank(scene, steps, is_slow, extra_s):
    ranks = scene.random.randint(3, 6)
    slow = scene.random.randrange(ranks)
    load, meet, loaded = _train_on_ranks(
        scene, ranks, steps, lambda step, rank: 0.15 + extra_s * (rank == slow and is_slow(step))
    )
    lost_s = sum(times[slow] - statistics.median_low(times) for times in loaded)
    scene.planted(
        code="late_rank", culprit={"stage": load, "rank": slow}, victims=[{"stage": meet}], seconds=lost_s
    )


@fault(command="report", live=False, quick=True)
def one_rank_stalls_once_before_a_collective(scene):
    bad_step = scene.random.randrange(4)
    _plant_late_rank(scene, 4, lambda step: step == bad_step, scene.random.uniform(3, 4))


@fault(command="report", live=False)
def one_rank_always_loads_slowly(scene):
    _plant_late_rank(scene, 10, lambda step: True, scene.random.uniform(0.3, 0.6))


@healthy(command="report", live=False)
def ranks_with_uneven_batches(scene):
    def load_s(step, rank):
        return 0.2 * random.Random(f"{scene.seed} {step} {rank}").lognormvariate(0, 0.6)

    _train_on_ranks(scene, scene.random.randint(4, 8), 8, load_s)


async def _rollouts(step, lengths):
    async def rollout(number, seconds):
        with rl.trace_span({"uid": f"{step}-{number}"}, "rollout"), rl.trace_span(None, "generate"):
            await asyncio.sleep(seconds)

    await asyncio.gather(*(rollout(*pair) for pair in enumerate(lengths)))


def _train(scene, steps, after_update):
    scene.trace()
    for step in range(steps):
        with rl.trace_step(step):
            asyncio.run(_rollouts(step, [scene.random.uniform(0.4, 0.5) for _ in range(8)]))
            with rl.trace_span(None, "update"):
                time.sleep(0.1)
            after_update(step)


@fault(command="report", live=False, quick=True)
def one_long_checkpoint(scene):
    stage = scene.random.choice(["save_checkpoint", "ckpt.write"])
    bad_step = scene.random.randrange(5)

    def save(step):
        if step == bad_step:
            with rl.trace_span(None, stage):
                lost_s = _timed_sleep(scene.random.uniform(5.5, 6.5))
            scene.planted(
                culprit={"stage": stage, "step": step}, victims=[{"stage": "generate"}], seconds=lost_s
            )

    _train(scene, 5, save)


@fault(command="report", live=False)
def every_refit_is_slow(scene):
    took = []

    def sync(step):
        cycle = refit.start_cycle(version_id=step + 1, rank=0)
        with refit.active(cycle), refit.refit_span("wire_transfer"):
            took.append(_timed_sleep(scene.random.uniform(1.2, 1.4)))
        refit.emit(cycle, logging.getLogger(__name__))

    _train(scene, 5, sync)
    scene.planted(code="costly_weight_sync", culprit={"stage": "refit.wire_transfer"}, seconds=sum(took))


@healthy(command="report", live=False, quick=True)
def checkpoints_and_validation_now_and_then(scene):
    def sometimes(step):
        if step % 4 == 3:
            with rl.trace_span(None, "save_checkpoint"):
                time.sleep(0.4)
            with rl.trace_span(None, "validate"):
                asyncio.run(_rollouts(f"validation-{step}", [0.8] * 4))

    _train(scene, 8, sometimes)


@fault(_among("slowest_step"), command="steps", live=False)
def one_of_overlapping_steps_is_slow(scene):
    bad_step = scene.random.randint(2, 7)
    took = []

    async def step(number):
        await asyncio.sleep(number)
        began_s = time.monotonic()
        with rl.trace_step(number):
            await _rollouts(number, [2 + 1.5 * (number == bad_step)] * 4)
            with rl.trace_span(None, "update"):
                await asyncio.sleep(0.4)
        took.append(time.monotonic() - began_s)

    async def train():
        await asyncio.gather(*map(step, range(10)))

    scene.trace()
    asyncio.run(train())
    scene.planted(
        culprit={"step": bad_step, "stage": "generate"}, seconds=max(took) - statistics.median(took)
    )


@fault(_among("exposed_stage"), command="steps", live=False, quick=True)
def an_aborted_rollout_beside_a_slow_optimiser(scene):
    async def train():
        took_s = 0
        for step in range(3):
            with rl.trace_step(step):
                spare = asyncio.ensure_future(_rollouts(f"spare-{step}", [60]))
                await _rollouts(step, [scene.random.uniform(0.2, 0.4) for _ in range(8)])
                with rl.trace_span(None, "optimizer"):
                    took_s += await asyncio.to_thread(_timed_sleep, 1.2)
                spare.cancel()
                await asyncio.wait([spare])
        return took_s

    scene.trace()
    scene.planted(
        culprit={"stage": "optimizer"}, victims=[{"stage": "generate"}], seconds=asyncio.run(train())
    )
