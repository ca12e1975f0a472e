"""Puts the trace config into Ray runtime envs."""

from collections.abc import Mapping
from typing import Any

from otel_rl_trace.config import environment, notices
from otel_rl_trace.integrations.ray import private
from otel_rl_trace.integrations.ray.nsight import checked
from otel_rl_trace.tracing import runtime


def trace_runtime_env(
    base: Mapping[str, Any] | None = None, *, nsight: str | Mapping[str, str] | None = None
) -> dict[str, Any]:
    """A copy of `base` with the trace config added, for `ray.init(runtime_env=...)` or an actor.

    `nsight` is Ray's setting of that name: "default", or options for `nsys profile`.
    """
    if nsight is not None:
        base = dict(base or {})
        base.pop(private.NSIGHT_KEY, None)
        base["nsight"] = checked(nsight)
    # Ray refuses a variable that both the submitted job and `ray.init` set, even to the same value.
    taken = private.variables_of_the_submitted_job()
    return _merged(base, {name: value for name, value in _variables().items() if name not in taken})


def merge_trace_runtime_env(actor_options: dict[str, Any]) -> dict[str, Any]:
    """Add the trace config to the options of an actor or a task, and return the same dict."""
    if variables := _variables():
        actor_options["runtime_env"] = _merged(actor_options.get("runtime_env"), variables)
    return actor_options


def _merged(base: Mapping[str, Any] | None, variables: dict[str, str]) -> dict[str, Any]:
    merged = dict(base or {})
    if variables:
        merged["env_vars"] = {**(merged.get("env_vars") or {}), **variables}
    return merged


def _variables() -> dict[str, str]:
    pipeline = runtime.current()
    if pipeline is None:
        return {}
    if pipeline.sender is not None and (secrets := environment.withheld(pipeline.config)):
        notices.warn(
            f"{', '.join(secrets)} is not passed to Ray workers, since Ray's dashboard shows runtime envs. "
            "Set it on every node, or set forward_otlp_headers."
        )
    return {name: _escaped(name, value) for name, value in runtime.get_trace_env_vars().items()}


def _escaped(name: str, value: str) -> str:
    """Keep Ray from expanding `$NAME`."""
    if name.startswith(environment.PREFIX):
        return value.replace("$", environment.DOLLAR)
    if name.endswith(("_HEADERS", "_ATTRIBUTES", "_ENDPOINT")):
        return value.replace("$", "%24")
    return value
