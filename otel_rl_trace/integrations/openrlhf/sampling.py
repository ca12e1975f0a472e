"""Where OpenRLHF sends prompts to its engines. Only here are a prompt's step, task and purpose known."""

from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from otel_rl_trace.integrations.functions.hook import After, Arguments, Hook
from otel_rl_trace.integrations.openrlhf.carrying import Carrying
from otel_rl_trace.integrations.parts import steps
from otel_rl_trace.integrations.parts.blocks import Holding
from otel_rl_trace.integrations.parts.rollouts import Group, group_id
from otel_rl_trace.tracing.block import Block


@dataclass
class Progress:
    """How far this process's sampler has come."""

    next_step: int | None = None
    begins_steps: bool = False


class Batch:
    """The groups that one call of the sampler has sent, each with its prompt."""

    def __init__(self, dataloader: Any, train_step: int | None, is_validation: bool) -> None:
        self._tasks = _tasks_by_prompt(dataloader.dataset)
        self._train_step = train_step
        self._is_validation = is_validation
        self.sent: list[tuple[str, Group]] = []

    def add(self, prompt: str, size: int) -> Group:
        name = group_id(next(_groups), is_validation=self._is_validation)
        group = Group(name, self._tasks.get(prompt), self._train_step, size)
        self.sent.append((prompt, group))
        return group


progress = Progress()

_groups = count()
_batch: ContextVar[Batch | None] = ContextVar("otel_rl_trace_openrlhf_batch", default=None)
_tasks: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()


def async_loop(hook: Hook, arguments: Arguments) -> Block[None]:
    """The asynchronous sampler's `fit`. After a resume it is not told the step."""
    if arguments["total_consumed_prompts"] == 0:
        progress.next_step = 1
    return Block()


def batch(hook: Hook, arguments: Arguments) -> Block[None]:
    """The sampling for one step."""
    sampler = arguments["self"]
    if _is_at_the_end(sampler):
        return Block()
    if progress.begins_steps and progress.next_step is not None:
        steps.begin(progress.next_step)
    sending = Batch(sampler.prompts_dataloader, progress.next_step, is_validation=False)

    def finish(result: Any) -> None:
        if result[0] and progress.next_step is not None:
            progress.next_step += 1
        kept = {sample.prompts[0] for sample in [*result[0], *sampler._sample_buffer]}
        for prompt, group in sending.sent:
            if prompt not in kept:
                group.mark_filtered()

    return steps.inside(hook.span(), Holding(_batch, sending), After(finish))


def validation(hook: Hook, arguments: Arguments) -> Block[None]:
    """The sampling of the whole validation set."""
    sending = Batch(arguments["self"].eval_dataloader, steps.number(), is_validation=True)
    return steps.inside(hook.span(), Holding(_batch, sending))


def send(hook: Hook, arguments: Arguments) -> Block[None]:
    """Any call of an actor. One for a prompt takes the prompt's group along."""
    sending = _batch.get()
    if sending is None or "num_samples" not in arguments:
        return Block()
    return Carrying(sending.add(arguments["prompt"], arguments["num_samples"]))


def _is_at_the_end(sampler: Any) -> bool:
    """Whether this call will only find that the prompts have run out, and so is no step."""
    prompts = getattr(sampler, "_dataloader_iter", None)
    return prompts is not None and prompts._num_yielded >= len(prompts) and not sampler._sample_buffer


def _tasks_by_prompt(dataset: Any) -> dict[str, str]:
    """The sampler drops each prompt's `datasource`, so look it up as OpenRLHF's own validation does."""
    if dataset not in _tasks:
        _tasks[dataset] = dict(zip(dataset.prompts, dataset.datasources, strict=True))
    return _tasks[dataset]
