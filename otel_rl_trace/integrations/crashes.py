"""Records the exceptions that nothing caught, and a process that does not exit."""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from otel_rl_exporters import process
from otel_rl_exporters.format.evidence import Crash
from otel_rl_exporters.format.failures import where_raised
from otel_rl_exporters.format.values import MAX_NAME_BYTES, clean_text, describe_error
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.jsonl import faults
from otel_rl_exporters.waits import recorder
from otel_rl_exporters.walking import name_of_task
from otel_rl_trace.integrations.patch import Patch, Patches
from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.tracing import runtime
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.scope import current_scope

_MAX_RECORDS = 32  # in any `_WINDOW_S`
_WINDOW_S = 600.0
_LONGEST_UNWINDING_S = 60.0
_MAX_TASKS = 20_000
_NO_FAULTS = (SystemExit, GeneratorExit)

_guard = Guard("recording how a process ends")
_lasting = Patches()  # never undone: a job closes its trace on its way out
_latest: Pipeline | None = None
_before_exit: tuple[float, Crash] | None = None
_recorded_at: dict[str, list[float]] = {}
_tasks_seen: set[int] = set()


def install() -> None:
    _lasting.wrap(threading, "_shutdown", _shutdown)
    if _look_for_failed_tasks not in recorder.on_overdue:
        recorder.on_overdue.append(_look_for_failed_tasks)


def start(pipeline: Pipeline) -> None:
    """Tracing has started, perhaps in a child whose `_bootstrap` is under way already."""
    global _latest
    _latest = pipeline
    if pipeline.writer is not None and pipeline.config.track_exits:
        folder = pipeline.writer.folder
        pipeline.writer.on_start.append(partial(faults.begin, folder))
        pipeline.writer.on_close.append(partial(faults.end, folder))
        # Loading a model comes before the first span. A pool's worker may never make one.
        if not _is_a_child() and os.path.isdir(folder):
            faults.begin(folder)
    _finalize_in_a_child()


def record(kind: str, evidence: object, *, is_routine: bool) -> None:
    """Write a record of an end. Of those that a job may have without number, only so many."""
    pipeline = runtime.current() or _latest
    if pipeline is None or pipeline.writer is None or not pipeline.config.track_exits:
        return
    if is_routine:
        now = time.monotonic()
        recent = _recorded_at[kind] = [at for at in _recorded_at.get(kind, ()) if now - at < _WINDOW_S]
        if len(recent) >= _MAX_RECORDS:
            return
        recent.append(now)
    pipeline.writer.record_last(kind, msgspec.to_builtins(evidence))


def is_in_a_rollout() -> bool:
    """There, a child is a tool's or a verifier's, and it is normal for it to fail."""
    scope = current_scope()
    return scope is not None and scope.has_rollouts


def _crash_of(error: BaseException, thread: str | None = None) -> Crash:
    mode = None if _latest is None else _latest.error_messages
    name = thread and clean_text(thread, MAX_NAME_BYTES)
    return Crash(describe_error(error, mode), where_raised(error, mode), name)


def _note(error: BaseException | None, thread: str | None = None) -> None:
    if error is not None and not isinstance(error, _NO_FAULTS):
        record("crash", _crash_of(error, thread), is_routine=thread is not None)


def _shutdown(original: Callable[[], None]) -> None:
    """Python calls this once the main thread is done, and before it waits for the others."""
    with _guard:
        error = getattr(sys, "last_value", None)
        trace = getattr(sys, "last_traceback", None)
        # A console and a test runner keep the errors that they catch there too.
        if trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1"):
            _note(error)
        elif _before_exit is not None and time.monotonic() - _before_exit[0] < _LONGEST_UNWINDING_S:
            record("crash", _before_exit[1], is_routine=False)
        _begin_exit()
    original()
    with _guard:
        if _latest is not None and _latest.writer is not None:
            _latest.writer.stop_lingering()


