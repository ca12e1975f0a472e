"""A trainer's steps and their phases, which are the blocks that verl itself times."""

import weakref
from collections.abc import Callable, Generator
from typing import Any

from otel_rl_exporters.format.attributes import ROLE
from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.spans import trace_span, trace_step

# The span and role for each timer that verl logs as `timing_s/<name>`.
_PHASES = {
    "gen": ("train.wait_for_rollouts", None),
    "old_log_prob": ("train.old_log_prob", "training"),
    "ref": ("train.ref_log_prob", "training"),
    "values": ("train.values", "training"),
    "adv": ("train.advantage", "training"),
    "update_critic": ("train.update_critic", "training"),
    "update_actor": ("train.update", "training"),
    "save_checkpoint": ("checkpoint", "checkpoint"),
}

_trainer: Callable[[], Any] | None = None  # a weak reference to this process's
_guard = Guard("following verl's timers")


def new_trainer(hook: Hook, arguments: Arguments) -> Block[None]:
    """Remember the trainer, since a timer is not told the step's number."""
    global _trainer
    _trainer = weakref.ref(arguments["self"])
    return Block()


def current_step() -> int | None:
    """The number under which this process's trainer will log what it is doing."""
    if _trainer is None:
        return None
    return getattr(_trainer(), "global_steps", None)


def timer(original: Callable[..., Generator[None, None, None]], name: str, timing_raw: Any) -> Any:
    """The generator behind `with marked_timer(name, ...)`. The span is current while it is suspended."""
    with _block_for(name):
        return (yield from original(name, timing_raw))


def validation(hook: Hook, arguments: Arguments) -> Spanned:
    """verl validates after the step that it times, so this is a second root in that step's trace."""
    return hook.step(arguments["self"].global_steps)


def on_a_rank(hook: Hook, arguments: Arguments) -> Spanned:
    """One worker's share of a phase."""
    return hook.span(worker_rank=arguments["self"].rank)


def _block_for(name: str) -> Block[Any]:
    with _guard:
        if name == "step" and (number := current_step()) is not None:
            return trace_step(number)
        if name in _PHASES:
            span, role = _PHASES[name]
            return trace_span(None, span, **{ROLE: role})
    return Block()
