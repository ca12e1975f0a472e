"""The driver: sample, roll out, learn, send the weights, and again."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import ray

from otel_rl_trace.demo import actors
from otel_rl_trace.demo.policy import PROMPT_TOKENS, VOCABULARY, Sample
from otel_rl_trace.tracing.decorator import trace_function
from otel_rl_trace.tracing.handle import current_span
from otel_rl_trace.tracing.spans import trace_span, trace_step

GROUPS, GROUP_SIZE, WORKERS = 6, 8, 2


@dataclass(frozen=True)
class StepResult:
    step: int
    reward: float
    rollouts: int
    seconds: float


class Job:
    def __init__(self, seed: int) -> None:
        self._chance = random.Random(seed)
        self._workers = [actors.start(actors.RolloutWorker, rank) for rank in range(WORKERS)]
        self._controller = actors.start(actors.Controller, self._workers)
        self._judger, self._learner = actors.start(actors.Judger), actors.start(actors.Learner)
        everyone = [*self._workers, self._controller, self._judger, self._learner]
        ray.get([actor.__ray_ready__.remote() for actor in everyone])

    async def run(self, steps: int, report: Callable[[StepResult], None]) -> None:
        for step in range(steps):
            began = time.monotonic()
            with trace_step(step) as span:
                with trace_span(None, "step.rollouts"):
                    groups = await asyncio.gather(*(self._group(step * GROUPS + n) for n in range(GROUPS)))
                with trace_span(None, "step.learn"):
                    await self._learner.update.remote(groups)
                with trace_span(None, "step.refit"):
                    await self._refit(step + 1)
                rewards = [sample.reward for group in groups for sample in group]
                span.set(reward=statistics.fmean(rewards))
            report(StepResult(step, statistics.fmean(rewards), len(rewards), time.monotonic() - began))

    async def _group(self, group_id: int) -> list[Sample]:
        samples = self._sample(group_id)
        with trace_span(samples, "producer.generate_group"):
            samples[:] = await asyncio.gather(*map(self._rollout, samples))
        return samples

    @trace_function("sampler.sample_group")
    def _sample(self, group_id: int) -> list[Sample]:
        prompt = self._chance.choices(range(VOCABULARY), k=PROMPT_TOKENS)
        return [Sample(self._chance.getrandbits(128), group_id, prompt) for _ in range(GROUP_SIZE)]

    @trace_function("rollout")
    async def _rollout(self, sample: Sample) -> Sample:
        generated = await self._controller.generate.remote(sample)
        judged: Sample = await self._judger.judge.remote(generated)
        current_span().set(reward=judged.reward)
        return judged

    async def _refit(self, version: int) -> None:
        weights = self._learner.weights.remote()
        # In a list, so that each worker fetches the bytes itself.
        await asyncio.gather(*(worker.refit.remote(version, [weights]) for worker in self._workers))