def _begin_exit() -> None:
    process.note_exit()
    children = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    writer = _latest and _latest.writer
    if writer and (children or threading.active_count() > 1):
        # A launcher has no span, and only its closing record tells its workers' end from a kill.
        if not writer.closed and any(faults.is_kept_by(writer.folder, each.pid) for each in list(children)):
            writer.start()
        writer.linger()


def _exit(original: Callable[..., None], /, *args: Any) -> None:
    """Hydra and its like catch the job's exception, print it, and exit."""
    global _before_exit
    with _guard:
        if threading.current_thread() is threading.main_thread() and current_scope() is None:
            error = sys.exc_info()[1]
            has_failed = isinstance(error, Exception) and args and args[0] not in (None, 0)
            _before_exit = (time.monotonic(), _crash_of(error)) if error and has_failed else None
    original(*args)


def _thread_failed(original: Callable[[Any], None], failure: Any, /) -> None:
    with _guard:
        _note(failure.exc_value, f"thread {getattr(failure.thread, 'name', '')}".strip())
    original(failure)


def _loop_told(original: Callable[..., None], loop: Any, /, context: dict[str, Any]) -> None:
    with _guard:
        task = context.get("future")
        if hasattr(task, "get_coro") and id(task) not in _tasks_seen:
            _note(context.get("exception"), _name_of(task))
        _tasks_seen.discard(id(task))
    original(loop, context)


def _look_for_failed_tasks() -> None:
    """asyncio says nothing of a failed task for as long as the job keeps it."""
    tasks = sys.modules.get("asyncio.tasks")
    known = getattr(tasks, "_all_tasks", None) or getattr(tasks, "_scheduled_tasks", None)
    if known is None or len(known) > _MAX_TASKS or len(_tasks_seen) > _MAX_TASKS:
        return
    for reference in list(known.data):
        task = reference()
        if task is not None and task.done() and task._log_traceback and id(task) not in _tasks_seen:
            _tasks_seen.add(id(task))
            crash = _crash_of(task._exception, _name_of(task))
            crash.unread = True
            record("crash", crash, is_routine=True)


def _name_of(task: Any) -> str:
    return f"task {name_of_task(task)}"


def _bootstrap(original: Callable[..., int], child: Any, /, *args: Any, **kwargs: Any) -> int:
    """`multiprocessing` prints a child's exception itself, and calls no hook."""
    global _before_exit
    _before_exit = None
    with _guard:
        Patch(child, "run", lambda run: partial(_run, run, is_in_a_rollout())).install()
    return original(child, *args, **kwargs)


def _run(run: Callable[[], object], is_a_tools: bool) -> object:
    try:
        return run()
    except BaseException as error:
        with _guard:
            pipeline = runtime.in_this_context()
            if not is_a_tools or (pipeline and pipeline.writer and pipeline.writer.started):
                _note(error)
        raise
    finally:
        with _guard:
            _at_child_exit(notes_error=False)


def _is_a_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _finalize_in_a_child() -> None:
    if _is_a_child() and "run" not in vars(sys.modules["multiprocessing"].current_process()):
        _at_child_exit(notes_error=True)


def _at_child_exit(*, notes_error: bool) -> None:
    """A child's trace is closed at priority 0, before it waits for its own children and threads."""
    from multiprocessing.util import Finalize

    def finalize() -> None:
        with _guard:
            if notes_error:
                _note(sys.exc_info()[1])
            _begin_exit()

    Finalize(None, finalize, exitpriority=-1)


def _python(module: str, function: str, wrapper: Callable[..., Any], without: str) -> Integration:
    return Integration(
        "Python",
        ">=3.10",
        module=module,
        wrappers={Known(f"{module}:{function}"): wrapper},
        without=f"{without} is not recorded",
        wanted=lambda config: config.track_exits,
    )


INTEGRATIONS = (
    _python("sys", "exit", _exit, "an exception that the job turns into an exit code"),
    _python("threading", "excepthook", _thread_failed, "a thread's uncaught exception"),
    _python("asyncio.base_events", "BaseEventLoop.call_exception_handler", _loop_told, "a task's exception"),
    _python("multiprocessing.process", "BaseProcess._bootstrap", _bootstrap, "a child's uncaught exception"),
)
