"""TRL's completions as rollouts. It makes a batch of them at a time, and knows them only by their row."""

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from otel_rl_exporters.format.attributes import VALIDATION
from otel_rl_trace.integrations.functions.hook import After, Arguments, Hook
from otel_rl_trace.integrations.sync import RankSync
from otel_rl_trace.integrations.trl.rows import Row, rows_of
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle
from otel_rl_trace.tracing.held import HeldSpan

Tokens = Sequence[Sequence[int]]  # for each row

_batch: ContextVar["Batch | None"] = ContextVar("otel_rl_trace_trl_batch", default=None)


class Batch(Block[None]):
    """This rank's share of one generation, from the prompts to the advantages."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self.trainer = arguments["self"]
        self.rows = rows_of(self.trainer, arguments["inputs"])
        self.has_its_own_function = getattr(self.trainer, "rollout_func", None) is not None
        self.results: list[dict[str, Any]] = [{} for _ in self.rows]
        self.histories: tuple[Tokens, Tokens] | None = None  # prompts and completions, while tools are used
        self.rewarding: WeakKeyDictionary[Any, HeldSpan] | None = None  # by TRL's timer, while scoring
        validation = {VALIDATION: not self.trainer.model.training or None}
        self._span = hook.span(self.rows, self._finish, staleness=0, **validation)
        self._before = _batch.get()

    def open(self) -> None:
        _batch.set(self)
        self._span.open()

    def close(self, error: BaseException | None) -> None:
        self._span.close(error)
        _batch.set(self._before)

    def rows_asking(self, prompts: Tokens) -> list[Row]:
        """After a tool call only some rows go on, in order, each with its history as the prompt's start."""
        if self.histories is None:
            return self.rows
        asking: list[Row] = []
        for row, prompt, completion in zip(self.rows, *self.histories, strict=True):
            history = [*prompt, *completion]
            if len(asking) < len(prompts) and prompts[len(asking)][: len(history)] == history:
                asking.append(row)
        return asking

    def _finish(self, handle: SpanHandle, result: Any) -> None:
        _set_each(handle, self.results)


def all_turns(hook: Hook, arguments: Arguments) -> Block[None]:
    """Generation with its tool calls. It is one span only if the job's `rollout_func` does it."""
    if (batch := _batch.get()) is None:
        return Block()
    if not batch.has_its_own_function:
        return After(partial(_note_statuses, batch))
    return hook.span(batch.rows, partial(_custom_turns_ended, batch))


def turn(hook: Hook, arguments: Arguments) -> Block[None]:
    """One call of the model's own `generate`. With vLLM this function syncs weights too, so it is no span."""
    if arguments["self"].use_vllm:
        return Block()
    return _turn(hook, arguments["prompt_ids"], _completions_of_a_turn)


def vllm_turn(hook: Hook, arguments: Arguments) -> Block[None]:
    """One call of vLLM, colocated or a server."""
    return _turn(hook, arguments["prompts"], lambda result: result[1])


def sync(hook: Hook, arguments: Arguments) -> Block[None]:
    """Loading the policy into vLLM."""
    if (batch := _batch.get()) is None:
        return Block()
    mode = arguments["self"].mode
    trainer = batch.trainer
    stage = "installation"
    if mode == "server":
        # The other ranks only help to gather, so readers must not hold the sender against them.
        stage = "wire_transfer" if trainer.accelerator.is_main_process else "source_preparation"
    return RankSync(stage, f"trl.vllm.{mode}", trainer.state.global_step, trainer.accelerator.process_index)


def log_probs(hook: Hook, arguments: Arguments) -> Block[None]:
    """Those of the old and the reference policy. In the loss they are a part of `train.forward`."""
    if _batch.get() is None:
        return Block()
    return hook.span()


class ToolLoop(Block[None]):
    """TRL keeps a table of tools for each row, and makes it anew for each batch. Its entries get a span."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self._hook = hook
        self._histories = arguments["prompt_ids"], arguments["completion_ids"]
        self._batch = _batch.get()

    def open(self) -> None:
        if self._batch is not None:
            self._batch.histories = self._histories
            self._wrap(self._batch.rows, self._batch.trainer._sync_tool_dicts, _call)
            self._wrap(self._batch.rows, self._batch.trainer._async_tool_dicts, _begin_call)

    def close(self, error: BaseException | None) -> None:
        if self._batch is not None:
            self._batch.histories = None

    def _wrap(self, rows: list[Row], tables: list[dict[str, Any]], call: Callable[..., Any]) -> None:
        names = {name for table in tables for name in table}
        hooks = {name: replace(self._hook, stage=f"{self._hook.stage}.{name}") for name in names}
        for row, table in zip(rows, tables, strict=True):
            table.update({name: partial(call, hooks[name], row, tool) for name, tool in table.items()})


class Scoring(Block[None]):
    """All the reward functions. They give a row for each completion of every rank."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self._batch = _batch.get()

    def open(self) -> None:
        if self._batch is not None:
            self._batch.rewarding = WeakKeyDictionary()

    def close(self, error: BaseException | None) -> None:
        if (batch := self._batch) is None:
            return
        for span in list((batch.rewarding or {}).values()):
            span.end(error)  # only if the hook that ends it was lost or interrupted
        batch.rewarding = None
        if error is None:
            _note_rewards(batch, self.result)


