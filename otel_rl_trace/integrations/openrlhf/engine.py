"""The rollouts, which OpenRLHF runs inside the actor of each vLLM engine."""

import os
from contextvars import ContextVar
from functools import partial
from typing import Any

from otel_rl_trace.integrations.functions.hook import Arguments, Hook
from otel_rl_trace.integrations.openrlhf.carrying import carried
from otel_rl_trace.integrations.parts import rollouts, weights
from otel_rl_trace.integrations.parts.blocks import Holding
from otel_rl_trace.integrations.parts.overrides import trace_override
from otel_rl_trace.integrations.parts.rollouts import Group
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle

UPDATES = ("update_weight", "update_weight_cuda_ipc")

_group: ContextVar[Group | None] = ContextVar("otel_rl_trace_openrlhf_group", default=None)
_version: int | None = 0  # of the weights that this engine has


def group(hook: Hook, arguments: Arguments) -> Block[None]:
    """One prompt. It has no span of its own."""
    global _version
    if not all(hasattr(arguments["self"], method) for method in UPDATES):
        _version = None  # new weights could come unseen
    executor = arguments["self"].executor
    trace_override(ROLLOUT, type(executor))
    if (agent := getattr(executor, "agent_instance_cls", None)) is not None:
        trace_override(RESET, agent)
        trace_override(STEP, agent)
    found = carried() or Group(os.urandom(6).hex(), None, None)
    if found.train_step is None and _version is not None:
        found.train_step = _version
        if not found.is_validation:
            found.train_step += 1
    return Holding(_group, found)


def generate(hook: Hook, arguments: Arguments) -> Block[None]:
    """One request to vLLM."""
    return hook.span(None, _generated, input_tokens=len(arguments["prompt_token_ids"]))


def update(hook: Hook, arguments: Arguments) -> Block[None]:
    """The arrival of one parameter. Nothing is generated until the rest have come."""
    global _version
    _version = weights.callers_step()
    return Block()


def _rollout(hook: Hook, arguments: Arguments) -> Block[None]:
    if (found := _group.get()) is None:
        return Block()
    return rollouts.root(hook, found, found.next_sample, partial(_executed, found, _version))


def _executed(group: Group, version: int | None, span: SpanHandle, output: Any) -> None:
    span.set(status=rollouts.status_of(output.get("truncated", False)), model_step=version)
    if version is not None and group.train_step is not None:
        span.set(staleness=max(group.train_step - 1 - version, 0))
    if output.get("reward") is not None:
        span.set(reward=float(output["reward"]))


def _generated(span: SpanHandle, output: Any) -> None:
    span.set(output_tokens=len(output.outputs[0].token_ids))


def _step(hook: Hook, arguments: Arguments) -> Block[None]:
    return hook.span(None, rollouts.environment_stepped)


ROLLOUT = Hook("openrlhf.utils.agent:AgentExecutorBase.execute", "rollout", _rollout)
RESET = Hook("openrlhf.utils.agent:AgentInstanceBase.reset", "env.reset", rollouts.plain, role="tool")
STEP = Hook("openrlhf.utils.agent:AgentInstanceBase.step", "env.step", _step, role="tool")
