"""A framework's weight sync as a refit, where one call is a rank's whole cycle."""

from contextlib import ExitStack

from otel_rl_trace.refit import RefitTimingRecorder
from otel_rl_trace.tracing.block import Block


class RankSync(Block[None]):
    """One rank's cycle, all of which is the one stage."""

    def __init__(self, stage: str, backend: str, version: int | str, rank: int | None) -> None:
        self._stage = stage
        self._backend = backend
        self._version = version
        self._rank = rank
        self._undo = ExitStack()

    def open(self) -> None:
        recorder = RefitTimingRecorder(backend=self._backend, version=self._version, rank=self._rank)
        self._undo.callback(recorder.finish)
        self._undo.enter_context(recorder.span(self._stage))

    def close(self, error: BaseException | None) -> None:
        if error is None:
            self._undo.close()
        else:
            self._undo.__exit__(type(error), error, error.__traceback__)
