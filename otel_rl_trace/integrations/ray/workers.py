"""Hands the config to the workers of a job whose own `ray.init` knows nothing of us."""

from typing import Any

from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.patch import Wrapper
from otel_rl_trace.integrations.ray.env import trace_runtime_env


def init(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `ray.init`. Variables that the job sets itself win."""
    with Guard("passing the config to Ray workers"):
        # Ray lets `runtime_env` replace the job config's, so that one must be kept too.
        theirs = kwargs.get("runtime_env") or getattr(kwargs.get("job_config"), "runtime_env", None) or {}
        if merged := trace_runtime_env(theirs):
            merged["env_vars"] = {**merged.get("env_vars", {}), **(theirs.get("env_vars") or {})}
            kwargs["runtime_env"] = merged
    return original(*args, **kwargs)
