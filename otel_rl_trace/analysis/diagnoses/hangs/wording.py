"""The phrases that several causes use."""

from collections.abc import Iterable, Sequence

from otel_rl_trace.analysis.graph.edges.starvation import Starvation
from otel_rl_trace.analysis.results.phrases import (
    brief,
    count_of,
    joined,
    labelled,
    listed,
    process_name,
    rollout_name,
    seconds,
    stage_name,
)
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.tables.locations import Place, Process
from otel_rl_trace.analysis.tables.repeated_work import Repeat
from otel_rl_trace.analysis.tables.stacks import raised_in
from otel_rl_trace.analysis.tables.trace_model import TraceModel


def name_of(item: OpenItem | Repeat) -> str:
    rank = labelled("rank", item.rank)
    names = {
        "refit": joined(" ", labelled("refit", item.version) or "a refit", rank),
        "step": f"step {item.train_step}",
        "train": joined(" ", "Train worker", rank),
        "trial": f"trial {item.trial}",
        "other": "a call outside any step",
    }
    return names.get(item.kind, f"rollout {rollout_name(item.rollout)}")


def name_of_all(items: Sequence[OpenItem]) -> str:
    """Rollouts in one call over a list are tied, so the call is named and none of them."""
    if len(items) == 1:
        return name_of(items[0])
    return call_for(len(items), items[0].train_step)


def call_for(rollouts: int, step: int | None) -> str:
    return joined(" of ", f"the call for {count_of(rollouts, 'rollout')}", labelled("step", step))


def doing(place: Place) -> str:
    """Such as `the stage verify of rollout math:19`."""
    stage = f"the stage {stage_name(place.stage).removeprefix('the stage ')}"
    if place.rollout is None or place.is_shared:
        return joined(" of ", stage, labelled("step", place.step))
    return f"{stage} of rollout {rollout_name(place.rollout)}"


def waited(wait: Starvation) -> str:
    name = capitalised(name_of(wait.waiter))
    return f"{name} has waited in {stage_name(wait.waiter.stage)} for {seconds(wait.waited_s)}"


def stages_of(items: Iterable[OpenItem]) -> str:
    """Such as `generate and judge`."""
    return listed(list(dict.fromkeys(stage_name(item.stage) for item in items)))


def process_of(item: OpenItem) -> str:
    """A step's name does not say which rank's part of it this is, so its process does."""
    rank = item.process_rank
    if item.kind == "step" and item.rank is not None:
        rank = item.rank
    return process_name(item.actor, item.host, item.pid, rank)


def described(process: Process, rank: int | None = None) -> str:
    """A process as the subject of a sentence."""
    if rank is None:
        rank = process.rank
    name = process_name(process.actor, process.host, process.pid, rank)
    if process.actor is None and rank is None:
        return joined(" ", "the process", process.title, f"({name})")
    return name


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def at(stack: Stack | None) -> str:
    """Such as `, at verify (reward.py:17)`, or nothing."""
    if stack is None or stack.place is None:
        return ""
    return f", at {stack.place}"


def standing(items: Sequence[OpenItem], state: str, stack: Stack | None) -> str:
    """Where the first is, for how long, and how many are like it. `state` is such as `stuck` or `waiting`."""
    first = items[0]
    took = seconds(first.age_s) + ("" if first.lost else " so far")
    if first.usual_s is not None:
        took += f" (usually {seconds(first.usual_s)})"
    name, others = _first_and_others(items, is_past=first.lost)
    text = f"{name} {'was' if first.lost else 'is'} {state} in {stage_name(first.stage)}{at(stack)}: {took}"
    return f"{joined(', on ', text, process_of(first))}.{others}"


def last_seen(items: Sequence[OpenItem], stack: Stack | None) -> str:
    """Where the first was when its process died, and how many others died with it."""
    name, others = _first_and_others(items, is_past=True)
    return f"{name} was in {stage_name(items[0].stage)}{at(stack)}.{others}"


def _first_and_others(items: Sequence[OpenItem], *, is_past: bool) -> tuple[str, str]:
    """The subject of a sentence, and a second sentence such as ` So are 3 others.`"""
    first = items[0]
    tied = [item for item in items if first.call is not None and item.call == first.call] or [first]
    others = len(items) - len(tied)
    one, many = ("was", "were") if is_past else ("is", "are")
    also = f" So {one if others == 1 else many} {count_of(others, 'other')}." if others else ""
    return capitalised(name_of_all(tied)), also


def failure(model: TraceModel, span: int | None, error: str | None) -> str:
    """An error, the line that raised it, and what caused it."""
    text = brief(error).rstrip(".")
    raised = None if span is None else raised_in(model, [span]).get(span)
    if raised is None:
        return text
    text += at(raised.stack)
    if raised.cause is not None:
        text += f", caused by {brief(raised.cause).rstrip('.')}{at(raised.cause_stack)}"
    return text


def ranks(numbers: Sequence[int | None]) -> str:
    if None in numbers:
        return count_of(len(numbers), "other process", "other processes")
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {listed([str(number) for number in numbers])}"
