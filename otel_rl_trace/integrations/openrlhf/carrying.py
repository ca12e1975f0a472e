"""Takes a group from the sampler to the engine, with no change to the arguments of OpenRLHF's call.

Ray calls already carry the current rollout, so the group travels as one that has a trace but no span.
"""

from opentelemetry.context import get_current
from opentelemetry.trace import SpanContext, TraceFlags

from otel_rl_exporters.format.lines import Details, Origin
from otel_rl_exporters.format.schema import Rollout
from otel_rl_trace.integrations.parts.rollouts import Group
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.runtime import active
from otel_rl_trace.tracing.scope import Activation, Scope, current_scope
from otel_rl_trace.tracing.span import RemoteSpan


class Carrying(Block[None]):
    """A Ray call made in this block takes `group` along."""

    _activation: Activation | None = None

    def __init__(self, group: Group) -> None:
        self._group = group

    def open(self) -> None:
        if (pipeline := active()) is None:
            return
        group = self._group
        rollout = Rollout(group.id, group.id, group.task, group_id=group.id, train_step=group.train_step)
        context = SpanContext(pipeline.trace_ids.of("rollout", group.id), 0, True, TraceFlags(1))
        carrier = RemoteSpan(context, Details("", rollout, {}, Origin()))
        outer = current_scope()
        frame = None if outer is None else outer.frame
        self._activation = Activation(Scope({group.id: carrier}, frame, None), get_current())
        self._activation.enter()

    def close(self, error: BaseException | None) -> None:
        if self._activation is not None:
            self._activation.leave(error)
            self._activation = None


def carried() -> Group | None:
    """The group that came with the call that is being served."""
    scope = current_scope()
    carrier = None if scope is None else scope.first()
    if carrier is None or (rollout := carrier.details.rollout) is None:
        return None
    return Group(str(rollout.uid), rollout.task_name, rollout.train_step)
