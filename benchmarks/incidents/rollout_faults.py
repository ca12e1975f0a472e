"""One rollout hangs, never stops, or keeps from the others what they need."""

import asyncio
import itertools
import threading
import time
from contextlib import suppress

from otel_rl_trace import trace_span, trace_step

from .incident import fault
from .jobs import next_line, started, train, train_in_threads


def agent_with_a_hung_tool(plan, sigma=0.2):
    async def call_tool(sample):
        if plan.is_bad(sample):
            plan.blame_rollout(plan.tool, says=next_line())
            await asyncio.Event().wait()
        await asyncio.sleep(plan.length_s())

    async def rollout(sample):
        with trace_span(sample, plan.root):
            for _ in range(plan.turns):
                await plan.stage(plan.generate, sigma)
                with trace_span(None, plan.tool):
                    await asyncio.wait_for(call_tool(sample), 3600)

    return rollout


@fault(quick=True)
def hung_tool(scene):
    plan = started(scene)
    asyncio.run(train(plan, agent_with_a_hung_tool(plan)))


@fault()
def hung_tool_with_no_steps(scene):
    plan = started(scene)
    asyncio.run(train(plan, agent_with_a_hung_tool(plan), gives_steps=False))


@fault()
def hung_tool_among_heavy_tails(scene):
    plan = started(scene)
    asyncio.run(train(plan, agent_with_a_hung_tool(plan, sigma=1)))


@fault()
def hung_tool_beside_a_longer_task(scene):
    plan = started(scene)

    async def long_rollouts():
        for uid in itertools.count():
            with trace_span({"task_name": "long", "uid": uid}, plan.root):
                await plan.stage(plan.tool, sigma=0.1, units=150)

    async def both():
        await asyncio.gather(long_rollouts(), train(plan, agent_with_a_hung_tool(plan)))

    asyncio.run(both())


@fault()
def hung_tool_in_validation(scene):
    plan = started(scene)
    rollout = agent_with_a_hung_tool(plan)

    async def run():
        for step in itertools.count():
            with trace_step(step), trace_span(None, "validate" if step == plan.bad_step else plan.buffer):
                await asyncio.gather(*map(rollout, plan.samples(step)))

    asyncio.run(run())


@fault()
def hung_reward_in_a_thread(scene):
    plan = started(scene)

    def rollout(sample):
        plan.blocking_stage(plan.generate, sample=sample)
        with trace_span(sample, plan.reward):
            if plan.is_bad(sample):
                plan.blame_rollout(plan.reward, says=next_line())
                time.sleep(3600)
            time.sleep(plan.length_s())

    train_in_threads(plan, rollout)


@fault()
def hung_between_stages(scene):
    plan = started(scene)

    async def rollout(sample):
        with trace_span(sample, plan.root):
            await plan.stage(plan.generate)
            if plan.is_bad(sample):
                plan.blame_rollout(says=next_line())
                await asyncio.sleep(3600)
            await plan.stage(plan.reward)

    asyncio.run(train(plan, rollout))


@fault()
def hung_reward_in_a_batch(scene):
    """All of a step's rollouts are open while each is scored in turn."""
    plan = started(scene)
    for step in itertools.count():
        samples = plan.samples(step)
        with trace_step(step), trace_span(samples, plan.root):
            plan.blocking_stage(plan.generate)
            for sample in samples:
                with trace_span(sample, plan.reward):
                    if plan.is_bad(sample):
                        plan.blame_rollout(plan.reward, says=next_line())
                        time.sleep(3600)


