"""Carries the current span into threads, which Python starts with an empty context."""

import threading
from collections.abc import Callable
from contextvars import copy_context
from types import ModuleType
from typing import Any

from opentelemetry.context import Context, attach, get_current

from otel_rl_trace.integrations.patches import Patches
from otel_rl_trace.tracing import runtime
from otel_rl_trace.tracing.scope import current_scope


def attach_to_threads(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.Thread, "start", _start)


def attach_to_pools(module: ModuleType, patches: Patches) -> None:
    patches.wrap(module.ThreadPoolExecutor, "submit", _submit)


def _bound(function: Callable[..., Any]) -> Callable[..., Any]:
    context, recorder = get_current(), runtime.override.get()

    def run(*args: Any, **kwargs: Any) -> Any:
        before, recorder_before = get_current(), runtime.override.get()
        try:
            attach(context)
            runtime.override.set(recorder)
            return function(*args, **kwargs)
        finally:
            attach(before)
            runtime.override.set(recorder_before)

    return run


def _start(start: Callable[..., None], thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    # Not our own threads, which would keep the span alive for the whole run.
    if current_scope() is not None and thread.ident is None and not thread.name.startswith("otel-rl-trace"):
        own = vars(thread).get("run")
        run = _bound(thread.run)

        def run_once() -> None:
            if own is None:
                del vars(thread)["run"]
            else:
                vars(thread)["run"] = own
            run()

        vars(thread)["run"] = run_once
    start(thread, *args, **kwargs)


def _submit(submit: Callable[..., Any], pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Python 3.14's pool of interpreters is a subclass, and pickles the function.
    if current_scope() is None or not args or type(pool).__name__ == "InterpreterPoolExecutor":
        return submit(pool, *args, **kwargs)
    # In a copy of the context, so that no interruption can leave the caller without its span.
    return copy_context().run(_outside_spans, submit, pool, _bound(args[0]), *args[1:], **kwargs)


def _outside_spans(submit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The pool may start a thread here, which will go on to serve other rollouts."""
    attach(Context())
    return submit(*args, **kwargs)
