"""A real job with contention, which can be run with each of the changes that `whatif` predicts.

Engines are processes with a few slots each, reached over sockets. Work is sleep, so that times hold
on a busy machine, and each rollout's lengths depend on the seed alone.
"""

import asyncio
import json
import multiprocessing
import random
import socket
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

import otel_rl_trace as rl
import otel_rl_trace.integrations  # once, and not in each fork

_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Job:
    seed: int = 0
    steps: int = 2
    rollouts: int = 32
    turns: int = 2  # at most
    engines: int = 2
    engine_slots: int = 4
    queue_span: bool = True  # otherwise the wait for a slot is hidden in the engine's span
    rollout_slots: int | None = None
    judge_slots: int | None = None  # with these, judging begins once all rollouts are done
    generate_s: float = 0.3  # the median
    spread: float = 0.7
    tool_s: float = 0.15
    judge_s: float = 0.1
    update_s: float = 1.2
    sync_s: float = 0.2
    scale: float = 1  # of all these times
    faster: dict = field(default_factory=dict)
    time_limit_s: float | None = None
    dropped_share: float = 0
    overlap: bool = False

    async def work(self, stage, seconds):
        await asyncio.sleep(self.scale * seconds / self.faster.get(stage, 1))


def run_together(jobs):
    """Runs each job, given with its trace's folder. Returns their mean step times by their own clocks."""
    all_ready = _FORK.Barrier(len(jobs))
    times = _FORK.Array("d", len(jobs))

    def run(number):
        def wait_to_begin():
            all_ready.wait(300)  # starting up takes most of a job's CPU, and a step's start most of the rest
            time.sleep(0.15 * jobs[number][0].scale * number)

        times[number] = _run(*jobs[number], wait_to_begin)

    drivers = [_FORK.Process(target=run, args=(number,)) for number in range(len(jobs))]
    for driver in drivers:
        driver.start()
    for driver in drivers:
        driver.join()
    if any(driver.exitcode for driver in drivers):
        sys.exit("a job failed")
    return list(times)


def _run(job, folder, wait_to_begin):
    rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=folder, min_free_mb=0))
    pairs = [socket.socketpair() for _ in range(job.engines)]
    engines = [_FORK.Process(target=_serve, args=(job, rank, pair[1])) for rank, pair in enumerate(pairs)]
    for engine in engines:
        engine.start()
    try:
        return asyncio.run(_Driver(job).train([pair[0] for pair in pairs], wait_to_begin))
    finally:
        rl.close_trace()
        for engine in engines:
            engine.kill()
            engine.join()


def _serve(job, rank, connection):
    slots = asyncio.Semaphore(job.engine_slots)

    async def generate(request):
        with rl.use_context(request["context"]):
            if job.queue_span:
                with rl.trace_span(None, "engine.queue"):
                    await slots.acquire()
            with rl.trace_span(None, "engine.generate", worker_rank=rank) as span:
                if not job.queue_span:
                    await slots.acquire()
                try:
                    await job.work("engine.generate", request["seconds"])
                finally:
                    slots.release()
                span.set(output_tokens=round(1000 * request["seconds"]))

    async def answer(request, writer):
        await generate(request)
        writer.write(b"%d\n" % request["uid"])

    async def serve():
        reader, writer = await asyncio.open_connection(sock=connection)
        running = {}
        async for line in reader:
            request = json.loads(line)
            if "seconds" in request:
                running[request["uid"]] = asyncio.ensure_future(answer(request, writer))
            else:
                running[request["uid"]].cancel()

    asyncio.run(serve())


def _send(writer, **message):
    writer.write(json.dumps(message).encode() + b"\n")


class _Driver:
    def __init__(self, job):
        self.job = job
        self.engines = []
        self.listening = []
        self.answers = {}
        self.rollout_slots = asyncio.Semaphore(job.rollout_slots) if job.rollout_slots else nullcontext()
        self.judge_slots = asyncio.Semaphore(job.judge_slots) if job.judge_slots else nullcontext()

    async def train(self, connections, wait_to_begin):
        for connection in connections:
            reader, writer = await asyncio.open_connection(sock=connection)
            self.engines.append(writer)
            self.listening.append(asyncio.ensure_future(self.listen(reader)))
        for uid in range(-len(self.engines), 0):  # a process's first span takes longer
            with rl.trace_span({"uid": uid}, "warm_up"):
                await self.request(uid, 0)
        wait_to_begin()
        began_s = time.monotonic()
        for step in range(self.job.steps):
            with rl.trace_step(step):
                if self.job.overlap:  # it trains on the rollouts of the step before
                    await asyncio.gather(self.collect(step), self.phase("update", self.job.update_s))
                else:
                    await self.collect(step)
                    await self.phase("update", self.job.update_s)
                await self.phase("sync_weights", self.job.sync_s)
        return (time.monotonic() - began_s) / self.job.steps

    async def phase(self, name, seconds):
        with rl.trace_span(None, name):
            await self.job.work(name, seconds)

    async def collect(self, step):
        count = self.job.rollouts
        running = [asyncio.ensure_future(self.limited(step * count + number)) for number in range(count)]
        finishing = asyncio.as_completed(running)
        done = [await next(finishing) for _ in range(count - round(self.job.dropped_share * count))]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
        if self.job.judge_slots:
            await asyncio.gather(*(self.judge({"uid": uid}) for uid in done if uid is not None))

    async def limited(self, uid):
        """The uid, unless the rollout ran out of time."""
        async with self.rollout_slots:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.rollout(uid), self.job.time_limit_s)
                return uid

    async def rollout(self, uid):
        chance = random.Random(f"{self.job.seed} {uid}")
        with rl.trace_span({"uid": uid}, "rollout"):
            for turn in range(chance.randint(1, self.job.turns)):
                if turn:
                    await self.phase("tool", self.job.tool_s * chance.uniform(0.5, 1.5))
                await self.request(uid, self.job.generate_s * chance.lognormvariate(0, self.job.spread))
            if not self.job.judge_slots:
                await self.judge(None)

    async def request(self, uid, seconds):
        with rl.trace_span(None, "request"):
            engine = self.engines[uid % len(self.engines)]
            self.answers[uid] = asyncio.get_running_loop().create_future()
            _send(engine, uid=uid, context=rl.inject_context(), seconds=seconds)
            try:
                await self.answers[uid]
            except asyncio.CancelledError:
                _send(engine, uid=uid)  # which frees its slot
                raise

    async def listen(self, reader):
        async for line in reader:
            with suppress(asyncio.InvalidStateError):  # it was cancelled meanwhile
                self.answers[int(line)].set_result(None)

    async def judge(self, sample):
        async with self.judge_slots:
            with rl.trace_span(sample, "judge"):
                await self.job.work("judge", self.job.judge_s)


if __name__ == "__main__":
    print(json.dumps(run_together([(Job(**job), folder) for job, folder in json.loads(sys.argv[1])])))
