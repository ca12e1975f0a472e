"""The spans of verl's agent loops."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from otel_rl_exporters.format import attributes as names
from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import NO_SPAN, SpanHandle
from otel_rl_trace.tracing.span import RlSpan
from otel_rl_trace.tracing.spans import trace_span

# verl turns a tool's failure into a response that begins like this. The rest may quote the model.
_TOOL_FAILURES = {
    "Error executing tool '": "the tool raised an exception",
    "Unknown function '": "the model called a tool that does not exist",
    "Invalid JSON in arguments for '": "the model's arguments were not JSON",
}
_STATUS_BY_STOP_REASON = {"abort": "aborted", "aborted": "aborted", "length": "truncated"}

_current: ContextVar["Rollout | None"] = ContextVar("otel_rl_trace_verl_rollout", default=None)


class Rollout(Block[None]):
    """One run of an agent loop. The v1 worker returns nothing, so the calls inside say how it went."""

    span = NO_SPAN
    status = "completed"
    oldest_version: int | None = None
    has_answered = False  # a later request is a distillation teacher's

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        trajectory = arguments["trajectory"]
        self.step = int(trajectory["step"])
        is_validation = bool(trajectory["validate"])
        fields = {
            "train_step": self.step if self.step >= 0 else None,
            names.VALIDATION: is_validation or None,
            names.BACKGROUND: (not is_validation and _is_asynchronous(arguments)) or None,
            "verl.agent": arguments.get("agent_name"),
            "verl.validate": is_validation,
        }
        self._block = trace_span(_sample(arguments, trajectory), hook.stage, **fields)
        self._before = _current.get()

    def open(self) -> None:
        self.span = self._block.__enter__()
        _current.set(self)

    def close(self, error: BaseException | None) -> None:
        _current.set(self._before)
        if error is None:
            self.span.set(status=self.status)
        elif isinstance(error, Exception):
            self.span.set(status="failed")
        # Only now, or spans inside would inherit the version without its staleness.
        self.span.set(**policy_version(self.oldest_version, self.step))
        self._block.leave(None, error, None)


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


def reward(hook: Hook, arguments: Arguments) -> Block[None]:
    """Both workers pass here with the finished rollout, also when there is nothing for them to score."""
    worker = arguments["self"]
    output = arguments["outputs"][-1]
    whole = NO_SPAN
    if (rollout := _current.get()) is not None:
        whole = rollout.span
        rollout.has_answered = True
        whole.set(reward=output.reward_score, **{"verl.turns": output.num_turns})
        if len(output.response_ids) >= worker.rollout_config.response_length:
            rollout.status = "truncated"
    if output.reward_score is not None or worker.reward_loop_worker_handles is None:
        return Block()

    def scored(span: SpanHandle, result: None) -> None:
        span.set(reward=output.reward_score)
        whole.set(reward=output.reward_score)

    return hook.span(None, scored)


def policy_version(version: int | None, step: int) -> dict[str, Any]:
    """The fields for weights of this version. Step n is on-policy with version n - 1."""
    if version is None or step < 0:
        return {"model_step": version}
    return {"model_step": version, "staleness": max(step - 1 - version, 0)}


def v1_sample(group: str, session: object, task: object) -> dict[str, Any]:
    """verl has no id for a rollout, so the worker and the trainer derive the same one."""
    return {"uid": f"{group}_{session}", "group_id": group, "task_name": task}


def classic_sample(row: Mapping[str, Any], step: int | None) -> dict[str, Any] | None:
    """The same for a row of the classic trainer's batch, if verl has numbered the rows."""
    # A dataset's own `priority` is a Python object, and alike for a whole group.
    if row.get("uid") is None or getattr(row.get("priority"), "dtype", None) != "int64":
        return None
    # With the step, since a validation set may bring its own uids to every validation.
    return v1_sample(str(row["uid"]), f"{step}_{row['priority']}", row.get("data_source"))


def _sample(row: Mapping[str, Any], trajectory: Mapping[str, Any]) -> dict[str, Any]:
    step = int(trajectory["step"])
    task = row.get("data_source")
    if _is_v1(row):
        return v1_sample(str(row["uid"]), row["session_id"], task)
    if (sample := classic_sample(row, step)) is not None:
        return sample
    if (group := row.get("uid")) is None:
        group = f"{'val' if trajectory['validate'] else 'train'}-{step}-{trajectory['sample_index']}"
    # `rollout_n` will not do: it starts again in each worker, and a group may be split between two.
    return v1_sample(str(group), os.urandom(4).hex(), task)


def _is_v1(row: Mapping[str, Any]) -> bool:
    return "session_id" in row and "global_steps" in row


def _is_asynchronous(arguments: Arguments) -> bool:
    """Whether the trainer goes on, and at last ends, without waiting for this rollout."""
    if not _is_v1(arguments):
        return False
    return bool(arguments["self"].config.trainer.get("v1", {}).get("trainer_mode", "sync") != "sync")


def _generated(span: SpanHandle, output: Any) -> None:
    status = _STATUS_BY_STOP_REASON.get(output.stop_reason)
    span.set(output_tokens=len(output.token_ids), **{"verl.stop_reason": output.stop_reason})
    if status == "aborted":
        span.set(status=status)
    rollout = _current.get()
    if rollout is None or rollout.has_answered:
        return
    version = output.extra_fields.get("global_steps")
    span.set(**policy_version(version, rollout.step))
    rollout.status = status or "completed"
    if rollout.oldest_version is None:
        rollout.oldest_version = version


def _tool_returned(span: SpanHandle, result: Any) -> None:
    response, tool_reward, _ = result
    span.set(**{"verl.tool_reward": tool_reward})
    for beginning, message in _TOOL_FAILURES.items():
        if (response.text or "").startswith(beginning):
            for each in span.spans:
                if isinstance(each, RlSpan):
                    each.fail("error", message)
