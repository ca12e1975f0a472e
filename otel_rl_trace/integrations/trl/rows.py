"""Gives each row of a TRL batch the ids that TRL does not. Every rank derives the same groups."""

import re
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from otel_rl_trace.tracing.scope import current_scope

Row = dict[str, Any]

_TASK_COLUMNS = ("task_name", "task", "data_source", "environment")
_A_NAME = re.compile(r"[\w./:-]{1,64}")  # a column called `task` may as well hold the prompt

_batches = count()  # of this process, which may train several times


def rows_of(trainer: Any, inputs: Sequence[Mapping[str, Any]]) -> list[Row]:
    """A group's rows are next to each other in the whole batch, and may lie on two ranks."""
    batch = next(_batches)
    version = trainer.state.global_step
    if trainer.model.training:
        step = version + 1
        prefix = f"{step}-{batch}"
        usual_task = "train"
        group_size = trainer.num_generations
    else:
        step = version
        prefix = f"val-{step}-{batch}"
        usual_task = "eval"
        group_size = getattr(trainer, "num_generations_eval", trainer.num_generations)
    steps = {"_trace_model_step": version}
    if current_scope() is None:  # or else they take the number of the step that they are in
        steps["_trace_train_step"] = step
    first = trainer.accelerator.process_index * len(inputs)
    return [
        {
            "uid": f"{prefix}-{number}",
            "group_id": f"{prefix}-g{number // group_size}",
            "task_name": _task_of(example) or usual_task,
            "extra_fields": steps,
        }
        for number, example in enumerate(inputs, first)
    ]


def _task_of(example: Mapping[str, Any]) -> str | None:
    for column in _TASK_COLUMNS:
        value = example.get(column)
        if isinstance(value, str) and _A_NAME.fullmatch(value):
            return value
    return None
