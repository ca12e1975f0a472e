"""The steps and weight syncs of SkyRL's two trainers. Step n makes version n."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from otel_rl_trace.integrations.functions.hook import After, Arguments, Hook
from otel_rl_trace.integrations.parts import steps, weights
from otel_rl_trace.integrations.parts.blocks import Holding, Nested
from otel_rl_trace.integrations.parts.rollouts import Undecided, group_id
from otel_rl_trace.tracing.block import Block

undecided = Undecided()

_VALIDATION = Hook("skyrl.train.trainer:RayPPOTrainer.eval", "validation", role="validation", always=True)
_trainer: ContextVar[Any] = ContextVar("otel_rl_trace_skyrl_trainer", default=None)


def global_step() -> int | None:
    """The count of the trainer whose loop this is in. Before the first step, it is that of the checkpoint."""
    if (trainer := _trainer.get()) is None:
        return steps.number()
    return int(trainer.global_step)


def is_asynchronous() -> bool:
    """Whether this is in the loop of a trainer that generates ahead."""
    return getattr(_trainer.get(), "max_staleness_steps", 0) > 0


def loop(hook: Hook, arguments: Arguments) -> Block[None]:
    """A trainer's `train`."""
    return Nested(Holding(_trainer, arguments["self"]), steps.Loop())


def first_phase(hook: Hook, arguments: Arguments) -> Block[None]:
    """A phase that begins the trainer's step, unless an earlier one has."""
    steps.begin(arguments["self"].global_step)
    return steps.phase(hook, arguments)


def collect(hook: Hook, arguments: Arguments) -> Block[None]:
    """The asynchronous trainer takes a step's groups. Only now is their staleness known."""
    step = arguments["self"].global_step

    def finish(result: Any) -> None:
        kept, dropped, has_run_out = result
        if has_run_out:  # too few are left for a step
            dropped = [*dropped, *kept]
            kept = []
        for each in kept:
            scheduled = each.global_step_when_scheduled
            if group := undecided.pop(group_id(scheduled, each.uid, is_validation=False), None):
                group.mark("consumed", train_step=step, staleness=step - scheduled)
        for each in dropped:
            _mark_filtered(each.global_step_when_scheduled, each.uid)

    return Nested(After(finish), first_phase(hook, arguments))


def resample(hook: Hook, arguments: Arguments) -> Block[None]:
    """Dynamic sampling, which drops groups from a batch."""
    trainer = arguments["self"]
    given = set(arguments["uids"])

    def finish(result: Any) -> None:
        _, kept, wants_more = result
        if wants_more:
            kept = trainer.dynamic_sampling_state.get("collected_uids", ())
        for uid in sorted(given.difference(kept)):
            _mark_filtered(trainer.global_step, uid)

    return After(finish)


async def validate(original: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `eval`. Under `torch.no_grad` it looks like a plain function, so a hook would not await it."""
    with steps.inside(_VALIDATION.span()):
        return await original(*args, **kwargs)


def sync(hook: Hook, arguments: Arguments) -> Block[None]:
    """The trainer's side."""
    return weights.sync(global_step(), train_step=global_step())


def cycle(hook: Hook, arguments: Arguments) -> Block[None]:
    """A policy rank's side."""
    return weights.cycle("skyrl", weights.callers_step())


def _mark_filtered(step: int, uid: str) -> None:
    if group := undecided.pop(group_id(step, uid, is_validation=False), None):
        group.mark_filtered()
