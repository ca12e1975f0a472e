"""TRL's completions as rollouts. It makes a batch of them at a time, and knows them only by their row."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from otel_rl_exporters.format.attributes import ROLE
from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.parts import scopes
from otel_rl_trace.integrations.parts.rollouts import Sample, status_of, token_counts
from otel_rl_trace.tracing import transcripts
from otel_rl_trace.tracing.activation import Current
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.held import HeldSpan
from otel_rl_trace.tracing.scope import current_enclosing_span, current_scope

Tokens = Sequence[Sequence[int]]  # for each row

_TASK_COLUMNS = ("task_name", "task", "data_source", "environment")
_A_NAME = re.compile(r"[\w./:-]{1,64}")  # a column called `task` may as well hold the prompt
_batches = count()  # of this process, which may train several times


class Batch:
    """This rank's share of one generation, from the prompts to the advantages."""

    def __init__(self, trainer: Any, /, inputs: Any) -> None:
        self.trainer = trainer
        self.samples = _samples_of(trainer, inputs)
        self.has_rollout_func = getattr(trainer, "rollout_func", None) is not None
        self.outcomes: list[dict[str, Any]] = [{} for _ in self.samples]
        self.histories: tuple[Tokens, Tokens] | None = None  # prompts and completions, while tools are used
        self.rewarding: WeakKeyDictionary[Any, HeldSpan] | None = None  # by TRL's timer, while scoring
        self.waiting: HeldSpan | None = None  # where a gather may begin a wait for the other ranks

    @property
    def has_turns(self) -> bool:
        """Whether a request for tokens gets a span. Those of a `rollout_func` are parts of its own."""
        return not self.has_rollout_func or self.histories is not None

    def samples_asking(self, prompts: Tokens) -> list[Sample]:
        """After a tool call only some rows go on, in order, each with its history as the prompt's start."""
        if self.histories is None:
            return self.samples
        asking: list[Sample] = []
        for sample, prompt, completion in zip(self.samples, *self.histories, strict=True):
            history = [*prompt, *completion]
            if len(asking) < len(prompts) and prompts[len(asking)][: len(history)] == history:
                asking.append(sample)
        return asking


class Generating(Block[None]):
    """All turns of a batch, and the counts that the ranks then gather."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def open(self) -> None:
        self._batch.waiting = HeldSpan()

    def close(self, error: BaseException | None) -> None:
        _end_wait(self._batch, error)
        if error is None:
            _note_statuses(self._batch, self.result[1])


def begin_wait(hook: Hook, batch: Batch) -> None:
    """On a GPU a gather returns at once, and the rank waits where it reads the result.

    So the span lasts from a call's first gather to that call's end.
    """
    scope = current_scope()
    around = None if scope is None else scope.first()
    # A reward function, a tool or an engine may gather too, as a part of its own work.
    is_between_stages = around is not None and ROLE not in around.attrs and current_enclosing_span()
    if is_between_stages and batch.waiting is not None and not batch.waiting.is_open:
        with Current(current_enclosing_span()):  # it is the step's wait, and not each rollout's
            batch.waiting.start(None, hook.stage, **hook.keywords)


def _end_wait(batch: Batch, error: BaseException | None) -> None:
    if batch.waiting is not None:
        batch.waiting.end(error)
    batch.waiting = None


def _note_statuses(batch: Batch, completions: Tokens) -> None:
    """As TRL does for `completions/clipped_ratio`."""
    processor = batch.trainer.processing_class
    tokenizer = getattr(processor, "tokenizer", processor)
    ends = {*getattr(batch.trainer, "eos_token_ids", ()), tokenizer.eos_token_id, tokenizer.pad_token_id}
    for outcome, completion in zip(batch.outcomes, completions, strict=True):
        outcome["status"] = status_of(completion[-1] not in ends)


def tokens_of_rollout_func(trainer: Any, /, result: Any) -> list[dict[str, int]] | None:
    """With tools, later turns have spans and tokens of their own."""
    return None if trainer.tools else token_counts(result[0], result[1])


def tokens_of_the_model(prompt_ids: Tokens, result: Any) -> list[dict[str, int]]:
    """GRPO returns more beside the completions."""
    return token_counts(prompt_ids, result[0] if isinstance(result, tuple) else result)


def tokens_of_vllm(prompts: Tokens, result: Any) -> list[dict[str, int]]:
    return token_counts(prompts, result[1])


def stage_of_sync(vllm: Any, /, batch: Batch) -> str:
    if vllm.mode != "server":
        return "installation"
    # The other ranks only help to gather, so readers must not hold the sender against them.
    return "wire_transfer" if batch.trainer.accelerator.is_main_process else "source_preparation"


class ToolLoop(Block[None]):
    """TRL keeps a table of tools for each row. For the length of the loop, it has copies that make spans."""

    def __init__(self, hook: Hook, batch: Batch, prompt_ids: Tokens, completion_ids: Tokens) -> None:
        self._hook = hook
        self._batch = batch
        self._histories = prompt_ids, completion_ids
        self._tables = batch.trainer._sync_tool_dicts, batch.trainer._async_tool_dicts

    def open(self) -> None:
        self._batch.histories = self._histories
        self._batch.trainer._sync_tool_dicts = self._traced(self._tables[0], _call)
        self._batch.trainer._async_tool_dicts = self._traced(self._tables[1], _begin_call)

    def close(self, error: BaseException | None) -> None:
        self._batch.histories = None
        self._batch.trainer._sync_tool_dicts, self._batch.trainer._async_tool_dicts = self._tables

    def _traced(self, tables: list[dict[str, Any]], call: Callable[..., Any]) -> list[dict[str, Any]]:
        names = {name for table in tables for name in table}
        hooks = {name: replace(self._hook, stage=f"{self._hook.stage}.{name}") for name in names}
        pairs = zip(self._batch.samples, tables, strict=False)  # TRL 1.4 makes them once, for every rank
        return [
            {name: partial(call, hooks[name], sample, table[name]) for name in table}
            for sample, table in pairs
        ]


def offer_transcripts(batch: Batch, prompts: Sequence[Any], completions: Sequence[Any]) -> None:
    offer_each(batch.samples, prompts, completions)


def offer_each(samples: Sequence[Sample], prompts: Sequence[Any], completions: Sequence[Any]) -> None:
    """Each is a string, or a list of messages."""
    if transcripts.are_wanted():
        for sample, prompt, completion in zip(samples, prompts, completions, strict=False):
            parts = {"user": prompt, "assistant": completion}.items()
            turns = [
                part if isinstance(part, list) else [{"role": role, "content": part}] for role, part in parts
            ]
            transcripts.trace_transcript(sample, [*turns[0], *turns[1]])


class Scoring(Block[None]):
    """All the reward functions. They give a row for each completion of every rank."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def open(self) -> None:
        self._batch.rewarding = WeakKeyDictionary()
        self._batch.waiting = HeldSpan()

    def close(self, error: BaseException | None) -> None:
        for span in list((self._batch.rewarding or {}).values()):
            span.end(error)  # only if the row that ends it was lost or interrupted
        self._batch.rewarding = None
        try:
            if error is None:
                _note_rewards(self._batch, self.result)
        finally:
            _end_wait(self._batch, error)


