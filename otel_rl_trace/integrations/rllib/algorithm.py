"""The spans of an RLlib algorithm and its learners."""

import time
from typing import Any
from weakref import WeakKeyDictionary

from otel_rl_exporters.format.attributes import BACKGROUND
from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.integrations.ray import trials
from otel_rl_trace.integrations.rllib import episodes
from otel_rl_trace.integrations.rllib.blocks import Under, record_past
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.points import trace_event
from otel_rl_trace.tracing.scope import Scope, current_scope
from otel_rl_trace.tracing.spans import trace_step

_TRIAL_INFO = "__trial_info__"

_last_step: WeakKeyDictionary[Any, Scope | None] = WeakKeyDictionary()  # by algorithm
_last_batch: WeakKeyDictionary[Any, Scope | None] = WeakKeyDictionary()  # by asynchronous learner


class Step(Spanned):
    """One training iteration. It is kept, since a checkpoint is saved once it has ended."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self._algorithm = arguments["self"]
        super().__init__(trace_step(self._algorithm.iteration + 1))

    def open(self) -> None:
        super().open()
        _last_step[self._algorithm] = current_scope()


class _Validation(Under):
    """With no evaluation runners, the local one evaluates, and its config does not say so."""

    def open(self) -> None:
        episodes.validating.set(True)
        super().open()

    def close(self, error: BaseException | None) -> None:
        episodes.validating.set(False)
        super().close(error)


class _ThreadUpdate(Block[None]):
    """An update in the learner's own thread. RLlib never joins that, so it is written when it ends."""

    _began: float | None = None

    def __init__(self, hook: Hook, fields: dict[str, Any]) -> None:
        self._stage = hook.stage
        self._fields = hook.keywords | fields | {BACKGROUND: True}

    def open(self) -> None:
        self._began = time.monotonic()

    def close(self, error: BaseException | None) -> None:
        began = self._began
        self._began = None
        if began is not None:
            record_past(self._stage, time.monotonic() - began, error, self._fields)


def join_trial(hook: Hook, arguments: Arguments) -> Block[None]:
    """RLlib drops what Tune tells it of its trial, so every algorithm's `trial_id` is `default`."""
    config = arguments.get("config")
    if not isinstance(config, dict) or _TRIAL_INFO not in config:
        return Block()
    return Under(trials.adopt(arguments["self"], config[_TRIAL_INFO].trial_id))


def phase(hook: Hook, arguments: Arguments) -> Spanned:
    """A part of a step."""
    return hook.span()


def after_step(hook: Hook, arguments: Arguments) -> Under:
    """What is called between steps belongs to the last one."""
    return Under(_last_step.get(arguments["self"]), hook.span())


def validation(hook: Hook, arguments: Arguments) -> Under:
    """One evaluation, in a step or after it."""
    return _Validation(_last_step.get(arguments["self"]), hook.span())


def update(hook: Hook, arguments: Arguments) -> Block[None]:
    """One learner's update."""
    learner = arguments["self"]
    fields = {"model_step": learner._weights_seq_no}
    if learner in _last_batch:
        return Under(_last_batch[learner], _ThreadUpdate(hook, fields))
    if not learner.config.num_learners:
        return Block()  # `train.update` is the same call
    return hook.span(**fields)


def receive(hook: Hook, arguments: Arguments) -> Block[None]:
    """An asynchronous learner makes a batch, and queues it for its thread."""
    learner = arguments["self"]
    _last_batch[learner] = current_scope()
    if not learner.config.num_learners:
        return Block()
    return hook.span(**{BACKGROUND: True})


def note_staleness(hook: Hook, arguments: Arguments) -> Block[None]:
    """Only the learner knows how far it has gone on since an episode was sampled."""
    learner = arguments["self"]
    if episodes.is_asynchronous(learner.config):
        for episode in arguments["training_data"].episodes or ():
            if episode.is_done:
                _note_consumed(hook, learner, episode)
    return Block()


def _note_consumed(hook: Hook, learner: Any, episode: Any) -> None:
    version = episodes.last_version(episode)
    if version is not None and version < learner._weights_seq_no:
        staleness = learner._weights_seq_no - version
        task = episodes.task_of(learner.config)
        trace_event(
            None, hook.stage, uid=episode.id_, task_name=task, model_step=version, staleness=staleness
        )
