"""Follows a recorder, ours or ModelExpress's, and keeps its cycle's spans. Nothing here raises.

The spans are kept beside the recorder and not in it, so that it can still be copied and pickled.
"""

import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry.context import get_current

from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_trace.refit.cycle import IDENTITY, Cycle, note_stage
from otel_rl_trace.refit.stages import REFIT_TIMING_STAGES
from otel_rl_trace.tracing import runtime
from otel_rl_trace.tracing.call import Call
from otel_rl_trace.tracing.scope import Activation

__all__ = ["IDENTITY", "activated", "begun", "finished", "measured", "timing"]

_cycles: "weakref.WeakKeyDictionary[Any, Cycle]" = weakref.WeakKeyDictionary()
_claim = threading.local()
_guard = Guard("recording a refit")


def begun(recorder: Any) -> None:
    with _guard:
        if (pipeline := runtime.active()) is not None:
            identity = {key: getattr(recorder, key, None) for key in IDENTITY}
            cycle = _cycles[recorder] = Cycle(pipeline, identity, get_current())
            weakref.finalize(recorder, _dropped, cycle)


def finished(recorder: Any) -> None:
    with _guard:
        if (cycle := _cycles.get(recorder)) is not None and not cycle.ended:
            cycle.end(recorder.as_dict())


def measured(
    recorder: Any, stage: str, seconds: float, status: str, metadata: Mapping[str, Any] | None
) -> None:
    with _guard:
        timed: Call | None = vars(_claim).pop("call", None)
        if timed is not None:
            note_stage(timed, seconds, status, metadata)
        elif (cycle := _cycles.get(recorder)) is not None:
            if math.isfinite(seconds):
                cycle.add_stage(stage, float(seconds), status, metadata)
            else:
                warn_once(
                    f"the refit stage {stage} was given a duration that is not finite, and has no span."
                )


class Timing:
    def __init__(self) -> None:
        self.call: Call | None = None

    def claim_next_duration(self) -> None:
        """A recorder ends a timed block by adding its duration, which must not become a second span."""
        _claim.call = self.call


@contextmanager
def timing(recorder: Any, stage: str) -> Iterator[Timing]:
    timing, cycle = Timing(), _cycle_of(recorder)
    with _guard:
        if cycle is not None and stage in REFIT_TIMING_STAGES:
            timing.call = cycle.begin_stage(stage)
    if cycle is None or timing.call is None:
        yield timing
        return
    error = None
    try:
        with _current(timing.call):
            yield timing
    except BaseException as raised:
        error = raised
        raise
    finally:
        _claim.call = None
        with _guard:
            cycle.end_stage(timing.call, error)


@contextmanager
def activated(recorder: Any) -> Iterator[None]:
    cycle = _cycle_of(recorder)
    if cycle is None or cycle.ended:
        yield
        return
    cycle.resume()
    try:
        with _current(cycle.call):
            yield
    except BaseException as error:
        cycle.fail(error)
        raise
    finally:
        cycle.pause()


@contextmanager
def _current(call: Call) -> Iterator[None]:
    assert call.scope is not None
    activation = Activation(call.scope, get_current())
    try:
        yield
    finally:
        activation.leave(None)


def _cycle_of(recorder: Any) -> Cycle | None:
    try:
        return _cycles.get(recorder)
    except TypeError:  # None, or something else that is no recorder
        return None


def _dropped(cycle: Cycle) -> None:
    with _guard:
        cycle.drop()
