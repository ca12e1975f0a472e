"""The steps of a TRL trainer. No function is one: a step lasts from loading its batch to its checkpoint."""

import math
from typing import Any

from otel_rl_trace.config import notices
from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.held import HeldSpan

_TRACED = "GRPOTrainer, RLOOTrainer and AsyncGRPOTrainer"


class Training(Block[None]):
    """One call of `train`, and the step that it is in."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.step = HeldSpan()
        self.number = 0
        self.backward = HeldSpan()
        self.loss: Any = None  # the sum since the last log, on its device

    def close(self, error: BaseException | None) -> None:
        self.backward.end(error)
        self.step.end(error)


class StepEnd(Block[None]):
    """Logging, validation and a checkpoint, after which the step is over."""

    def __init__(self, training: Training) -> None:
        self._training = training

    def open(self) -> None:
        self._training.backward.end()  # if the optimizer is not accelerate's

    def close(self, error: BaseException | None) -> None:
        if error is not None or self._training.trainer.state.global_step >= self._training.number:
            self._training.step.end(error)


def generates(trainer: Any, /) -> bool:
    """The job may have other trainers on the same base, such as one for supervised training."""
    return hasattr(trainer, "_generate_and_score_completions") or hasattr(trainer, "rollout_worker")


def start(trainer: Any, /) -> Training | None:
    if generates(trainer):
        return Training(trainer)
    notices.note_untraced(f"{type(trainer).__name__} is not traced: of TRL's trainers, only {_TRACED} are.")
    return None


def begin_backward(hook: Hook, training: Training) -> None:
    """On a GPU the call only queues the work, and the trainer waits for it later, when it checks the loss.

    So the span lasts until the next batch or the update begins.
    """
    if training.trainer.model.training:
        training.backward.start(None, hook.stage, **hook.keywords)
        training.backward.stay_current()


def end_backward(training: Training) -> None:
    training.backward.end()


def add_loss(training: Training, result: Any) -> None:
    training.loss = result if training.loss is None else training.loss + result


def logged(training: Training, logs: dict[str, float]) -> dict[str, float]:
    """The trainer leaves a NaN out of the loss that it logs. It has just waited for the device."""
    if "loss" not in logs or training.loss is None:
        return logs
    loss, training.loss = float(training.loss), None
    return logs if math.isfinite(loss) else logs | {"loss": loss}


def begin_step(training: Training) -> None:
    """Begin the next, unless it is open still, as when the last epoch ran dry."""
    training.backward.end()
    number = training.trainer.state.global_step + 1  # TRL logs a step once it has counted it
    if not (training.step.is_open and number == training.number):
        training.number = number
        training.step.start_step(number)
        training.step.stay_current()
