"""The rollouts of verl's agent loops."""

import os
from collections.abc import Mapping
from typing import Any

from otel_rl_trace.integrations.parts import scopes
from otel_rl_trace.integrations.parts.rollouts import Sample, staleness
from otel_rl_trace.tracing import transcripts
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import NO_SPAN, SpanHandle
from otel_rl_trace.tracing.scope import current_span

# verl turns a tool's failure into a response that begins like this. The rest may quote the model.
_TOOL_FAILURES = {
    "Error executing tool '": "the tool raised an exception",
    "Unknown function '": "the model called a tool that does not exist",
    "Invalid JSON in arguments for '": "the model's arguments were not JSON",
}
_STATUS_BY_STOP_REASON = {"abort": "aborted", "aborted": "aborted", "length": "truncated"}


class Episode(Block[None]):
    """One run of an agent loop. The v1 worker returns nothing, so the calls inside say how it went."""

    span = NO_SPAN
    status = "completed"
    oldest_version: int | None = None
    has_answered = False  # a later request is a distillation teacher's

    def __init__(self, worker: Any, /, trajectory: Mapping[str, Any], **row: Any) -> None:
        step = int(trajectory["step"])
        self.train_step = step if step >= 0 else None
        self.agent = row.get("agent_name")
        self.is_validation = bool(trajectory["validate"])
        is_async = _is_v1(row) and worker.config.trainer.get("v1", {}).get("trainer_mode", "sync") != "sync"
        self.is_background = is_async and not self.is_validation

    def open(self) -> None:
        self.span = current_span()

    def close(self, error: BaseException | None) -> None:
        if error is None:
            self.span.set(status=self.status)
        elif isinstance(error, Exception):
            self.span.set(status="failed")
        # Only now, or spans inside would inherit the version without its staleness.
        self.span.set(**policy_version(self.oldest_version, self.train_step))


def sample(trajectory: Mapping[str, Any], **row: Any) -> Sample:
    step = int(trajectory["step"])
    task = row.get("data_source")
    if _is_v1(row):
        return v1_sample(str(row["uid"]), row["session_id"], task)
    if (numbered := classic_sample(row, step)) is not None:
        return numbered
    if (group := row.get("uid")) is None:
        group = f"{'val' if trajectory['validate'] else 'train'}-{step}-{trajectory['sample_index']}"
    # `rollout_n` will not do: it starts again in each worker, and a group may be split between two.
    return v1_sample(str(group), os.urandom(4).hex(), task)


def note_generation(span: SpanHandle, result: Any, episode: Episode | None = None) -> None:
    status = _STATUS_BY_STOP_REASON.get(result.stop_reason)
    if status == "aborted":
        span.set(status=status)
    if episode is None or episode.has_answered:
        return
    version = result.extra_fields.get("global_steps")
    span.set(**policy_version(version, episode.train_step))
    episode.status = status or "completed"
    if episode.oldest_version is None:
        episode.oldest_version = version


def fail_if_the_tool_did(span: SpanHandle, result: Any) -> None:
    for beginning, message in _TOOL_FAILURES.items():
        if (result[0].text or "").startswith(beginning):
            scopes.fail(span, message)


def note_answer(worker: Any, /, outputs: Any, episode: Episode | None = None) -> None:
    """Both workers pass here with the finished rollout, also when there is nothing for them to score."""
    if episode is not None:
        episode.has_answered = True
        episode.span.set(reward=outputs[-1].reward_score, **{"verl.turns": outputs[-1].num_turns})
        if len(outputs[-1].response_ids) >= worker.rollout_config.response_length:
            episode.status = "truncated"
        if transcripts.are_wanted():  # the response holds every turn, and what the tools answered
            parts = {"prompt": outputs[-1].prompt_ids, "response": outputs[-1].response_ids}
            texts = [{"role": role, "content": worker.tokenizer.decode(ids)} for role, ids in parts.items()]
            transcripts.trace_transcript(None, texts)


def scores(worker: Any, /, outputs: Any) -> bool:
    return outputs[-1].reward_score is None and worker.reward_loop_worker_handles is not None


def note_score(span: SpanHandle, outputs: Any, episode: Episode | None = None) -> None:
    span.set(reward=outputs[-1].reward_score)
    if episode is not None:
        episode.span.set(reward=outputs[-1].reward_score)


def policy_version(version: int | None, step: int | None) -> dict[str, Any]:
    """The fields for weights of this version."""
    return {"model_step": version, "staleness": staleness(step, version)}


def v1_sample(group: str, session: object, task: object) -> Sample:
    """verl has no id for a rollout, so the worker and the trainer derive the same one."""
    return {"uid": f"{group}_{session}", "group_id": group, "task_name": task}


def classic_sample(row: Mapping[str, Any], step: int | None) -> Sample | None:
    """The same for a row of the classic trainer's batch, if verl has numbered the rows."""
    # A dataset's own `priority` is a Python object, and alike for a whole group.
    if row.get("uid") is None or getattr(row.get("priority"), "dtype", None) != "int64":
        return None
    # With the step, since a validation set may bring its own uids to every validation.
    return v1_sample(str(row["uid"]), f"{step}_{row['priority']}", row.get("data_source"))


def _is_v1(row: Mapping[str, Any]) -> bool:
    return "session_id" in row and "global_steps" in row