@fault()
def hung_update_with_episodes_open(scene):
    plan = started(scene)

    async def episodes(slot, ticks):
        for number in itertools.count():
            with trace_span({"task_name": plan.task, "uid": f"{slot}-{number}"}, plan.root):
                for _ in range(1 + slot % 2):
                    await ticks.get()
                    await plan.stage(plan.tool)
                    ticks.task_done()

    async def run():
        queues = [asyncio.Queue() for _ in range(plan.size)]
        tasks = [asyncio.create_task(episodes(*pair)) for pair in enumerate(queues)]
        for step in itertools.count():
            with trace_step(step):
                for ticks in queues:
                    ticks.put_nowait(step)
                await asyncio.gather(*(ticks.join() for ticks in queues))
                with trace_span(None, plan.update, role="training"):
                    if step == plan.bad_step + 2:
                        scene.planted(culprit={"stage": plan.update}, victims=[{"stage": plan.root}])
                        await asyncio.wait(tasks)
                    await asyncio.sleep(plan.length_s())

    asyncio.run(run())


def turns_of(plan, sample):
    if not plan.is_bad(sample):
        return range(plan.random.randint(1, plan.turns))
    plan.blame_rollout(code="endless_turns")
    return itertools.count()


@fault(quick=True)
def endless_agent(scene):
    plan = started(scene)

    async def rollout(sample):
        with trace_span(sample, plan.root):
            for _ in turns_of(plan, sample):
                await plan.stage(plan.generate)
                await plan.stage(plan.tool)

    asyncio.run(train(plan, rollout))


@fault()
def endless_agent_with_no_span_around_it(scene):
    plan = started(scene)

    def rollout(sample):
        for _ in turns_of(plan, sample):
            plan.blocking_stage(plan.generate, sample=sample)
            plan.blocking_stage(plan.tool, sample=sample)

    train_in_threads(plan, rollout, gives_steps=False)


@fault()
def retry_loop(scene):
    plan = started(scene)

    async def score(sample):
        with trace_span(None, plan.reward):
            await asyncio.sleep(plan.length_s())
            if plan.is_bad(sample):
                plan.blame_rollout(plan.reward, code="retry_loop", says=next_line())
                raise ConnectionError("413: the request is too large")

    async def rollout(sample):
        with trace_span(sample, plan.root):
            await plan.stage(plan.generate)
            while True:
                with suppress(ConnectionError):
                    return await score(sample)
                await asyncio.sleep(0.1)

    asyncio.run(train(plan, rollout))


@fault()
def whole_rollout_retried_for_ever(scene):
    """It backs off with nothing open."""
    plan = started(scene)

    def rollout(sample):
        while True:
            with suppress(ValueError), trace_span(sample, plan.root), trace_span(None, plan.generate):
                time.sleep(plan.length_s())
                if not plan.is_bad(sample):
                    return
                plan.blame_rollout(plan.generate, code="retry_loop")
                raise ValueError("the prompt is longer than the context")
            time.sleep(0.25)

    train_in_threads(plan, rollout, gives_steps=plan.random.choice([True, False]))


@fault()
def phase_retried_for_ever(scene):
    plan = started(scene)
    upload = plan.random.choice(["upload_checkpoint", "publish", "push_weights"])
    for step in itertools.count():
        with trace_step(step):
            plan.blocking_stage(plan.generate, sample=plan.samples(step))
            while True:
                with suppress(OSError), trace_span(None, upload):
                    if step < plan.bad_step:
                        break
                    scene.planted(culprit={"stage": upload}, code="retry_loop")
                    raise OSError(28, "No space left on device")
                time.sleep(0.1)


def pool_job(plan, *, shows_the_wait, asks_for_more):
    """The bad rollout takes every slot. It hangs in each, or else waits for one more while it holds them."""
    count = plan.random.randint(2, 5)
    slots = asyncio.Semaphore(count)

    async def take_slot():
        if not shows_the_wait:
            return await slots.acquire()
        with trace_span(None, plan.queue):
            await slots.acquire()

    async def use_slot(work):
        await take_slot()
        with trace_span(None, plan.tool):
            await work()
        slots.release()

    async def hold():
        await asyncio.sleep(0.3)
        plan.blame_rollout()
        await (use_slot(hold) if asks_for_more else asyncio.Event().wait())

    async def rollout(sample):
        with trace_span(sample, plan.root):
            if plan.is_bad(sample):
                await asyncio.gather(*(use_slot(hold) for _ in range(count)))
            await plan.stage(plan.generate)
            await use_slot(lambda: asyncio.sleep(plan.length_s()))

    asyncio.run(train(plan, rollout))


