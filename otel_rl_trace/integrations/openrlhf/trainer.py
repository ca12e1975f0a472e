"""The steps and weight syncs of OpenRLHF's two trainers. Step n trains on version n-1 and makes version n."""

import time
from typing import Any

from otel_rl_trace.integrations.functions.hook import After, Arguments, Hook, Spanned
from otel_rl_trace.integrations.openrlhf import sampling
from otel_rl_trace.integrations.parts import steps, weights
from otel_rl_trace.integrations.parts.blocks import Nested
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.spans import trace_span

_resumed_from: int | None = None
# Only the asynchronous trainer sets it. It waits for a batch before it knows that there is another step.
_waiting_since_s: float | None = None


def loop(hook: Hook, arguments: Arguments) -> Block[None]:
    """The synchronous trainer's `fit`, which samples in its own process."""
    _start_after(arguments["global_step"])
    sampling.progress.begins_steps = True
    return steps.Loop()


def async_loop(hook: Hook, arguments: Arguments) -> Block[None]:
    """The asynchronous trainer's `fit`."""
    global _waiting_since_s
    _waiting_since_s = time.time()
    return steps.Loop()


def resume(hook: Hook, arguments: Arguments) -> Block[None]:
    """The reading of the checkpoint's state, which has the number of its step."""

    def note(states: Any) -> None:
        if states["global_step"]:
            _start_after(states["global_step"])

    return After(note)


def step(hook: Hook, arguments: Arguments) -> Block[None]:
    """The training on one batch. The synchronous trainer's step has been open since it began to sample."""
    steps.begin(arguments["global_step"] + 1, _waiting_since_s)
    if _waiting_since_s is not None:
        waited = {"timestamp_s": _waiting_since_s, "elapsed_s": time.time() - _waiting_since_s}
        with steps.inside(Spanned(trace_span(None, "train.wait_for_rollouts", **waited))):
            pass
    return steps.inside()


def save(hook: Hook, arguments: Arguments) -> Block[None]:
    """It is called after every step, and saves after some. For the asynchronous trainer it ends the step."""
    saving: Block[None] = Block()
    if arguments["global_step"] % arguments["self"].args.ckpt.save_steps == 0:
        saving = steps.phase(hook, arguments)
    if _waiting_since_s is None:
        return saving
    return Nested(After(_wait_again), saving)


def sync(hook: Hook, arguments: Arguments) -> Block[None]:
    """The trainer's side. Outside a step it sends the weights of a checkpoint."""
    version = steps.number() or _resumed_from
    return weights.sync(version, train_step=version)


def cycle(hook: Hook, arguments: Arguments) -> Block[None]:
    """A policy rank's side."""
    return weights.cycle("openrlhf", weights.callers_step())


def _start_after(step: int) -> None:
    global _resumed_from
    _resumed_from = step
    sampling.progress.next_step = step + 1


def _wait_again(result: None) -> None:
    global _waiting_since_s
    steps.end()
    _waiting_since_s = time.time()
