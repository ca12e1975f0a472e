"""XTuner's steps, phases and weight sync. A step has no function, but each part has a timer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from otel_rl_exporters.format.attributes import ROLE
from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.functions.hook import Arguments, Hook
from otel_rl_trace.integrations.parts.blocks import Holding, Nested
from otel_rl_trace.integrations.sync import RankSync
from otel_rl_trace.refit import refit_phase
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.scope import current_scope
from otel_rl_trace.tracing.spans import trace_span, trace_step

# By timer: the span's name and role.
_PHASES = {
    "produce_batch": ("train.rollout", None),
    "get_batch": ("train.wait_for_rollouts", None),
    "pause_produce": ("train.drain", "weight_sync"),
    "onload": ("train.onload", "training"),
    "prepare_data": ("train.prepare_data", "training"),
    "training": ("train.update", "training"),
}

_guard = Guard("following XTuner's timers")
_trainer: ContextVar[Any] = ContextVar("otel_rl_trace_xtuner_trainer", default=None)
_version: ContextVar[int | None] = ContextVar("otel_rl_trace_xtuner_version", default=None)
is_validating = ContextVar("otel_rl_trace_xtuner_validating", default=False)


def fit(hook: Hook, arguments: Arguments) -> Block[None]:
    """The loop, whose trainer knows the step's number."""
    return Holding(_trainer, arguments["self"])


def version(hook: Hook, arguments: Arguments) -> Block[None]:
    """When its rollouts have all expired, the disaggregated trainer sends the step before's weights."""
    return Holding(_version, arguments["model_step"])


@contextmanager
def timer(
    original: Callable[..., AbstractContextManager[Any]], name: str, timer_dict: dict[str, float]
) -> Iterator[Any]:
    """XTuner's timer, inside the span that it stands for."""
    span: Block[Any] = Block()
    with _guard:
        span = _span_of(name)
    with span, original(name, timer_dict) as value:
        yield value


def validation(hook: Hook, arguments: Arguments) -> Block[None]:
    return Nested(hook.span(), Holding(is_validating, True))


def checkpoint(hook: Hook, arguments: Arguments) -> Block[None]:
    """Not XTuner's timer `save_ckpt`, which runs in every step."""
    return hook.span()


def cycle(hook: Hook, arguments: Arguments) -> Block[None]:
    """One training rank's part. Ray has carried the sync's step here, which is the version."""
    if arguments.get("need_update") is False:  # the checkpoint engine's first call sends nothing
        return Block()
    updater = arguments["self"]
    scope = current_scope()
    number = None
    if scope is not None and scope.frame is not None:
        number = scope.frame.details.train_step
    backend = f"xtuner.{updater.rollout_info.transport_type}"
    return RankSync("wire_transfer", backend, "start" if number is None else number, updater.rank)


def _span_of(name: str) -> Block[Any]:
    trainer = _trainer.get()
    if trainer is None:
        return Block()
    step = trainer._cur_step + 1
    if name == "step":
        return trace_step(step)
    if name == "sync_weight":
        if (given := _version.get()) is not None:
            step = given
        return refit_phase("sync", step, train_step=step, role="weight_sync")
    if name in _PHASES:
        stage, role = _PHASES[name]
        return trace_span(None, stage, **{ROLE: role})
    return Block()
