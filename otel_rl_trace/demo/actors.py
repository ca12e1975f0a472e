"""The job's Ray actors. Their sleeps stand for an engine's and a reward model's time; all else is real."""

import asyncio
import random
from typing import Any

import ray

from otel_rl_trace.demo.policy import Policy, Sample, score
from otel_rl_trace.tracing.decorator import trace_function
from otel_rl_trace.tracing.handle import current_span
from otel_rl_trace.tracing.spans import trace_span

_ENGINE_SLOTS = 16
_SECONDS_A_TOKEN = 0.0006
_MOST_TOKENS = 2000


class RolloutWorker:
    def __init__(self, rank: int) -> None:
        self._rank, self._policy, self._version = rank, Policy(), 0
        self._slots = asyncio.Semaphore(_ENGINE_SLOTS)

    @trace_function("worker.generate", trace_kwargs_getter=lambda self, sample: {"worker_rank": self._rank})
    async def generate(self, sample: Sample) -> Sample:
        chance = random.Random(sample.uid)
        sample.model_step = self._version
        async with trace_span(None, "engine.queue"):
            await self._slots.acquire()
        try:
            async with trace_span(None, "engine.generate") as span:
                # A reasoning model's lengths have a long tail, and the step waits for the longest.
                tokens = min(int(chance.lognormvariate(4.6, 0.9)) + 1, _MOST_TOKENS)
                await asyncio.sleep(tokens * _SECONDS_A_TOKEN)
                sample.response = self._policy.respond(sample.prompt, chance)
                span.set(input_tokens=len(sample.prompt), output_tokens=tokens)
        finally:
            self._slots.release()
        return sample

    async def refit(self, version: int, weights: list[Any]) -> None:
        self._policy.load(await weights[0])
        self._version = version


class Controller:
    """Sends each sample to the worker with the fewest in flight."""

    def __init__(self, workers: list[Any]) -> None:
        self._workers, self._in_flight = workers, [0] * len(workers)

    @trace_function("controller.generate")
    async def generate(self, sample: Sample) -> Sample:
        rank = self._in_flight.index(min(self._in_flight))
        self._in_flight[rank] += 1
        try:
            generated: Sample = await self._workers[rank].generate.remote(sample)
            return generated
        finally:
            self._in_flight[rank] -= 1


class Judger:
    @trace_function("judger.judge")
    async def judge(self, sample: Sample) -> Sample:
        await asyncio.sleep(random.Random(sample.uid).uniform(0.005, 0.02))
        sample.reward, sample.status = score(sample), "completed"
        current_span().set(reward=sample.reward)
        return sample


class Learner:
    def __init__(self) -> None:
        self._policy = Policy()

    def update(self, groups: list[list[Sample]]) -> None:
        with trace_span(None, "learner.update"):
            self._policy.improve(groups)

    def weights(self) -> bytes:
        return self._policy.to_bytes()


def start(cls: type, *args: Any) -> Any:
    return ray.remote(num_cpus=0)(cls).remote(*args)