def reward_begins(hook: Hook, arguments: Arguments) -> Block[None]:
    """One of TRL's timers starts. Those that are named for a reward function are spans."""
    batch = _batch.get()
    timer = arguments["self"]
    name = timer.name.partition(".")[2]
    if batch is not None and batch.rewarding is not None and name in batch.trainer.reward_func_names:
        span = batch.rewarding[timer] = HeldSpan()
        span.start(batch.rows, f"{hook.stage}.{name}", **hook.keywords)
        span.stay_current()
    return Block()


def reward_ends(hook: Hook, arguments: Arguments) -> Block[None]:
    batch = _batch.get()
    if batch is not None and batch.rewarding and (span := batch.rewarding.get(arguments["self"])):
        span.end(arguments["exc_val"])
    return Block()


def _turn(hook: Hook, prompts: Tokens, completions_in: Callable[[Any], Tokens]) -> Block[None]:
    batch = _batch.get()
    if batch is None or (batch.has_its_own_function and batch.histories is None):
        return Block()

    def finish(handle: SpanHandle, result: Any) -> None:
        _note_tokens(handle, prompts, completions_in(result))

    return hook.span(batch.rows_asking(prompts), finish)


def _completions_of_a_turn(result: Any) -> Any:
    """GRPO returns more beside them."""
    return result[0] if isinstance(result, tuple) else result


def _custom_turns_ended(batch: Batch, handle: SpanHandle, result: Any) -> None:
    _note_statuses(batch, result)
    if not batch.trainer.tools:  # or later turns have spans and tokens of their own
        _note_tokens(handle, result[0], result[1])


def _note_tokens(handle: SpanHandle, prompts: Tokens, completions: Tokens) -> None:
    pairs = zip(prompts, completions, strict=True)
    _set_each(handle, ({"input_tokens": len(given), "output_tokens": len(made)} for given, made in pairs))


def _note_statuses(batch: Batch, result: Any) -> None:
    """As TRL does for `completions/clipped_ratio`."""
    processor = batch.trainer.processing_class
    tokenizer = getattr(processor, "tokenizer", processor)
    ends = {*getattr(batch.trainer, "eos_token_ids", ()), tokenizer.eos_token_id, tokenizer.pad_token_id}
    for found, completion in zip(batch.results, result[1], strict=True):
        found["status"] = "completed" if completion[-1] in ends else "truncated"


def _note_rewards(batch: Batch, of_all_ranks: Any) -> None:
    """A function gives NaN where it does not apply. The reward is the weighted sum of the rest."""
    trainer = batch.trainer
    first = trainer.accelerator.process_index * len(batch.rows)
    table = of_all_ranks[first : first + len(batch.rows)].tolist()
    weights = trainer.reward_weights.tolist()
    for found, scores in zip(batch.results, table, strict=True):
        for name, weight, score in zip(trainer.reward_func_names, weights, scores, strict=True):
            if not math.isnan(score):
                found[f"trl.reward.{name}"] = score
                found["reward"] = found.get("reward", 0.0) + weight * score


def _set_each(handle: SpanHandle, fields: Iterable[dict[str, Any]]) -> None:
    for span, its_fields in zip(handle.spans, fields, strict=False):  # there are none while paused
        SpanHandle([span]).set(**its_fields)


def _call(hook: Hook, row: Row, tool: Callable[..., Any], /, **arguments: Any) -> Any:
    with hook.span(row):
        return tool(**arguments)


def _begin_call(hook: Hook, row: Row, tool: Callable[..., Awaitable[Any]], /, **arguments: Any) -> Any:
    """Not a coroutine itself: wrong arguments must raise at once, as they do untraced."""
    return _awaited(hook, row, tool(**arguments))


async def _awaited(hook: Hook, row: Row, call: Awaitable[Any]) -> Any:
    with hook.span(row):
        return await call
