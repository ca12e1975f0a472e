"""The spans of verl's agent loops. verl has no id for a rollout, so each hook derives the same one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.tracing.handle import SpanHandle, current_span
from otel_rl_trace.tracing.span import RlSpan

# verl turns a tool's failure into a response that begins like this. The rest may quote the model.
_TOOL_FAILURES = {
    "Error executing tool '": "the tool raised an exception",
    "Unknown function '": "the model called a tool that does not exist",
    "Invalid JSON in arguments for '": "the model's arguments were not JSON",
}
_NAMING = ("uid", "data_source", "priority")


def group(hook: Hook, arguments: Arguments) -> Spanned:
    """One prompt of the v1 worker, with a span for each of its rollouts."""
    prompt = arguments["prompt"]
    trajectory = arguments["trajectory"]
    config = arguments["self"].config.actor_rollout_ref.rollout
    if trajectory["validate"]:
        config = config.val_kwargs
    count = prompt.get("__rollout_n__", config.n)
    naming = {key: prompt.get(key) for key in _NAMING}
    samples = [_sample(naming | {"session_id": number}, trajectory) for number in range(int(count))]
    return hook.span(samples)


def batch(hook: Hook, arguments: Arguments) -> Spanned:
    """The classic worker has no call for one group: it takes a share of the batch."""
    data = arguments["batch"]
    columns = data.non_tensor_batch
    meta = data.meta_info
    indexes = columns["index"].tolist() if "index" in columns else range(len(data))
    shared = {"step": meta.get("global_steps", -1), "validate": meta.get("validate", False)}
    samples = []
    repeat = 0
    for row, index in enumerate(indexes):
        repeat += 1
        if row == 0 or indexes[row - 1] != index:
            repeat = 0
        naming = {key: columns[key][row] for key in _NAMING if key in columns}
        samples.append(_sample(naming, shared | {"sample_index": index, "rollout_n": repeat}))
    return hook.span(samples)


def rollout(hook: Hook, arguments: Arguments) -> Spanned:
    """One run of an agent loop."""
    trajectory = arguments["trajectory"]
    attributes = {"verl.agent": arguments.get("agent_name"), "verl.validate": bool(trajectory["validate"])}
    return hook.span(_sample(arguments, trajectory), **attributes)


def generate(hook: Hook, arguments: Arguments) -> Spanned:
    """One request to the generation server."""
    return hook.span(None, _generated, input_tokens=len(arguments["prompt_ids"]))


def tool(hook: Hook, arguments: Arguments) -> Spanned:
    """One tool call, named for its tool."""
    name = arguments["tool_call"].name
    # The model wrote the name, so one that is no tool's is neither recorded nor made a stage.
    if name not in arguments["self"].tools:
        name = "unknown"
    return replace(hook, stage=f"{hook.stage}.{name}").span(None, _tool_returned)


def reward(hook: Hook, arguments: Arguments) -> Spanned:
    """The scoring of a finished rollout."""
    return hook.span(None, partial(_scored, current_span(), arguments["outputs"]))


def _sample(given: Mapping[str, Any], trajectory: Mapping[str, Any]) -> dict[str, Any]:
    step = int(trajectory["step"])
    if (group_id := given.get("uid")) is None:
        group_id = f"{'val' if trajectory['validate'] else 'train'}-{step}-{trajectory['sample_index']}"
    if (member := given.get("session_id")) is None:
        # `rollout_n` starts again in each worker. `priority` is the row in the whole batch.
        member = trajectory["rollout_n"]
        if given.get("priority") is not None:
            member = f"{member}_{given['priority']}"
    return {
        "uid": f"{group_id}_{member}",
        "group_id": str(group_id),
        "task_name": given.get("data_source"),
        "extra_fields": {"_trace_train_step": step if step >= 0 else None},
    }


def _generated(span: SpanHandle, output: Any) -> None:
    span.set(output_tokens=len(output.token_ids), model_step=output.extra_fields.get("global_steps"))
    span.set(**{"verl.stop_reason": output.stop_reason})


def _tool_returned(span: SpanHandle, result: Any) -> None:
    response, tool_reward, _ = result
    span.set(**{"verl.tool_reward": tool_reward})
    for beginning, message in _TOOL_FAILURES.items():
        if (response.text or "").startswith(beginning):
            for each in span.spans:
                if isinstance(each, RlSpan):
                    each.fail("error", message)


def _scored(whole: SpanHandle, outputs: Any, span: SpanHandle, result: None) -> None:
    """Both workers pass here with the finished rollout; the v1 worker returns nothing."""
    last = outputs[-1]
    span.set(reward=last.reward_score)
    # The oldest weights that had a part in it, which is what staleness is counted from.
    whole.set(reward=last.reward_score, model_step=last.extra_fields.get("min_global_steps"))
    whole.set(status="completed", **{"verl.turns": last.num_turns})
