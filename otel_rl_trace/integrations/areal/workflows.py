"""AReaL's rollouts: one for each episode of a workflow. What AReaL calls a task is a group.

With a controller, one dispatcher hands a task to another in a worker. Both derive the same ids from it.
"""

import os
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from otel_rl_trace.integrations.functions.hook import After, Arguments, Hook
from otel_rl_trace.integrations.parts import rollouts
from otel_rl_trace.integrations.parts.overrides import trace_override
from otel_rl_trace.integrations.parts.rollouts import Group, Undecided
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle

_groups = Undecided()


def submit(hook: Hook, arguments: Arguments) -> Block[None]:
    """A dispatcher lets a task start. Its step is the one in progress, whose number is the version."""
    dispatcher = arguments["self"]

    def note(task: Any) -> None:
        if task is None:
            return
        workflow = task.workflow
        size = getattr(task, "group_size", 1)
        if type(workflow).__name__ == "GroupedRolloutWorkflow":
            size = workflow.group_size
            workflow = workflow.workflow
        if hasattr(workflow, "arun_episode"):  # a controller has only its name
            trace_override(ROLLOUT, type(workflow))
        version = _version(dispatcher)
        group = Group(_group_id(task.task_id, task.is_eval), task.data.get("data_source"), version, size)
        if task.is_eval:
            group.train_step = max(version - 1, 0)  # it follows its step's sync
        else:
            group.is_background = dispatcher.staleness_manager.max_staleness > 0
        _groups.add(group)

    return After(note)


def consume(hook: Hook, arguments: Arguments) -> Block[None]:
    """The trainer takes a step's groups. Only now is their staleness known."""
    step = _version(arguments["self"])

    def note(results: Any) -> None:
        for result in filter(None, results):
            group = _groups.pop(_group_id(result.task_id, is_validation=False), None)
            if group is not None and group.train_step is not None:
                group.mark(hook.stage, train_step=step, staleness=step - group.train_step)

    return After(note)


def decide(hook: Hook, arguments: Arguments) -> Block[None]:
    """The executor tells its own tracer what became of a task. The job's filter may have rejected it."""
    if arguments.get("reason") == "rejected" and (group := _current_group()) is not None:
        group.mark_filtered()
    return Block()


def generate(hook: Hook, arguments: Arguments) -> Block[None]:
    """One completion, with its pauses and the requests that resume it."""
    if (root := rollouts.current_root()) is None:
        return Block()
    return hook.span(None, partial(_generated, root), input_tokens=len(arguments["req"].input_ids))


def reward(hook: Hook, arguments: Arguments) -> Block[None]:
    """A reward function, with its wait for a process of the pool."""
    function = arguments["self"].reward_fn
    name = getattr(function, "__name__", type(function).__name__)
    return replace(hook, stage=f"{hook.stage}.{name}").span(None, lambda span, value: span.set(reward=value))


def _episode(hook: Hook, arguments: Arguments) -> Block[None]:
    if (group := _current_group()) is None:
        return Block()
    return rollouts.root(hook, group, group.next_sample, _ended)


def _ended(span: SpanHandle, trajectory: Any) -> None:
    root = rollouts.current_root()
    assert root is not None
    # If the trainer takes it in a later step, the event `consumed` says so.
    span.set(status=rollouts.status_of(root.is_truncated), model_step=root.oldest_version, staleness=0)
    if trajectory is None:  # a workflow's way to drop an episode
        span.set(status="filtered")
    else:
        span.set(reward=_reward_of(trajectory))


def _reward_of(trajectory: Any) -> float | None:
    """That of its last row, or of its last interaction with the OpenAI client."""
    if "rewards" in trajectory:
        return float(trajectory["rewards"].flatten()[-1])
    return getattr(next(reversed(trajectory.values()), None), "reward", None)


def _generated(root: rollouts.Root, span: SpanHandle, response: Any) -> None:
    span.set(output_tokens=len(response.output_tokens))
    root.note_completion(response.stop_reason == "length", min(response.output_versions, default=None))


def _current_group() -> Group | None:
    task = sys.modules["areal.infra.workflow_context"].get()
    return _groups.get(_group_id(task.task_id, task.is_eval))


def _group_id(task_id: int, is_validation: bool) -> str:
    rank = None
    if os.getenv("AREAL_SPMD_MODE", "").lower() in ("1", "true"):  # then each rank counts its own tasks
        rank = os.getenv("RANK")
    return rollouts.group_id(rank, task_id, is_validation=is_validation)


def _version(dispatcher: Any) -> int:
    return int(dispatcher.staleness_manager.version_provider.get_version())


ROLLOUT = Hook("areal.api.workflow_api:RolloutWorkflow.arun_episode", "rollout", _episode)
