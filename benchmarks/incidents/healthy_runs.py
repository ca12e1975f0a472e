"""Nothing is wrong in these, though each has something that looks like a fault."""

import asyncio
import itertools
import socket
import time
from contextlib import suppress

from otel_rl_trace import close_trace, trace_span, trace_step
from otel_rl_trace.tracing import clock

from .incident import healthy
from .jobs import Plan, Ranks, forking, in_process, started, train, train_in_threads

FAIL_AFTER_S = 15  # longer than any stage here, and shorter than the clocks are wrong
watched = healthy(fail_after_s=FAIL_AFTER_S)
watched_in_ci = healthy(fail_after_s=FAIL_AFTER_S, quick=True)


def single_turn(plan, sigma=0.2, units=4):
    async def rollout(sample, units=units, **keywords):
        with trace_span(sample, plan.root, **keywords):
            await plan.stage(plan.generate, sigma, units)

    return rollout


@watched_in_ci
def heavy_tails(scene):
    plan = started(scene)
    asyncio.run(train(plan, single_turn(plan, sigma=1, units=6), size=512))


@watched
def heavy_tails_in_small_steps(scene):
    plan = started(scene)
    train_in_threads(plan, lambda sample: plan.blocking_stage(plan.generate, 1, 6, sample))


@watched
def heavy_tailed_turns(scene):
    plan = started(scene)

    async def rollout(sample):
        with trace_span(sample, plan.root):
            for _ in range(round(2 * plan.random.lognormvariate(0, 1)) + 1):
                await plan.stage(plan.generate, units=2)
                await plan.stage(plan.tool)

    asyncio.run(train(plan, rollout, size=64))


def mixed_job(plan, long_task):
    rollout = single_turn(plan, sigma=0.1)

    async def either(sample):
        if sample["uid"] % 32:
            return await rollout(sample)
        await rollout(sample | {"task_name": long_task}, units=4 * 20)

    asyncio.run(train(plan, either, size=128))


@watched_in_ci
def a_task_20_times_longer(scene):
    mixed_job(started(scene), "long")


@watched
def longer_prompts_in_the_same_task(scene):
    plan = started(scene)
    mixed_job(plan, plan.task)


def validating_job(plan, phase, task=None, **keywords):
    rollout = single_turn(plan, sigma=0.1)

    async def run():
        for step in plan.steps():
            with trace_step(step):
                await asyncio.gather(*map(rollout, plan.samples(step)))
                if step % 10 == 9:
                    samples = plan.samples(1000 + step, task=task)
                    with trace_span(None, phase):
                        await asyncio.gather(*(rollout(sample, 4 * 30, **keywords) for sample in samples))

    asyncio.run(run())


@watched
def validation_on_another_task(scene):
    validating_job(started(scene), "benchmark", task="aime")


@watched_in_ci
def validation_on_the_same_task(scene):
    validating_job(started(scene), "validate")


@watched
def validation_that_only_its_rollouts_declare(scene):
    validating_job(started(scene), "benchmark", **{"rl.validation": True})


@watched
def validation_that_nothing_declares(scene):
    validating_job(started(scene), "benchmark")


@watched
def slow_first_step(scene):
    plan = started(scene)
    rollout = single_turn(plan)

    async def warming_up(sample):
        await rollout(sample, units=150 if sample["uid"] < plan.size else 4)

    asyncio.run(train(plan, warming_up))


@watched
def a_checkpoint_that_pauses_rollouts(scene):
    plan = started(scene)

    async def run():
        engine_runs = asyncio.Event()

        async def produce(slot):
            for number in itertools.count():
                with trace_span({"task_name": plan.task, "uid": f"{slot}-{number}"}, plan.generate):
                    await asyncio.sleep(plan.length_s(units=4))
                    await engine_runs.wait()

        producers = [asyncio.create_task(produce(slot)) for slot in range(plan.size)]
        for step in plan.steps():
            engine_runs.set()
            with trace_step(step):
                await plan.stage(plan.update, units=8)
                if step % 8 == 7:
                    engine_runs.clear()
                    await plan.stage("save_checkpoint", units=130)
        for producer in producers:
            producer.cancel()

    asyncio.run(run())


@watched
def a_synchronous_update_on_the_loop(scene):
    plan = started(scene)

    async def run():
        for step in plan.steps():
            with trace_step(step):
                await asyncio.gather(*map(single_turn(plan), plan.samples(step)))
                plan.blocking_stage(plan.update, units=100)

    asyncio.run(run())


@watched
def a_queue_behind_a_longer_task(scene):
    plan = started(scene)
    slot = asyncio.Lock()

    async def rollout(sample):
        is_long = sample["uid"] == plan.bad_step * plan.size
        with trace_span(sample | {"task_name": "long"} if is_long else sample, plan.root):
            with trace_span(None, plan.queue):
                await slot.acquire()
            await plan.stage(plan.tool, units=150 if is_long else 0.2)
            slot.release()

    asyncio.run(train(plan, rollout))


