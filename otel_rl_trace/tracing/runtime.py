"""This process's recorder: configured in code, or started from the environment on first use."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from opentelemetry.trace import TracerProvider

from otel_rl_exporters import guard
from otel_rl_exporters.guard import Guard
from otel_rl_trace.tracing import environment, hooks, ids
from otel_rl_trace.tracing.config import TraceConfig
from otel_rl_trace.tracing.listeners import Forwarder
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.recorder import NoopTraceRecorder, Recorder, TraceRecorder
from otel_rl_trace.tracing.sdk import processors_of
from otel_rl_trace.tracing.store import FLUSH_TIMEOUT_S, InMemoryTraceStore

override: ContextVar[Recorder | None] = ContextVar("otel_rl_trace_recorder", default=None)

_NOOP = NoopTraceRecorder()
_guard = Guard("starting or stopping tracing")
_lock = threading.RLock()
_recorder: TraceRecorder | None = None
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
    recorder = override.get() or _recorder
    if recorder is not None:
        pipeline = recorder.pipeline
        return None if pipeline is None or pipeline.paused else pipeline
    if (_raw_get(_OURS), _raw_get(_XTUNERS)) == _switches_seen:
        return None
    return get_tracer().pipeline


def get_tracer() -> Recorder:
    """This process's recorder, whatever `use_trace_recorder` says."""
    if _recorder is None and _switches() != _switches_seen:
        with _lock:
            if _recorder is None and not _starting and _switches() != _switches_seen:
                with _guard:
                    _exported.undo()
                    config = environment.resolve(None)
                    if config.enabled:
                        _start(config, None, overrule=False)
                _note_switches()
    return _recorder or _NOOP


def current_trace_recorder() -> Recorder:
    """The recorder of this context."""
    return override.get() or get_tracer()


@contextmanager
def use_trace_recorder(recorder: Recorder) -> Iterator[None]:
    """Record into `recorder` in this context, and in tasks started from it."""
    previous = override.get()
    try:
        override.set(recorder)
        yield
    finally:
        override.set(previous)


def configure_trace(
    config: TraceConfig | None = None,
    *,
    output_dir: str | Path | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Recorder:
    """Start tracing in this process, and put the config in its environment for its children.

    Settings that `config` leaves unset come from the environment. With `tracer_provider`, an SDK provider
    of yours, our spans reach its processors too. The same arguments again change nothing.
    """
    global _exported
    if tracer_provider is not None and processors_of(tracer_provider) is None:
        raise TypeError(
            f"tracer_provider must be an SDK TracerProvider, not {type(tracer_provider).__name__}"
        )
    with _lock:
        # What we exported for the last config must not be read as the user's wish for this one.
        _exported.undo()
        try:
            resolved = environment.resolve(config, output_dir)
            on_by_variable = bool(environment.read("enabled"))
        finally:
            _exported.redo()
        if _recorder is not None and _asked_for == (resolved, tracer_provider):
            return _recorder
        if resolved.enabled:
            _exported.undo()
            # Before the old one closes, which can take seconds, in which other threads go on making spans.
            _close(_start(resolved, tracer_provider, overrule=not on_by_variable))
        else:
            close_trace()
            _exported = environment.Exported(environment.OFF)
        _note_switches()
        return _recorder or _NOOP


def flush_trace(timeout_s: float = FLUSH_TIMEOUT_S) -> bool:
    """Wait until the files and OTLP have all that was recorded. False if they do not after `timeout_s`."""
    pipeline = current_trace_recorder().pipeline
    return pipeline is None or pipeline.flush(timeout_s)


def close_trace() -> None:
    """Stop tracing, write and send what is left, and take our variables out of the environment."""
    global _asked_for, _exported
    with _lock:
        _exported.undo()
        _exported, _asked_for = environment.Exported({}), None
        _note_switches()
        _close(swap(None))


def reset_trace_for_test() -> None:
    """Return to the state just after import."""
    global _switches_seen
    close_trace()
    override.set(None)
    guard.forget_warnings()
    _switches_seen = (None, None)


def get_trace_env_vars() -> dict[str, str]:
    """The variables that make another process trace as this one does; none when tracing is off."""
    pipeline = get_tracer().pipeline
    return {} if pipeline is None else environment.variables(pipeline.config)


def swap(recorder: TraceRecorder | None) -> TraceRecorder | None:
    """Make `recorder` this process's, move the integrations over to it, and return the one before."""
    global _recorder
    with _lock:
        previous, _recorder = _recorder, recorder
        for owner, callbacks in ((previous, hooks.on_stop), (recorder, hooks.on_start)):
            for callback in callbacks if owner is not None else ():
                _guard.insist(callback, owner.store.pipeline)  # type: ignore[union-attr]
        return previous


def _start(config: TraceConfig, provider: TracerProvider | None, *, overrule: bool) -> TraceRecorder | None:
    """Returns the recorder that the new one replaces."""
    global _asked_for, _exported, _starting
    _starting = True
    try:
        run_id, launch_id = config.run_id or ids.new_run_id(), config.launch_id or ids.new_launch_id()
        for agree in hooks.agree_on_ids if config.launch_id is None or config.run_id is None else ():
            with _guard:
                run_id, launch_id = agree(run_id, launch_id, overrule)
        named = config.model_copy(
            update={"run_id": config.run_id or run_id, "launch_id": config.launch_id or launch_id}
        )
        recorder = TraceRecorder(InMemoryTraceStore(named))
        if provider is not None or config.forward_to_global_provider:
            recorder.tracer_provider.add_span_processor(Forwarder(provider))
        _asked_for, _exported = (config, provider), environment.Exported(environment.variables(named))
        return swap(recorder)
    finally:
        _starting = False


def _close(recorder: TraceRecorder | None) -> None:
    if recorder is not None:
        with _guard:
            recorder.store.close()


def _switches() -> tuple[Any, Any]:
    return _raw_get(_OURS), _raw_get(_XTUNERS)


def _note_switches() -> None:
    global _switches_seen
    _switches_seen = _switches()


def _after_fork() -> None:
    global _lock, _starting
    _lock, _starting = threading.RLock(), False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
