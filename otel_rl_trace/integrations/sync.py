"""A framework's weight sync as a refit, where one call is a rank's whole cycle."""

from contextlib import ExitStack
from itertools import count

from otel_rl_exporters.format.attributes import PROCESS_RANK
from otel_rl_trace.refit import RefitTimingRecorder
from otel_rl_trace.tracing import rank
from otel_rl_trace.tracing.block import Block

_unnumbered = count(1)


class RankSync(Block[None]):
    """One rank's cycle. It starts with `stage`, or where that is None with the first `begin`."""

    def __init__(self, stage: str | None, backend: str, version: int | str, rank: int | None) -> None:
        self.version = version
        self.rank = rank
        self._backend = backend
        self._first = stage
        self._recorder: RefitTimingRecorder | None = None
        self._stage = ExitStack()

    def open(self) -> None:
        if self._first is not None:
            self.begin(self._first)

    def begin(self, stage: str) -> None:
        """End the open stage, and begin this one."""
        self.end_stage(None)
        if self._recorder is None:
            self._recorder = RefitTimingRecorder(backend=self._backend, version=self.version, rank=self.rank)
        self._stage.enter_context(self._recorder.span(stage))

    def add_bytes(self, count: int) -> None:
        if self._recorder is not None:
            self._recorder.add_bytes(count)

    def end_stage(self, error: BaseException | None) -> None:
        if error is None:
            self._stage.close()
        else:
            self._stage.__exit__(type(error), error, error.__traceback__)

    def close(self, error: BaseException | None) -> None:
        try:
            self.end_stage(error)
        finally:
            if self._recorder is not None:
                self._recorder.finish()


def version_name(version: int | str | None) -> int | str:
    """Syncs with no number are counted. Every process sees the same ones, and so counts alike."""
    return f"unnumbered-{next(_unnumbered)}" if version is None else version


def process_rank() -> int | None:
    return rank.attributes().get(PROCESS_RANK)
