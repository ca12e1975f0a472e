"""What an RLlib algorithm and its learners do outside the step or the thread that it belongs to."""

import time
from typing import Any
from weakref import WeakKeyDictionary

from otel_rl_exporters.format.attributes import BACKGROUND
from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.parts.blocks import Nested
from otel_rl_trace.integrations.ray import trials
from otel_rl_trace.integrations.rllib import episodes
from otel_rl_trace.tracing.activation import Current
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.points import trace_event
from otel_rl_trace.tracing.scope import Scope, current_scope

_TRIAL_INFO = "__trial_info__"

_last_step: WeakKeyDictionary[Any, Scope | None] = WeakKeyDictionary()  # by algorithm
_last_batch: WeakKeyDictionary[Any, Scope | None] = WeakKeyDictionary()  # by asynchronous learner


class KeepStep(Block[None]):
    """Keeps a step for `in_last_step`, since a checkpoint is saved once it has ended."""

    def __init__(self, algorithm: Any, /) -> None:
        self._algorithm = algorithm

    def open(self) -> None:
        _last_step[self._algorithm] = current_scope()


class _ThreadUpdate(Block[None]):
    """An update in the learner's own thread. RLlib never joins that, so it is written when it ends."""

    _began: float | None = None

    def __init__(self, hook: Hook, version: int) -> None:
        self._stage = hook.stage
        self._fields = hook.keywords | {"model_step": version, BACKGROUND: True}

    def open(self) -> None:
        self._began = time.monotonic()

    def close(self, error: BaseException | None) -> None:
        began = self._began
        self._began = None
        if began is not None and current_scope() is not None:
            episodes.record_past(self._stage, time.monotonic() - began, error, self._fields)


def join_trial(algorithm: Any, /, config: Any) -> Block[None] | None:
    """RLlib drops what Tune tells it of its trial, so every algorithm's `trial_id` is `default`."""
    if not isinstance(config, dict) or _TRIAL_INFO not in config:
        return None
    return Current(trials.adopt(algorithm, config[_TRIAL_INFO].trial_id))


def in_last_step(algorithm: Any, /) -> Block[None]:
    return Current(_last_step.get(algorithm))


def of_the_policy(**arguments: Any) -> Any:
    """What its learner logged, if there is one policy. Here `result` is the name of a parameter."""
    modules = [
        each for name, each in arguments["result"].get("learners", {}).items() if name != "__all_modules__"
    ]
    return modules[0] if len(modules) == 1 else None


def note_batch(learner: Any, /) -> None:
    """An asynchronous learner makes a batch, and queues it for its thread."""
    _last_batch[learner] = current_scope()


def update_in_a_thread(learner: Any, /, hook: Hook) -> Block[None] | None:
    if learner not in _last_batch:
        return None
    return Nested(Current(_last_batch[learner]), _ThreadUpdate(hook, learner._weights_seq_no))


def is_remote_update(learner: Any, /) -> bool:
    """A local learner's update is the same call as `train.update`."""
    return learner not in _last_batch and bool(learner.config.num_learners)


def mark_stale(learner: Any, /, training_data: Any) -> None:
    """Only the learner knows how far it has gone on since an episode was sampled."""
    if not episodes.is_asynchronous(learner.config):
        return
    for episode in training_data.episodes or ():
        version = episodes.last_version(episode) if episode.is_done else None
        if version is not None and version < learner._weights_seq_no:
            staleness = learner._weights_seq_no - version
            task = episodes.task_of(learner.config)
            trace_event(
                None, "consumed", uid=episode.id_, task_name=task, model_step=version, staleness=staleness
            )
