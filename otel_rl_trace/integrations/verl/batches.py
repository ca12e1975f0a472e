"""What the trainer does with rollouts that have ended. Each is an event in the rollout's trace.

They are not spans over the batch, with which all its rollouts would seem to finish together.
"""

from collections import OrderedDict
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.integrations.verl import steps
from otel_rl_trace.integrations.verl.rollouts import classic_sample, policy_version, v1_sample
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle
from otel_rl_trace.tracing.points import trace_event

Sample = dict[str, Any]

_MOST_GROUPS = 2**16

# A rollout's id begins with its task, and the v1 trainer holds only keys. This is by the group's uid.
_tasks: OrderedDict[str, object] = OrderedDict()
_keys_being_scored: ContextVar[list[str] | None] = ContextVar("otel_rl_trace_verl_keys", default=None)


def submitted(hook: Hook, arguments: Arguments) -> Block[None]:
    """The v1 trainer hands prompts to its workers."""
    prompts = arguments["prompts"]
    groups = list(prompts["uid"])
    tasks = [None] * len(groups)
    if "data_source" in prompts:
        tasks = list(prompts["data_source"])
    _tasks.update(zip(groups, tasks, strict=True))
    while len(_tasks) > _MOST_GROUPS:
        _tasks.popitem(last=False)
    return Block()


def consumed(hook: Hook, arguments: Arguments) -> Block[None]:
    """The v1 trainer takes rollouts to train on. Only now is it known how stale they are."""
    batch = arguments["batch"]
    step = arguments["self"].global_steps
    for sample, tag in _one_each(map(_sample_of_key, batch.keys), batch.tags):
        fields = policy_version(tag.get("min_global_steps"), step)
        fields["verl.newest_model_step"] = tag.get("max_global_steps")
        trace_event(sample, hook.stage, train_step=step, **fields)
    return Block()


def dropped(hook: Hook, arguments: Arguments) -> Block[None]:
    """The v1 trainer throws groups away: too stale, filtered by their rewards, or failed in part."""
    finished = arguments["self"].partitions[arguments["partition_id"]]
    keys = [key for key in finished if key.partition("_")[0] in arguments["uids"]]
    for sample, _ in _one_each(map(_sample_of_key, keys), keys):
        trace_event(sample, hook.stage, status="filtered")
    return Block()


class Scoring(Block[None]):
    """Tells `reward` whose rows it is given, since the v1 trainer passes it no ids."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self._keys = list(arguments["batch"].keys)

    def open(self) -> None:
        _keys_being_scored.set(self._keys)

    def close(self, error: BaseException | None) -> None:
        _keys_being_scored.set(None)


def reward(hook: Hook, arguments: Arguments) -> Spanned:
    """A reward model that shares the trainer's GPUs scores the whole batch."""
    data = arguments["data"]

    def scored(span: SpanHandle, result: Any) -> None:
        scores = result.batch["rm_scores"].sum(-1).tolist()
        for sample, score in _one_each(_samples_of_rows(data), scores):
            trace_event(sample, "scored", reward=score)

    return hook.span(None, scored)


def _samples_of_rows(data: Any) -> list[Sample | None]:
    if (keys := _keys_being_scored.get()) is not None:
        return [_sample_of_key(key) for key in keys]
    columns = data.non_tensor_batch
    rows = ({name: column[row] for name, column in columns.items()} for row in range(len(data)))
    return [classic_sample(row, steps.current_step()) for row in rows]


def _sample_of_key(key: str) -> Sample | None:
    """A key is `group_session_output`. A group that a checkpoint brought back is an earlier launch's."""
    group, _, rest = key.partition("_")
    if group not in _tasks:
        return None
    return v1_sample(group, rest.partition("_")[0], _tasks[group])


def _one_each(samples: Iterable[Sample | None], values: Iterable[Any]) -> list[tuple[Sample, Any]]:
    """An agent may give several rows for one rollout. The last counts."""
    pairs = zip(samples, values, strict=True)
    return list({sample["uid"]: (sample, value) for sample, value in pairs if sample}.values())
