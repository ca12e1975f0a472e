"""The steps of a TRL trainer. No function is one: a step lasts from loading its batch to its checkpoint."""

from contextvars import ContextVar
from typing import Any

from otel_rl_trace.integrations.functions.hook import Arguments, Hook
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.held import HeldSpan

_training: ContextVar["Training | None"] = ContextVar("otel_rl_trace_trl_training", default=None)


class Training(Block[None]):
    """One call of `train`, and the step that it is in."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self.trainer = arguments["self"]
        self._before = _training.get()
        self._step = HeldSpan()
        self._number = 0

    def open(self) -> None:
        _training.set(self if _generates(self.trainer) else None)

    def close(self, error: BaseException | None) -> None:
        self._step.end(error)
        _training.set(self._before)

    def begin_step(self) -> None:
        """Begin the next, unless it is open still, as when the last epoch ran dry."""
        number = self.trainer.state.global_step + 1  # TRL logs a step once it has counted it
        if not (self._step.is_open and number == self._number):
            self._number = number
            self._step.start_step(number)
            self._step.stay_current()

    def end_step(self, error: BaseException | None) -> None:
        if error is not None or self.trainer.state.global_step >= self._number:
            self._step.end(error)


def step_begins(hook: Hook, arguments: Arguments) -> Block[None]:
    """Loading a step's batch."""
    if (training := _training.get()) is None:
        return Block()
    training.begin_step()
    return hook.span()


class StepEnds(Block[None]):
    """Logging, validation and a checkpoint, after which the step is over."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self._training = _training.get()

    def close(self, error: BaseException | None) -> None:
        if self._training is not None:
            self._training.end_step(error)


def phase(hook: Hook, arguments: Arguments) -> Block[None]:
    """Work on the model, in a step. The loss of a validation batch is a part of `validation`."""
    training = _training.get()
    if training is None or not training.trainer.model.training:
        return Block()
    return hook.span()


def aside(hook: Hook, arguments: Arguments) -> Block[None]:
    """Validation or a checkpoint, which may also come outside any step."""
    if not _generates(arguments["self"]):
        return Block()
    return hook.span()


def _generates(trainer: Any) -> bool:
    """The job may have other trainers on the same base, such as one for supervised training."""
    return hasattr(trainer, "_generate_and_score_completions")
