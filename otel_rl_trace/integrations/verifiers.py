"""The table of `verifiers`. An episode is a rollout, and the episodes of one task are a group.

Its agents are programs of their own. Their calls to the model come through a server in this process.
"""

import os
import weakref
from typing import Any

from otel_rl_exporters.format.attributes import REWARD
from otel_rl_trace.integrations import rows
from otel_rl_trace.integrations.parts import scopes
from otel_rl_trace.integrations.parts.rollouts import Sample, status_of
from otel_rl_trace.integrations.table import Integration
from otel_rl_trace.tracing import transcripts
from otel_rl_trace.tracing.activation import Current
from otel_rl_trace.tracing.scope import Scope, current_scope, current_span

_ROLLOUT = "verifiers.v1.rollout:Rollout"

_scopes: dict[str, Scope | None] = {}  # by the id of an agent's trace


def _sample(env: Any, /, task: Any) -> Sample:
    group = task.data.idx if task.data.idx is not None else task.key
    return {"uid": f"{group}-{os.urandom(4).hex()}", "group_id": str(group), "task_name": env.config.env_id}


def _outcome(result: Any) -> dict[str, Any]:
    """It turns errors into a field of the episode. With several agents, the reward is the last one's."""
    if transcripts.are_wanted():
        transcripts.trace_transcript(None, [message for trace in result.traces for message in trace.messages])
    if not result.ok:
        errors = [*(trace.last_error for trace in result.traces if trace.last_error), *result.errors]
        scopes.fail(current_span(), str(errors[0].type) if errors else "an agent failed")
        return {"status": "failed"}
    trace = result.traces[-1]
    parts = {f"{REWARD}.{name}": each.score for name, each in trace.rewards.items() if each is not None}
    return {"status": status_of(trace.is_truncated), "reward": trace.reward, **parts}


def _begin_turn(rollout: Any, /) -> None:
    if rollout.trace.id not in _scopes:
        weakref.finalize(rollout, _scopes.pop, rollout.trace.id, None)
    _scopes[rollout.trace.id] = current_scope()


def _of_the_caller(server: Any, /, request: Any, dialect: Any) -> Current:
    session = server.sessions.get(dialect.secret(request.headers))
    return Current(session and _scopes.get(session.trace.id))


def _is_a_reward(fn: Any, scoring: Any) -> bool:
    return hasattr(fn, "_vf_weight") or getattr(fn, "__name__", "") == "score"


def _reward_name(fn: Any) -> str:
    return str(getattr(getattr(fn, "__self__", None), "reward_name", None) or fn.__name__)


_ROWS = (
    rows.Rollout("verifiers.v1.env:Env.run_episode", sample=_sample, after=_outcome),
    rows.Tool(f"{_ROLLOUT}.open", "sandbox.start"),
    rows.Span(f"{_ROLLOUT}.step", "agent", inside=_begin_turn),
    rows.Generate(
        "verifiers.v1.interception.server:InterceptionServer.handle_request",
        always=True,
        around=_of_the_caller,
    ),
    rows.Row("verifiers.v1.task:Task.score", keep={"scoring": "self"}),
    rows.Reward("verifiers.v1.utils.decorators:invoke", when=_is_a_reward, suffix=_reward_name),
)

INTEGRATION = Integration("verifiers", "==0.4.0", rows=_ROWS)
