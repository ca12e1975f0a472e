"""Hooks for the user's own subclasses, which have no name to list and are first met as arguments."""

from typing import Any

from otel_rl_trace.integrations.functions.hook import Hook, HookPlan
from otel_rl_trace.integrations.patch import Patches
from otel_rl_trace.tracing.decorator import traced

# Never undone. The wrappers go idle with tracing, or with the base class's hook, whose name they bear.
_patches = Patches()


def trace_override(hook: Hook, subclass: type) -> None:
    """Trace the subclass's version of the method that `hook` names in its base. Twice is once."""

    def make(function: Any) -> Any:
        return traced(function, HookPlan(hook, function))

    _patches.replace(subclass, hook.path[-1], make, hook.name)