@watched
def tools_in_parallel_through_a_pool(scene):
    plan = started(scene)
    slots = asyncio.Semaphore(4)

    async def call():
        with trace_span(None, plan.queue):
            await slots.acquire()
        await plan.stage(plan.tool, sigma=0.7, units=2)
        slots.release()

    async def rollout(sample):
        with trace_span(sample, plan.root):
            await asyncio.gather(*(call() for _ in range(plan.random.randint(1, 8))))

    asyncio.run(train(plan, rollout))


@watched
def errors_that_retries_mend(scene):
    plan = started(scene)

    async def rollout(sample):
        with trace_span(sample, plan.root):
            while True:
                with suppress(ConnectionError), trace_span(None, plan.reward):
                    await asyncio.sleep(plan.length_s())
                    if plan.random.random() > 0.4:
                        return
                    raise ConnectionError("429")
                await asyncio.sleep(0.3)

    asyncio.run(train(plan, rollout))


@watched
def some_rollouts_fail_in_every_step(scene):
    plan = started(scene)

    async def rollout(sample):
        with suppress(TimeoutError), trace_span(sample, plan.root):
            await plan.stage(plan.generate, sigma=0.8, units=5)
            if plan.random.random() < 0.15:
                raise TimeoutError

    asyncio.run(train(plan, rollout))


def ranks_job(plan, before_the_barrier):
    barrier = forking.Barrier(plan.ranks)

    def work(rank, step):
        with trace_span(None, plan.update, worker_rank=rank):
            before_the_barrier(rank, step)
            with trace_span(None, plan.collective):
                barrier.wait()

    Ranks(plan, work).train()


@watched_in_ci
def one_rank_saves_while_the_others_wait(scene):
    plan = started(scene)
    save = plan.random.choice(["save_checkpoint", "export_model"])

    def work(rank, step):
        plan.blocking_stage(plan.load, units=4)
        if rank == 0 and step % 8 == 7:
            plan.blocking_stage(save, units=130)

    ranks_job(plan, work)


@watched
def one_rank_validates_while_the_others_wait(scene):
    plan = started(scene)

    def work(rank, step):
        plan.blocking_stage(plan.load, units=4)
        if rank == 0 and step % 8 == 7:
            for sample in plan.samples(step, size=30, task="aime"):
                plan.blocking_stage(plan.generate, units=4, sample=sample)

    ranks_job(plan, work)


@watched
def ranks_of_uneven_speed(scene):
    plan = started(scene)

    def work(rank, step):
        plan.random.seed(f"{scene.seed} {rank} {step}")
        plan.blocking_stage(plan.load, sigma=0.8, units=8)

    ranks_job(plan, work)


@watched
def idle_workers(scene):
    plan = started(scene)

    def work_once(number):
        plan.blocking_stage(plan.reward, sample={"task_name": plan.task, "uid": f"early-{number}"})
        time.sleep(3600)

    for number in range(plan.ranks):
        in_process(work_once, number)
    asyncio.run(train(plan, single_turn(plan)))


@watched
def a_worker_that_waits_in_a_span_for_work(scene):
    plan = started(scene)

    def serve():
        for length_s in [0.05] * 5 + [3600]:
            with trace_span(None, "wait_for_request"):
                time.sleep(length_s)

    with trace_step(0):
        in_process(serve)
    asyncio.run(train(plan, single_turn(plan)))


@watched
def new_workers_for_each_step(scene):
    plan = started(scene)
    for step in plan.steps():
        with trace_step(step), trace_span(None, plan.buffer):
            samples = plan.samples(step, size=2)
            for worker in [in_process(plan.blocking_stage, plan.generate, 0.5, 30, each) for each in samples]:
                worker.join()


@watched
def a_driver_that_closes_and_then_ends_its_workers(scene):
    plan = started(scene)
    ranks = Ranks(plan, lambda rank, step: plan.blocking_stage(plan.update, units=4))
    ranks.train(steps=5)
    close_trace()
    for process in ranks.started:
        process.kill()
    for _ in plan.steps():
        time.sleep(0.1)


def two_hosts(scene, ahead_s):
    """The second host is a process with another name and a clock of its own."""
    plan = Plan(scene)

    def run(host, ahead_s):
        true_ns = time.time_ns
        time.time_ns = clock.time_ns = lambda: true_ns() + int(ahead_s * 1e9)
        time.time = lambda: time.time_ns() / 1e9
        socket.gethostname = lambda: host
        plan.task = host
        scene.trace(run_id="run", launch_id="launch")
        asyncio.run(train(plan, single_turn(plan, units=15)))
        close_trace()

    for host in [in_process(run, "node-a", 0), in_process(run, "node-b", ahead_s)]:
        host.join()


@watched
def a_clock_30_s_ahead(scene):
    two_hosts(scene, 30)


@watched
def a_clock_30_s_behind(scene):
    two_hosts(scene, -30)
