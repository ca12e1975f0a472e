"""AReaL's steps and weight syncs. Steps count from 0, and step n makes version n+1.

Its loop is one function, but it names each phase to its own profiler, even when that is off.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from otel_rl_exporters.format.attributes import ROLE
from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.integrations.parts import steps, weights
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.spans import trace_span

_FIRST = "train.rollout"
_SYNC = "train.update_weights"
# From AReaL's name to ours and the role.
_PHASES = {
    _FIRST: ("train.wait_for_rollouts", None),
    "train.ref_logp": ("train.ref_log_prob", "training"),
    "train.recompute_logp": ("train.old_log_prob", "training"),
    "train.compute_values": ("train.values", "training"),
    "train.compute_advantage": ("train.advantage", "training"),
    "train.ppo_update": ("train.update", "training"),
    "train.critic_ppo_update": ("train.update_critic", "training"),
    "train.save": ("checkpoint.export", "checkpoint"),
    "train.checkpoint": ("checkpoint", "checkpoint"),
}

_guard = Guard("recording a phase of AReaL's step")


def loop(hook: Hook, arguments: Arguments) -> Block[None]:
    """The trainer's `train`."""
    return steps.Loop()


def scope(original: Callable[..., Any], /, name: str, *args: Any, **kwargs: Any) -> Any:
    """Wraps `trace_scope`."""
    theirs = original(name, *args, **kwargs)
    with _guard:
        if name in _PHASES or name == _SYNC:
            return _both(_phase(name, kwargs["args"]["global_step"]), theirs)
    return theirs


def cycle(hook: Hook, arguments: Arguments) -> Block[None]:
    """A training rank's side of a sync."""
    meta = arguments["meta"]
    return weights.cycle(f"areal.{meta.type}", meta.version)


def _phase(name: str, step: int) -> Block[None]:
    if name == _SYNC:
        return weights.sync(step + 1, train_step=step)
    if name == _FIRST:
        steps.begin(step)
    stage, role = _PHASES[name]
    return steps.inside(Spanned(trace_span(None, stage, **{ROLE: role})))


@contextmanager
def _both(ours: Block[None], theirs: Any) -> Iterator[Any]:
    with ours, theirs as entered:
        yield entered
