"""`AsyncGRPOTrainer`, whose rollouts run in a child process that the steps do not wait for."""

import math
from collections import Counter, OrderedDict
from typing import Any

from otel_rl_trace.integrations import rows
from otel_rl_trace.integrations.parts.overrides import trace_override
from otel_rl_trace.integrations.parts.rollouts import MAX_GROUPS, Sample, status_of
from otel_rl_trace.integrations.trl.completions import offer_each
from otel_rl_trace.tracing.points import trace_event

_MODULE = "trl.trainer.async_grpo_trainer"
_LOOP = f"{_MODULE}:AsyncRolloutLoop"
_TRAINER = f"{_MODULE}:AsyncGRPOTrainer"
_TRANSFER = "trl.generation.weight_transfer:WeightTransferClient"

_begun: Counter[int] = Counter()  # by group
_finished: "OrderedDict[int, Sample]" = OrderedDict()  # by the id of its completion, which its group keeps


def _sample(loop: Any, /, group_id: int) -> Sample:
    """The first sync makes version 1, of the weights that step 1 begins with."""
    _begun[group_id] += 1
    steps = {"_trace_train_step": loop.model_version, "_trace_model_step": loop.model_version - 1}
    uid = f"{group_id}-{_begun[group_id] - 1}"
    return {"uid": uid, "group_id": group_id, "task_name": "train", "extra_fields": steps}


def _outcome(loop: Any, /, episode: Sample, result: Any) -> dict[str, Any]:
    _finished[id(result.completion)] = episode
    if len(_finished) > MAX_GROUPS:
        _finished.popitem(last=False)
    episode["status"] = status_of(
        bool(result.completion_ids) and result.completion_ids[-1] not in loop.eos_token_ids
    )
    return {"status": episode["status"]}


def _members(group: Any) -> list[Sample] | None:
    _begun.pop(group.group_id, None)
    found = [_finished.pop(id(completion), None) for completion in group.completions]
    return [each for each in found if each is not None] if all(found) else None


def _rewards(loop: Any, /, result: Any) -> list[dict[str, float]]:
    found = []
    for scores in result.T.tolist():
        given = {
            name: score
            for name, score in zip(loop.reward_func_names, scores, strict=True)
            if not math.isnan(score)
        }
        fields = {f"trl.reward.{name}": score for name, score in given.items()}
        found.append(fields | {"reward": sum(given.values())} if given else {})
    return found


def _mark_dropped(members: list[Sample], result: Any) -> None:
    if not result:
        trace_event(members, "filtered", status="filtered")


def _tool_name(tool_calls: list[Any]) -> str | None:
    return tool_calls[0]["function"]["name"] if len(tool_calls) == 1 else None


def _trace_the_users_loop(loop: Any, /) -> None:
    if type(loop).generate_one.__qualname__ != "AsyncRolloutLoop.generate_one":
        trace_override(_ROLLOUT.hook({"episode"}), type(loop))


_ROLLOUT = rows.Rollout(
    f"{_LOOP}.generate_one",
    keep={"episode": _sample},
    sample=lambda episode: episode,
    background=True,
    after=_outcome,
)

ROWS = (
    rows.Row(f"{_LOOP}._run", before=_trace_the_users_loop),
    _ROLLOUT,
    rows.Generate(f"{_LOOP}.generate_one_turn", input_tokens="prompt_ids", output_tokens="result.output_ids"),
    rows.Tool(f"{_LOOP}._execute_tool_calls", suffix=_tool_name, known=lambda tool_dict: [None, *tool_dict]),
    rows.Row(f"{_LOOP}._score_group", "reward", always=True, keep={"members": _members}, after=_mark_dropped),
    rows.Reward(
        f"{_LOOP}._calculate_rewards",
        sample=lambda members: members,
        before=lambda members, group: offer_each(members, group.prompts, group.completions),
        after=_rewards,
    ),
    rows.Phase(f"{_TRAINER}.compute_loss", "train.forward"),
    rows.WeightSync(f"{_TRAINER}._sync_weight", version="self.state.global_step", always=True),
    rows.SyncPhase(f"{_TRANSFER}.pause", "refit.pause"),
    rows.WeightTransfer(f"{_TRANSFER}.send_weights", backend="trl.vllm", transport=lambda: "server"),
    rows.SyncPhase(f"{_TRANSFER}.resume", "refit.resume"),
)
