"""This process's pipeline: configured in code, or started from the environment on first use."""

import os
import threading
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from opentelemetry.trace import TracerProvider

from otel_rl_exporters import guard
from otel_rl_exporters.guard import Guard
from otel_rl_trace.config import environment, folders, notices
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.tracing import git, hooks, ids, slurm
from otel_rl_trace.tracing.listeners import Forwarder
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.sdk import processors_of

FLUSH_TIMEOUT_S = 0.2


class HasPipeline(Protocol):
    pipeline: Pipeline | None


# Where it is set, spans go to its pipeline, or nowhere, in place of this process's.
override: ContextVar[HasPipeline | None] = ContextVar("otel_rl_trace_recorder", default=None)

_guard = Guard("starting or stopping tracing")
_lock = threading.RLock()
_pipeline: Pipeline | None = None
_asked_for: tuple[TraceConfig, TracerProvider | None] | None = None
_exported = environment.Exported({})
_starting = False

# With tracing off, every traced call asks whether the environment has turned it on since. A miss in
# `os.environ` costs a microsecond, and one in the dict behind it next to nothing.
_raw_get = getattr(os.environ, "_data", os.environ).get
_OURS, _XTUNERS = map(getattr(os.environ, "encodekey", str), environment.OFF)
_switches_seen: tuple[Any, Any] = (None, None)


def active() -> Pipeline | None:
    """Where a span made here and now goes, or None when tracing is off or paused."""
    chosen = override.get()
    if chosen is not None:
        pipeline = chosen.pipeline
    elif _pipeline is not None:
        pipeline = _pipeline
    elif (_raw_get(_OURS), _raw_get(_XTUNERS)) == _switches_seen:
        return None
    else:
        return current()
    if pipeline is None or pipeline.paused:
        return None
    return pipeline


def in_this_context() -> Pipeline | None:
    """Like `active`, but also while it is paused."""
    chosen = override.get()
    return current() if chosen is None else chosen.pipeline


def current() -> Pipeline | None:
    """This process's pipeline, whatever `override` says. It is started now if the environment asks."""
    if _pipeline is None and _switches() != _switches_seen:
        with _lock:
            if _pipeline is None and not _starting and _switches() != _switches_seen:
                with _guard:
                    _exported.undo()
                    config = environment.resolve(None)
                    if config.enabled:
                        _start(config, None, overrule=False)
                _note_switches()
    return _pipeline


def configure(
    config: TraceConfig | None, output_dir: str | Path | None = None, provider: TracerProvider | None = None
) -> Pipeline | None:
    """What `configure_trace` does. None if that leaves tracing off."""
    global _exported
    if provider is not None and processors_of(provider) is None:
        raise TypeError(f"tracer_provider must be an SDK TracerProvider, not {type(provider).__name__}")
    with _lock:
        # What we exported for the last config must not be read as the user's wish for this one.
        _exported.undo()
        try:
            resolved = environment.resolve(config, output_dir)
            on_by_variable = bool(environment.read("enabled"))
        finally:
            _exported.redo()
        if _pipeline is not None and _asked_for == (resolved, provider):
            return _pipeline
        if resolved.enabled:
            _exported.undo()
            # Before the old one closes, which can take seconds, in which other threads go on making spans.
            previous = _start(resolved, provider, overrule=not on_by_variable)
            _close(previous)
        else:
            close_trace()
            _exported = environment.Exported(environment.OFF)
        _note_switches()
        return _pipeline


def flush_trace(timeout_s: float = FLUSH_TIMEOUT_S) -> bool:
    """Wait until the files, OTLP and your processors have all that was recorded.

    False if they do not after `timeout_s`, or have refused some of it.
    """
    pipeline = in_this_context()
    return pipeline is None or pipeline.flush(timeout_s)


def close_trace() -> None:
    """Stop tracing, write and send what is left, and take our variables out of the environment."""
    global _asked_for, _exported
    with _lock:
        _exported.undo()
        _exported = environment.Exported({})
        _asked_for = None
        _note_switches()
        _close(swap(None))


def reset_trace_for_test() -> None:
    """Return to the state just after import."""
    global _switches_seen
    close_trace()
    override.set(None)
    guard.forget_warnings()
    notices.forget()
    _switches_seen = (None, None)


def get_trace_env_vars() -> dict[str, str]:
    """The variables that make another process trace as this one does; none when tracing is off."""
    pipeline = current()
    return {} if pipeline is None else environment.variables(pipeline.config)


def swap(pipeline: Pipeline | None) -> Pipeline | None:
    """Make `pipeline` this process's, move the integrations over to it, and return the one before."""
    global _pipeline
    with _lock:
        previous = _pipeline
        _pipeline = pipeline
        _guard.retry(_move_integrations, previous, pipeline)
        return previous


def _move_integrations(previous: Pipeline | None, pipeline: Pipeline | None) -> None:
    if previous is not None:
        for stop in hooks.on_stop:
            with _guard:
                stop(previous)
    if pipeline is not None:
        for start in hooks.on_start:
            with _guard:
                start(pipeline)


def _start(config: TraceConfig, provider: TracerProvider | None, *, overrule: bool) -> Pipeline | None:
    """Returns the pipeline that the new one replaces."""
    global _asked_for, _exported, _starting
    try:
        _starting = True
        if config.output_dir is not None:
            with _guard:
                folders.keep_out_of_uploads(Path(config.output_dir))
        pipeline = Pipeline(_with_ids(config, overrule))
        source: dict[str, str] = {}
        with _guard:
            source = git.variables()
        for make_sink in hooks.sinks:
            with _guard:
                if (sink := make_sink(pipeline)) is not None:
                    pipeline.sinks.append(sink)
        if provider is not None or config.forward_to_global_provider:
            pipeline.listeners.add(Forwarder(provider))
        _asked_for = (config, provider)
        _exported = environment.Exported(environment.variables(pipeline.config) | notices.marks() | source)
        notices.tracing_began()
        return swap(pipeline)
    finally:
        _starting = False


def _with_ids(config: TraceConfig, overrule: bool) -> TraceConfig:
    """Give the run and the launch the ids that the rest of the job has, where the config has none."""
    run_id = config.run_id or ids.new_run_id()
    launch_id = config.launch_id or ids.new_launch_id()
    if config.launch_id is None and slurm.has_several_tasks() and not notices.is_ray_worker():
        with _guard:
            run_id, launch_id = slurm.ids_for_task(config.output_dir, config.run_id)
    if config.run_id is None or config.launch_id is None:
        for agree in hooks.agree_on_ids:
            with _guard:
                run_id, launch_id = agree(run_id, launch_id, overrule)
    return config.model_copy(
        update={"run_id": config.run_id or run_id, "launch_id": config.launch_id or launch_id}
    )


def _close(pipeline: Pipeline | None) -> None:
    if pipeline is not None:
        pipeline.close()


def _switches() -> tuple[Any, Any]:
    return _raw_get(_OURS), _raw_get(_XTUNERS)


def _note_switches() -> None:
    global _switches_seen
    _switches_seen = _switches()


def _after_fork() -> None:
    global _lock, _starting
    _lock = threading.RLock()
    _starting = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
