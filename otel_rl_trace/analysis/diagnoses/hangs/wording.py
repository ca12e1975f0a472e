"""The phrases that several causes use."""

from collections.abc import Sequence

from otel_rl_trace.analysis.graph.edges.starvation import Starvation
from otel_rl_trace.analysis.results.phrases import (
    brief,
    count_of,
    joined,
    labelled,
    listed,
    process_name,
    seconds,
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
        "refit": joined(" ", f"refit {item.version}", rank),
        "step": f"step {item.train_step}",
        "train": joined(" ", "Train worker", rank),
        "trial": f"trial {item.trial}",
        "other": "a call outside any step",
    }
    return names.get(item.kind, f"rollout {item.rollout}")


def name_of_all(items: Sequence[OpenItem]) -> str:
    """Rollouts in one call over a list are tied, so the call is named and none of them."""
    if len(items) == 1:
        return name_of(items[0])
    return call_for(len(items), items[0].train_step)


def call_for(rollouts: int, step: int | None) -> str:
    return joined(" of ", f"the call for {count_of(rollouts, 'rollout')}", labelled("step", step))


def doing(place: Place) -> str:
    """Such as `the stage verify of rollout math:19`."""
    rollout = None if place.is_shared else place.rollout
    return joined(
        " of ", f"the stage {place.stage}", labelled("rollout", rollout) or labelled("step", place.step)
    )


def waited(wait: Starvation) -> str:
    return (
        f"{capitalised(name_of(wait.waiter))} has waited in {wait.waiter.stage} for {seconds(wait.waited_s)}"
    )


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


def standing(items: Sequence[OpenItem], verdict: str, stack: Stack | None) -> str:
    """Where the first has been for how long, and how many are like it."""
    first = items[0]
    tied = [item for item in items if first.call is not None and item.call == first.call] or [first]
    text = f"{capitalised(name_of_all(tied))} has been in {first.stage} for {seconds(first.age_s)}"
    if first.usual_s is not None:
        text += f" (usually {seconds(first.usual_s)})"
    text = joined(" on ", text, process_of(first)) + f"{at(stack)}: {verdict}."
    if others := len(items) - len(tied):
        verb = "is" if others == 1 else "are"
        text += f" So {verb} {count_of(others, 'other')}."
    return text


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