@fault(quick=True)
def pool_held(scene):
    pool_job(started(scene), shows_the_wait=True, asks_for_more=False)


@fault()
def pool_held_with_no_span_for_the_wait(scene):
    pool_job(started(scene), shows_the_wait=False, asks_for_more=False)


@fault()
def pool_held_by_one_that_wants_more(scene):
    pool_job(started(scene), shows_the_wait=True, asks_for_more=True)


@fault()
def slots_never_given_back(scene):
    plan = started(scene)
    slots = asyncio.Semaphore(plan.random.randint(3, 6))

    async def rollout(sample):
        with trace_span(sample, plan.root):
            while True:
                with trace_span(None, plan.queue):
                    await slots.acquire()
                await plan.stage(plan.tool)
                if not plan.is_bad(sample):
                    return slots.release()
                plan.blame_rollout()

    asyncio.run(train(plan, rollout))


@fault()
def slot_held_in_untraced_code(scene):
    plan = started(scene)
    slot = asyncio.Lock()

    async def rollout(sample):
        with trace_span(sample, plan.root):
            for _ in range(plan.turns):
                await plan.stage(plan.generate)
                async with slot:
                    if plan.is_bad(sample):
                        plan.blame_rollout(says=next_line())
                        await asyncio.sleep(3600)

    asyncio.run(train(plan, rollout))


@fault()
def group_waits_for_one_that_failed(scene):
    plan = started(scene)

    async def rollout(sample, done):
        with suppress(KeyError), trace_span(sample, plan.root):
            await plan.stage(plan.generate)
            with trace_span(None, plan.reward):
                if plan.is_bad(sample):
                    plan.blame_rollout(plan.reward, code="wait_cannot_end", says=next_line())
                    raise KeyError("answer")
            done.release()

    async def run():
        for step in itertools.count():
            samples = plan.samples(step)
            done = asyncio.Semaphore(0)
            with trace_step(step), trace_span(samples, "group"):
                for _ in await asyncio.gather(*(rollout(sample, done) for sample in samples)):
                    await done.acquire()

    asyncio.run(run())


@fault()
def lock_held_inside_a_stage(scene):
    plan = started(scene)
    lock = threading.Lock()

    def rollout(sample):
        with trace_span(sample, plan.root), trace_span(None, plan.reward):
            for _ in range(plan.turns):
                with lock:
                    if plan.is_bad(sample):
                        plan.blame_rollout(plan.reward, says=next_line())
                        time.sleep(3600)
                time.sleep(plan.length_s())

    train_in_threads(plan, rollout)


@fault(quick=True)
def loop_blocked_for_good(scene):
    plan = started(scene)

    async def rollout(sample):
        with trace_span(sample, plan.root):
            await plan.stage(plan.generate, units=1 if plan.is_bad(sample) else 4)
            with trace_span(None, plan.reward):
                await asyncio.sleep(0.01)
                if plan.is_bad(sample):
                    plan.blame_rollout(plan.reward, code="event_loop_blocked", says=next_line())
                    time.sleep(3600)

    asyncio.run(train(plan, rollout))


@fault()
def synchronous_client(scene):
    plan = started(scene)

    async def rollout(sample):
        with trace_span(sample, plan.root):
            for _ in range(100):
                plan.blocking_stage(plan.generate, units=25)
                await plan.stage(plan.tool)

    scene.planted(culprit={"stage": plan.generate}, victims=[{"stage": plan.tool}], code="event_loop_blocked")
    asyncio.run(train(plan, rollout))
