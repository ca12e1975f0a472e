"""The spans of slime's rollout manager. A sample knows neither its step nor its task."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from otel_rl_exporters.format.attributes import ROLE, VALIDATION
from otel_rl_exporters.format.values import clean_integer
from otel_rl_trace import samples
from otel_rl_trace.integrations.functions.hook import Arguments, Hook
from otel_rl_trace.integrations.parts.blocks import Holding, Nested
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle, current_span
from otel_rl_trace.tracing.points import trace_event


@dataclass
class _Progress:
    """How far the manager has got. It is not in the context, which a background worker keeps for ever."""

    first_step: int | None = None
    step: int | None = None
    validation: str = "val"
    examined: tuple[Any, ...] = ()  # slime's settings, and the group that its filter saw last


@dataclass
class _Running:
    """One rollout."""

    args: Any
    earlier_tokens: int
    has_requests: bool = False


_progress = _Progress()
_dataset: ContextVar[Any] = ContextVar("otel_rl_trace_slime_dataset", default=None)
_running: ContextVar[_Running | None] = ContextVar("otel_rl_trace_slime_rollout", default=None)


def batch(hook: Hook, arguments: Arguments) -> Block[None]:
    """The making of one step's rollouts."""
    _progress.step = arguments["rollout_id"]
    if _progress.first_step is None:
        _progress.first_step = _progress.step
    return hook.span()


def validation(hook: Hook, arguments: Arguments) -> Block[None]:
    """The one before training has the number of the one after the first step, so it is named apart."""
    _progress.step = arguments["rollout_id"]
    _progress.validation = "val-start" if _progress.first_step is None else f"val-{_progress.step}"
    return hook.span()


def dataset(hook: Hook, arguments: Arguments) -> Block[None]:
    """One data set of a validation, which is the task of its rollouts."""
    return Holding(_dataset, arguments["dataset_cfg"])


def rollout(hook: Hook, arguments: Arguments) -> Block[None]:
    """One sample, from its wait for a slot to its reward."""
    args = arguments["args"]
    sample = arguments["sample"]
    if sample.status.value in ("completed", "truncated"):  # it is back because a sibling was aborted
        return Block()
    named = _name(args, sample)
    fields = {"train_step": _progress.step}
    if arguments["evaluation"]:
        named |= _name_for_validation(sample)
        fields[VALIDATION] = True
    running = _Running(args, sample.response_length)
    alias = samples.Alias(type(sample), sample.index, named["uid"], named["task_name"])
    root = hook.span(named, partial(_finished, running, arguments["evaluation"]), **fields)
    return Nested(root, Holding(_running, running), Holding(samples.alias, alias))


def generate(hook: Hook, arguments: Arguments) -> Block[None]:
    """A request to the policy's router, from slime's generate function or the user's."""
    running = _running.get()
    if running is None or _is_scoring():
        return Block()
    args = running.args
    if arguments["url"] != f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate":
        return Block()
    running.has_requests = True
    return hook.span(None, _generated)


def reward(hook: Hook, arguments: Arguments) -> Block[None]:
    """The scoring of one sample."""
    args = arguments["args"]
    sample = arguments["sample"]
    name = sample.custom_rm_path or args.custom_rm_path or _metadata(sample, "rm_type") or args.rm_type
    return _reward_span(hook, name, args, [sample])


def rewards(hook: Hook, arguments: Arguments) -> Block[None]:
    """The user's function for several samples. With none, slime scores them one by one."""
    args = arguments["args"]
    if args.custom_rm_path is None:
        return Block()
    return _reward_span(hook, args.custom_rm_path, args, arguments["samples"])


def examine(hook: Hook, arguments: Arguments) -> Block[None]:
    """The filter's word is not final, so its group is only remembered."""
    _progress.examined = arguments["args"]
    return Block()


def drop(hook: Hook, arguments: Arguments) -> Block[None]:
    """slime has dropped the group that was examined last."""
    if _progress.examined:
        args, group = _progress.examined
        named = [_name(args, sample) for sample in samples.each(group)]
        trace_event(named, hook.stage, status="filtered", train_step=_progress.step)
    return Block()


def _metadata(sample: Any, key: str) -> Any:
    """It comes from the data set, and need not be a dict."""
    return samples.field_of(sample.metadata, key, None)


def _name(args: Any, sample: Any) -> dict[str, Any]:
    task = _metadata(sample, "source_name") or Path(args.prompt_data or "unknown").stem
    return {"uid": sample.index, "group_id": sample.group_index, "task_name": task}


def _name_for_validation(sample: Any) -> dict[str, Any]:
    """Each data set's samples are numbered from 0 each time, and have no group."""
    named = {"uid": f"{_progress.validation}-{sample.index}"}
    if (config := _dataset.get()) is not None:
        named["task_name"] = config.name
        named["group_id"] = f"{_progress.validation}-{sample.index // config.n_samples_per_eval_prompt}"
    return named


def _is_scoring() -> bool:
    return any(span.details.attrs.get(ROLE) == "reward" for span in current_span().spans)


def _generated(span: SpanHandle, answer: Any) -> None:
    meta = answer["meta_info"]
    span.set(input_tokens=meta.get("prompt_tokens"), output_tokens=meta.get("completion_tokens"))


def _reward_span(hook: Hook, function: str | None, args: Any, scored: list[Any]) -> Block[None]:
    if function:
        hook = replace(hook, stage=f"{hook.stage}.{function.rpartition('.')[2].strip()}")
    if _running.get() is not None:
        return hook.span()
    # `--group-rm` scores a group once its rollouts have ended.
    named = [_name(args, sample) for sample in samples.each(scored)]
    return hook.span(named, partial(_group_scored, args), train_step=_progress.step)


def _group_scored(args: Any, span: SpanHandle, result: Any) -> None:
    scores = result if isinstance(result, (list, tuple)) else [result]
    if len(scores) == len(span.spans):
        for one, score in zip(span.spans, scores, strict=True):
            SpanHandle([one]).set(reward=_number(score, args.reward_key))


def _finished(running: _Running, is_validation: bool, span: SpanHandle, result: Any) -> None:
    """An agent may return several samples for one rollout."""
    args = running.args
    made = samples.each(result)
    if not made:
        return
    key = (is_validation and args.eval_reward_key) or args.reward_key
    scores = [score for sample in made if (score := _number(sample.reward, key)) is not None]
    span.set(status=made[-1].status.value, reward=fmean(scores) if scores else None)
    if not running.has_requests:  # the user's function has a client of its own
        output_tokens = sum(sample.response_length for sample in made)
        input_tokens = sum(len(sample.tokens) for sample in made) - output_tokens
        span.set(input_tokens=input_tokens, output_tokens=output_tokens - running.earlier_tokens)
    if made[0].weight_versions and (version := clean_integer(made[0].weight_versions[0])) is not None:
        span.set(model_step=version, staleness=0 if is_validation else _staleness(args, version))


def _staleness(args: Any, version: int) -> int | None:
    """How many steps were trained between the weights and the step that the rollout is made for."""
    if _progress.step is None or _progress.first_step is None:
        return None
    interval = 1 if args.release_train else args.update_weights_interval
    return max(_progress.step - _progress.first_step - (version - 1) * interval, 0)


def _number(score: Any, key: str | None) -> float | None:
    """A reward may be a dict, which can hold text."""
    if isinstance(score, dict):
        score = score.get(key)
    return float(score) if hasattr(score, "__float__") else None