def begin_reward(timer: Any, /, hook: Hook, batch: Batch) -> None:
    """One of TRL's timers starts. Those that are named for a reward function are spans."""
    name = timer.name.partition(".")[2]
    if batch.rewarding is not None and name in batch.trainer.reward_func_names:
        span = batch.rewarding[timer] = HeldSpan()
        span.start(batch.samples, f"{hook.stage}.{name}", **hook.keywords)
        span.stay_current()


def end_reward(timer: Any, /, batch: Batch, exc_val: BaseException | None) -> None:
    if batch.rewarding and (span := batch.rewarding.get(timer)):
        span.end(exc_val)


def _samples_of(trainer: Any, inputs: Sequence[Mapping[str, Any]]) -> list[Sample]:
    """Every rank derives the same groups. A group's rows are next to each other, and may lie on two ranks."""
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
    if scopes.current_step() is None:  # or else they take the number of the step that they are in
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


def _note_rewards(batch: Batch, of_all_ranks: Any) -> None:
    """A function gives NaN where it does not apply. The reward is the weighted sum of the rest."""
    trainer = batch.trainer
    first = trainer.accelerator.process_index * len(batch.samples)
    table = of_all_ranks[first : first + len(batch.samples)].tolist()
    weights = trainer.reward_weights.tolist()
    for outcome, scores in zip(batch.outcomes, table, strict=True):
        for name, weight, score in zip(trainer.reward_func_names, weights, scores, strict=True):
            if not math.isnan(score):
                outcome[f"trl.reward.{name}"] = score
                outcome["reward"] = outcome.get("reward", 0.0) + weight * score


def _call(hook: Hook, sample: Sample, tool: Callable[..., Any], /, **arguments: Any) -> Any:
    with hook.span(sample):
        return tool(**arguments)


def _begin_call(hook: Hook, sample: Sample, tool: Callable[..., Awaitable[Any]], /, **arguments: Any) -> Any:
    """Not a coroutine itself: wrong arguments must raise at once, as they do untraced."""
    return _awaited(hook, sample, tool(**arguments))


async def _awaited(hook: Hook, sample: Sample, call: Awaitable[Any]) -> Any:
    with hook.span(sample):
        return await call
