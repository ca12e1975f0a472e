"""A worker dies or freezes, or whatever feeds a wait fails."""

import asyncio
import itertools
import os
import queue
import re
import signal
import time
from contextlib import suppress

from otel_rl_trace import inject_context, trace_span, trace_step, use_context

from .incident import fault
from .jobs import forking, in_process, in_thread, next_line, started, train_in_threads


class Worker:
    """Another process, which runs each request in a thread."""

    def __init__(self, plan, handle):
        self._requests = forking.Queue()
        self._replies = [forking.Semaphore(0) for _ in range(plan.size)]
        self.process = in_process(self._serve, handle)

    def call(self, sample, timeout_s=None):
        self._requests.put((sample, inject_context()))
        return self._reply_to(sample).acquire(timeout=timeout_s)

    def _reply_to(self, sample):
        return self._replies[sample["uid"] % len(self._replies)]

    def _serve(self, handle):
        def answer(sample, headers):
            with use_context(headers):
                handle(sample)
            self._reply_to(sample).release()

        while True:
            in_thread(answer, *self._requests.get())


def remote_reward_job(plan, misbehave):
    def score(sample):
        with trace_span(None, plan.reward):
            time.sleep(plan.length_s())
            if plan.is_bad(sample):
                misbehave()

    def rollout(sample):
        with trace_span(sample, plan.root):
            plan.blocking_stage(plan.generate, sigma=0.5)
            worker.call(sample)

    worker = Worker(plan, score)
    train_in_threads(plan, rollout)


@fault()
def hung_in_a_worker(scene):
    plan = started(scene)

    def hang():
        plan.blame_rollout(plan.reward, says=next_line())
        time.sleep(3600)

    remote_reward_job(plan, hang)


@fault(ripe_s=6, quick=True)
def frozen_verifier(scene):
    plan = started(scene)

    def freeze():
        plan.blame_rollout(plan.reward, code="process_frozen")
        re.fullmatch(r"(1+)+2", "1" * 60)

    remote_reward_job(plan, freeze)


@fault(ripe_s=6)
def stopped_worker(scene):
    plan = started(scene)

    def stop():
        plan.blame_this_process(code="process_frozen")
        os.kill(os.getpid(), signal.SIGSTOP)

    remote_reward_job(plan, stop)


@fault(ripe_s=6)
def worker_grows_and_is_killed(scene):
    plan = started(scene)

    def grow():
        time.sleep(1.5)
        ballast = bytearray(b"x") * 200_000_000
        time.sleep(1.5)
        plan.blame_this_process(code="process_dead", says=["after growing from"], held=len(ballast))
        os.kill(os.getpid(), signal.SIGKILL)

    remote_reward_job(plan, grow)


@fault(ripe_s=6)
def death_that_the_run_got_over(scene):
    plan = started(scene)

    def score(sample):
        with trace_span(None, plan.reward):
            time.sleep(plan.length_s(units=5))
            if plan.is_bad(sample) and not sample.get("again"):
                plan.blame_this_process(code="process_dead")
                os.kill(os.getpid(), signal.SIGKILL)

    def rollout(sample):
        with trace_span(sample, plan.root):
            if not (first.process.is_alive() and first.call(sample, timeout_s=1.5)):
                spare.call(sample | {"again": True})

    first = Worker(plan, score)
    spare = Worker(plan, score)
    train_in_threads(plan, rollout)


@fault(ripe_s=6)
def idle_worker_killed(scene):
    """It has nothing open, and those who call it next wait for ever."""
    plan = started(scene)

    def rollout(sample):
        with trace_span(sample, plan.root):
            if sample["uid"] >= plan.bad_step * plan.size and worker.process.is_alive():
                worker.process.kill()
                scene.planted(culprit={"pid": worker.process.pid}, victims=[{"pid": os.getpid()}])
            plan.blocking_stage(plan.generate)
            worker.call(sample)

    worker = Worker(plan, lambda sample: plan.blocking_stage(plan.reward))
    train_in_threads(plan, rollout)


def consume(plan, buffer):
    for step in itertools.count():
        with trace_step(step):
            with trace_span(None, plan.buffer):
                for _ in range(plan.size):
                    buffer.get()
            plan.blocking_stage(plan.update)


def all_samples(plan):
    return itertools.chain.from_iterable(map(plan.samples, itertools.count()))


@fault(quick=True)
def producer_thread_crashes(scene):
    plan = started(scene)
    buffer = queue.Queue(plan.size)

    def produce():
        for sample in all_samples(plan):
            with trace_span(sample, plan.root), trace_span(None, plan.reward):
                time.sleep(plan.length_s(units=0.2))
                if plan.is_bad(sample):
                    plan.blame_rollout(plan.reward, code="wait_cannot_end", says=next_line())
                    raise KeyError("ground_truth")
            buffer.put(sample)

    in_thread(produce)
    consume(plan, buffer)


@fault(ripe_s=6)
def producers_killed_between_rollouts(scene):
    plan = started(scene)
    buffer = forking.SimpleQueue()

    def produce(number):
        for sample in all_samples(plan):
            if sample["uid"] > plan.bad_uid:
                plan.blame_this_process(code="process_dead")
                os.kill(os.getpid(), signal.SIGKILL)
            if sample["uid"] % 2 == number:
                plan.blocking_stage(plan.generate, units=0.5, sample=sample)
                buffer.put(sample)

    for number in range(2):
        in_process(produce, number)
    consume(plan, buffer)


@fault()
def every_rollout_fails(scene):
    """They go on being made, so the step is never idle."""
    plan = started(scene)
    buffer = queue.Queue()

    def produce():
        for sample in all_samples(plan):
            with suppress(PermissionError), trace_span(sample, plan.root):
                plan.blocking_stage(plan.generate, units=0.3)
                with trace_span(None, plan.reward):
                    if plan.is_bad(sample):
                        scene.planted(culprit={"stage": plan.reward}, victims=[{"stage": plan.buffer}])
                    if sample["uid"] >= plan.bad_uid:
                        raise PermissionError("401: the key has expired")
                buffer.put(sample)

    in_thread(produce)
    consume(plan, buffer)


@fault()
def batch_never_fills(scene):
    """One task dies unseen, and the trainer counts on all of them."""
    plan = started(scene)

    async def rollout(sample, buffer):
        with trace_span(sample, plan.root):
            await plan.stage(plan.generate)
            with trace_span(None, plan.tool):
                if plan.is_bad(sample):
                    plan.blame_rollout(plan.tool, code="wait_cannot_end")
                    raise UnicodeError("the tool's output is not text")
            await plan.stage(plan.reward)
        buffer.put_nowait(sample)

    async def run():
        buffer = asyncio.Queue()
        for step in itertools.count():
            with trace_step(step):
                tasks = [asyncio.create_task(rollout(sample, buffer)) for sample in plan.samples(step)]
                with trace_span(None, plan.buffer):
                    for _ in tasks:
                        await buffer.get()

    asyncio.run(run())
