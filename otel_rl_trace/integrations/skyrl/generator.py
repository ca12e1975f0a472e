"""The rollouts of SkyRL's gym generator: an agent loop for each, or with `batched` one call for them all."""

from collections import Counter
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from otel_rl_trace.integrations.functions.hook import Arguments, Hook
from otel_rl_trace.integrations.parts import rollouts, steps
from otel_rl_trace.integrations.parts.blocks import Holding, Nested
from otel_rl_trace.integrations.parts.overrides import trace_override
from otel_rl_trace.integrations.parts.rollouts import Group, Sample
from otel_rl_trace.integrations.skyrl import trainer
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle


class Batch:
    """The groups of one call of the generator, by the prompt's id, and its samples in order."""

    def __init__(self, given: Any, is_batched: bool) -> None:
        metadata = given.get("batch_metadata")
        is_validation = metadata is not None and metadata.training_phase == "eval"
        step = trainer.global_step()
        self.is_batched = is_batched
        train_step = step
        self.model_step = step
        if is_validation:
            train_step = steps.number()  # none before the first step
        elif step is not None:
            self.model_step = step - 1
        self.groups: dict[str, Group] = {}
        self.samples: list[Sample] = []
        self._calls: Counter[str] = Counter()
        rows = zip(given["trajectory_ids"], given["env_classes"], given["env_extras"], strict=True)
        for trajectory, env_class, extras in rows:
            name = rollouts.group_id(step, trajectory.instance_id, is_validation=is_validation)
            first = Group(name, extras.get("data_source") or env_class, train_step, size=0)
            group = self.groups.setdefault(trajectory.instance_id, first)
            group.size += 1
            self.samples.append(group.sample(trajectory.repetition_id))

    def next_for(self, method: str) -> Sample:
        """The batched generator calls each method of its environments in the samples' order."""
        self._calls[method] += 1
        return self.samples[self._calls[method] - 1]

    def finish(self, span: SpanHandle, reward: Any, stop_reason: str) -> None:
        """Say how one rollout came out. Its reward may be given token by token."""
        if isinstance(reward, list):
            reward = sum(reward)
        status = "aborted" if stop_reason == "abort" else rollouts.status_of(stop_reason == "length")
        span.set(reward=reward, status=status)
        # If an asynchronous trainer takes it in a later step, the event `consumed` says so.
        span.set(model_step=self.model_step, staleness=0)


_batch: ContextVar[Batch | None] = ContextVar("otel_rl_trace_skyrl_batch", default=None)


def batch(hook: Hook, arguments: Arguments) -> Block[None]:
    """One call of the generator. It has a span only if the rollouts have no call of their own."""
    generator = arguments["self"]
    if type(generator).__module__ != ROLLOUT.module:
        trace_override(ROLLOUT, type(generator))
    found = Batch(arguments["input_batch"], generator.batched)
    for group in found.groups.values():
        if not group.is_validation:
            group.is_background = trainer.is_asynchronous()
            trainer.undecided.add(group)
    if not (found.is_batched and found.groups):
        return Holding(_batch, found)

    def finish(whole: SpanHandle, output: Any) -> None:
        for span, reward, reason in zip(whole.spans, output["rewards"], output["stop_reasons"], strict=True):
            found.finish(SpanHandle([span]), reward, reason)

    any_group = next(iter(found.groups.values()))
    return Nested(Holding(_batch, found), rollouts.root(hook, any_group, lambda: found.samples, finish))


def generate(hook: Hook, arguments: Arguments) -> Block[None]:
    """One call of the inference client, for one prompt or the whole batch."""
    if not rollouts.is_in_a_rollout():  # a generator that we do not know
        return Block()
    lengths = [len(prompt) for prompt in arguments["input_batch"]["prompt_token_ids"]]
    return hook.span(None, partial(_generated, lengths))


def environment(hook: Hook, arguments: Arguments) -> Block[None]:
    """A call of an environment's `init`, `step` or `close`, with its wait for a thread."""
    method = arguments["func"].__name__
    found = _batch.get()
    if found is None or not rollouts.is_in_a_rollout():
        return Block()
    sample = found.next_for(method) if found.is_batched else None
    finish = rollouts.environment_stepped if method == "step" else None
    return replace(hook, stage=f"{hook.stage}.{method}").span(sample, finish)


def tool(hook: Hook, arguments: Arguments) -> Block[None]:
    """One call of a tool, named for it."""
    name = arguments["name"]
    # The model may have written the name, so one that is no tool's is not recorded.
    if arguments["self"].get_tool(name) is None:
        name = "unknown"
    return replace(hook, stage=f"{hook.stage}.{name}").span()


def _agent_loop(hook: Hook, arguments: Arguments) -> Block[None]:
    found = _batch.get()
    trajectory = arguments.get("trajectory_id")
    if found is None or trajectory is None:
        return Block()
    group = found.groups[trajectory.instance_id]

    def finish(span: SpanHandle, output: Any) -> None:
        last = getattr(output, "step_outputs", [output])[-1]
        found.finish(span, last.reward, last.stop_reason)

    return rollouts.root(hook, group, partial(group.sample, trajectory.repetition_id), finish)


def _generated(prompt_lengths: list[int], whole: SpanHandle, output: Any) -> None:
    if len(whole.spans) != len(prompt_lengths):  # an environment's own use of the engine
        return
    for span, length, response in zip(whole.spans, prompt_lengths, output["response_ids"], strict=True):
        SpanHandle([span]).set(input_tokens=length, output_tokens=len(response))


ROLLOUT = Hook(
    "skyrl.train.generators.skyrl_gym_generator:SkyRLGymGenerator.agent_loop",
    "rollout",
    _agent_loop,
    ("trajectory_id",),
)
