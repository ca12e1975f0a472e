"""XTuner's rollouts. Only the producer knows a sample's task and step, so the root is its call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from otel_rl_exporters.format.attributes import VALIDATION
from otel_rl_exporters.format.schema import Rollout
from otel_rl_trace import samples
from otel_rl_trace.integrations.functions.hook import After, Arguments, Hook
from otel_rl_trace.integrations.parts.blocks import Holding, Nested
from otel_rl_trace.integrations.parts.overrides import trace_override
from otel_rl_trace.integrations.xtuner.trainer import is_validating
from otel_rl_trace.tracing import rank
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle, current_span
from otel_rl_trace.tracing.points import trace_event
from otel_rl_trace.tracing.span import AnySpan


def group(hook: Hook, arguments: Arguments) -> Block[None]:
    """The rollouts of one prompt."""
    producer = arguments["self"]
    # A finished sample comes back with its group if a sibling was aborted.
    states = [state for state in arguments["rollout_state"] if state.status.value != "completed"]
    if not states:
        return Block()
    fields = {
        "train_step": _step_of(producer),
        "model_step": producer.model_step,
        "producer_future_step": producer.train_step,
        VALIDATION: is_validating.get() or None,
    }
    named = [_name(producer, state) for state in states]
    return hook.span(named, partial(_finished, producer), **fields)


def keep_or_drop(hook: Hook, arguments: Arguments) -> Block[None]:
    """The user's filter is asked after the rollouts have ended, and only a counter shows its answer."""
    producer = arguments["self"]
    named = [_name(producer, state) for state in arguments["group"]]
    counts = producer.progress.filtered_samples
    before = counts[producer.task_name]

    def note(is_kept: bool) -> None:
        if counts[producer.task_name] > before:
            trace_event(named, hook.stage, status="filtered", train_step=_step_of(producer))

    return After(note)


def new_loop(hook: Hook, arguments: Arguments) -> Block[None]:
    """Each kind of agent loop, the user's too, has a `generate_sample` of its own."""
    name = hook.name.replace("__init__", "generate_sample")
    trace_override(Hook(name, hook.stage, _one_sample), type(arguments["self"]))
    return Block()


def generate(hook: Hook, arguments: Arguments) -> Block[None]:
    """One call of a rollout worker, with its retries."""
    worker = arguments["self"]
    state = arguments["rollout_state"]
    rank.declare(worker.rank)
    named = _current_rollouts(state)
    if not named or state.status.value == "completed" or worker.receive_abort_request.is_set():
        return Block()  # the last two return at once, with the tokens that the sample had
    earlier_tokens = len(state.response_ids or ()) if worker.enable_partial_rollout else 0
    return hook.span(named, partial(_generated, earlier_tokens), worker_rank=worker.rank)


def reward(hook: Hook, arguments: Arguments) -> Block[None]:
    """The judging of a sample, or of a group."""
    judger = arguments["self"].judger
    if not hasattr(judger, "branches"):  # or else the branches have the names
        hook = replace(hook, stage=f"{hook.stage}.{judger.get_judger_name()}")
    return hook.span(_current_rollouts(arguments["rollout_state"]))


def branch(hook: Hook, arguments: Arguments) -> Block[None]:
    """One of the judgers that a composed one asks."""
    return replace(hook, stage=f"{hook.stage}.{arguments['key']}").span()


def _one_sample(hook: Hook, arguments: Arguments) -> Block[None]:
    """It tells a sample from its siblings, for all that the loop calls."""
    state = next(value for value in arguments.values() if hasattr(value, "rollout_id"))
    named = _current_rollouts(state)
    if not named or samples.alias.get() is not None:  # an override is calling its base
        return Block()
    alias = samples.Alias(type(state), samples.uid_of(state), named[0].uid, named[0].task_name)
    return Nested(hook.span(named), Holding(samples.alias, alias))


def _step_of(producer: Any) -> int:
    """A validation belongs to the step whose weights it tests, which is 0 before training."""
    return int(producer.model_step if is_validating.get() else producer.train_step)


def _name(producer: Any, state: Any) -> dict[str, Any]:
    """Validation counts its samples from 0, as training does."""
    named = {"uid": state.rollout_id, "group_id": state.group_id}
    if is_validating.get():
        named = {field: f"val-{number}" for field, number in named.items()}
    return named | {"task_name": producer.task_name, "session_uid": state.session_id}


def _is_of(span: AnySpan, state: Any) -> bool:
    rollout = span.details.rollout
    return rollout is not None and str(rollout.uid).removeprefix("val-") == str(state.rollout_id)


def _current_rollouts(states: Any) -> list[Rollout]:
    """What the spans round this call say of a sample, or of each in a list."""
    spans: Sequence[AnySpan] = current_span().spans
    found = [span.details.rollout for span in spans for state in samples.each(states) if _is_of(span, state)]
    return [rollout for rollout in found if rollout is not None]


def _generated(earlier_tokens: int, span: SpanHandle, state: Any) -> None:
    span.set(input_tokens=len(state.tokens or state.prompt_ids or ()))
    span.set(output_tokens=max(len(state.response_ids or ()) - earlier_tokens, 0))


def _finished(producer: Any, span: SpanHandle, states: list[Any]) -> None:
    for state in states:
        own = SpanHandle([each for each in span.spans if _is_of(each, state)])
        status = state.status.value
        if status == "completed" and state.finish_reason == "length":
            status = "truncated"
        oldest = min(state.response_model_steps or [producer.model_step])
        own.set(status=status, session_uid=state.session_id, reward=(state.reward or {}).get("score"))
        # As XTuner's `seq_staleness`: step 5 is on-policy with the weights of step 4.
        own.set(model_step=oldest, staleness=max(producer.train_step - oldest - 1, 0))
