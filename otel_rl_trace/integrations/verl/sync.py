"""verl's weight sync as a refit: the drain is a phase, and what follows it is the cycle."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import count
from typing import Any

from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.refit import RefitTimingRecorder, refit_phase
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.spans import trace_span

_current: ContextVar["Sync | None"] = ContextVar("otel_rl_trace_verl_sync", default=None)
_unnumbered = count(1)
_guard = Guard("recording verl's weight sync")


class Sync(Block[None]):
    """One `update_weights`."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        step = arguments["global_steps"]
        self._version = step
        if step is None:
            self._version = f"unnumbered-{next(_unnumbered)}"
        self._backend = arguments["self"].backend
        self._whole = refit_phase(_short(hook), self._version, train_step=step, **hook.keywords)
        self._before = _current.get()
        self._recorder: RefitTimingRecorder | None = None
        self._open: AbstractContextManager[Any] | None = None

    def open(self) -> None:
        self._whole.__enter__()
        _current.set(self)
        if self._backend == "naive":  # colocated engines: one call does it all
            self.begin("wire_transfer")

    def close(self, error: BaseException | None) -> None:
        self.end(error)
        if self._recorder is not None:
            self._recorder.finish()
        _current.set(self._before)
        self._whole.leave(None, error, None)

    def begin(self, stage: str) -> None:
        """Begin the next stage of the cycle."""
        self.end(None)
        with _guard:
            if self._recorder is None:
                self._recorder = RefitTimingRecorder(backend=f"verl.{self._backend}", version=self._version)
            timed = self._recorder.span(stage)
            timed.__enter__()
            self._open = timed

    def end(self, error: BaseException | None) -> None:
        """End the stage that is open, if one is."""
        timed = self._open
        self._open = None
        if timed is not None:
            with _guard:
                timed.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]


class Stage(Block[None]):
    """A call that is a stage of the cycle. Outside a sync it records nothing."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self._stage = _short(hook)
        self._sync = _current.get()

    def open(self) -> None:
        if self._sync is not None:
            self._sync.begin(self._stage)

    def close(self, error: BaseException | None) -> None:
        if self._sync is not None:
            self._sync.end(error)
            # The transfer has no function of its own: it is what happens until the next stage.
            if error is None and self._stage == "setup_registration":
                self._sync.begin("wire_transfer")


def phase(hook: Hook, arguments: Arguments) -> Block[None]:
    """A call that is round the cycle, and not a stage of it."""
    if _current.get() is None:  # the colocated async trainer drains in its step, long before the sync
        return Spanned(trace_span(None, f"train.{_short(hook)}", **hook.keywords))
    return Spanned(refit_phase(_short(hook), **hook.keywords))


def _short(hook: Hook) -> str:
    return hook.stage.removeprefix("refit.")
