"""verl's weight sync as a refit: the manager's phases, and a cycle for each rank."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from itertools import count
from typing import Any

from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.refit import RefitTimingRecorder, refit_phase
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.spans import SpanBlock, trace_span

_COLOCATED = "naive"  # the backend with which each rank hands its weights to the engine on its own GPU

_sync: ContextVar["Sync | None"] = ContextVar("otel_rl_trace_verl_sync", default=None)
_rank: ContextVar["RankCycle | None"] = ContextVar("otel_rl_trace_verl_rank", default=None)
_unnumbered = count(1)  # the manager and each rank see the same syncs, and so count alike
_guard = Guard("recording verl's weight sync")


class _Stages:
    """A cycle whose stages follow one another. It starts with the first."""

    def __init__(self, backend: str, version: int | str, rank: int | None = None) -> None:
        self._identity: dict[str, Any] = {"backend": f"verl.{backend}", "version": version, "rank": rank}
        self._recorder: RefitTimingRecorder | None = None
        self._open: AbstractContextManager[Any] | None = None

    def begin(self, stage: str) -> None:
        """Begin the next stage."""
        self.end(None)
        with _guard:
            if self._recorder is None:
                self._recorder = RefitTimingRecorder(**self._identity)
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

    def finish(self, error: BaseException | None) -> None:
        """End the cycle."""
        self.end(error)
        if self._recorder is not None:
            self._recorder.finish()


class Sync(Block[None]):
    """The manager's `update_weights`. With separate engines it has a cycle of its own, after the drain."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        version = _version(arguments)
        self.stages = _Stages(arguments["self"].backend, version)
        self._whole = refit_phase(
            _short(hook), version, train_step=arguments["global_steps"], **hook.keywords
        )
        self._before = _sync.get()

    def open(self) -> None:
        self._whole.__enter__()
        _sync.set(self)

    def close(self, error: BaseException | None) -> None:
        self.stages.finish(error)
        _sync.set(self._before)
        self._whole.leave(None, error, None)


class Stage(Block[None]):
    """A call that is a stage of the manager's cycle. Outside a sync it records nothing."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        self._stage = _short(hook)
        self._sync = _sync.get()

    def open(self) -> None:
        if self._sync is not None:
            self._sync.stages.begin(self._stage)

    def close(self, error: BaseException | None) -> None:
        if self._sync is not None:
            self._sync.stages.end(error)
            # The transfer has no function of its own: it is what happens until the next stage.
            if error is None and self._stage == "setup_registration":
                self._sync.stages.begin("wire_transfer")


def phase(hook: Hook, arguments: Arguments) -> Block[None]:
    """A call that is round the cycle, and not a stage of it."""
    if _sync.get() is None:  # the colocated async trainer drains in its step, long before the sync
        return Spanned(trace_span(None, f"train.{_short(hook)}", **hook.keywords))
    return Spanned(refit_phase(_short(hook), **hook.keywords))


class RankCycle(Block[None]):
    """One worker's `update_weights`."""

    _rest: SpanBlock | None = None

    def __init__(self, backend: str, version: int | str, rank: int, first_stage: str) -> None:
        self.stages = _Stages(backend, version, rank)
        self._version = version
        self._rank = rank
        self._first_stage = first_stage

    def open(self) -> None:
        _rank.set(self)
        self.stages.begin(self._first_stage)

    def go_on_as_phase(self, hook: Hook) -> None:
        """End the cycle here, and time the rest of the call as a phase."""
        self.stages.finish(None)
        _rank.set(None)
        self._rest = refit_phase(_short(hook), self._version, worker_rank=self._rank, **hook.keywords)
        self._rest.__enter__()

    def close(self, error: BaseException | None) -> None:
        _rank.set(None)
        self.stages.finish(error)
        if self._rest is not None:
            self._rest.leave(None, error, None)


def sender(hook: Hook, arguments: Arguments) -> RankCycle:
    """A training rank gives its weights."""
    worker = arguments["self"]
    backend = arguments.get("mode", "auto")
    if backend == "auto":
        backend = worker.config.rollout.checkpoint_engine.backend
    if backend == _COLOCATED:
        return RankCycle(backend, _version(arguments), worker.rank, "setup_registration")
    # Readers compare the ranks of one backend, and sending is not like receiving.
    return RankCycle(f"{backend}.send", _version(arguments), worker.rank, "wire_transfer")


def receiver(hook: Hook, arguments: Arguments) -> RankCycle:
    """A rank of a separate engine takes them. Ranks are counted through all the replicas."""
    worker = arguments["self"]
    backend = worker.rollout_config.checkpoint_engine.backend
    rank = worker.extra_rollout_kwargs.get("replica_rank", 0) * worker.world_size + worker.rank
    return RankCycle(f"{backend}.receive", _version(arguments), rank, "wire_transfer")


def milestone(hook: Hook, arguments: Arguments) -> Block[None]:
    """A colocated rank's sync is one function, and these log lines divide it whatever the engine."""
    if (cycle := _rank.get()) is not None:
        if arguments["head"] == "After resume weights":
            cycle.stages.begin("wire_transfer")
        elif arguments["head"] == "After update_weights":
            # The ranks go on to wait for each other, after which all would seem as slow as the slowest.
            cycle.go_on_as_phase(hook)
    return Block()


def _version(arguments: Arguments) -> int | str:
    step: int | None = arguments["global_steps"]
    if step is None:
        return f"unnumbered-{next(_unnumbered)}"
    return step


def _short(hook: Hook) -> str:
    return hook.stage.removeprefix("refit.")
