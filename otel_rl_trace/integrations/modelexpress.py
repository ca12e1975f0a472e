"""Gives ModelExpress's own recorders the spans that ours have. Their records and log lines do not change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.refit import observer

_MODULE = "modelexpress.refit.timing"
_RECORDER = f"{_MODULE}:RefitTimingRecorder"
_STAGE_KEYWORDS = "*, status, metadata, accumulate_metadata"

_Original = Callable[..., Any]


def _init(original: _Original, recorder: Any, /, *args: Any, **kwargs: Any) -> None:
    original(recorder, *args, **kwargs)
    observer.begun(recorder)


@contextmanager
def _span(original: _Original, recorder: Any, /, stage: str, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with observer.timing(recorder, stage) as timing, original(recorder, stage, *args, **kwargs) as more:
        try:
            yield more
        finally:
            timing.claim_next_duration()


def _add_duration(
    original: _Original, recorder: Any, /, stage: str, duration_s: float, **kwargs: Any
) -> None:
    original(recorder, stage, duration_s, **kwargs)
    observer.measured(recorder, stage, duration_s, kwargs.get("status", "ok"), kwargs.get("metadata"))


def _finish(original: _Original, recorder: Any, /) -> None:
    original(recorder)
    observer.finished(recorder)


@contextmanager
def _use(original: _Original, /, recorder: Any) -> Iterator[Any]:
    with original(recorder) as active, observer.activated(recorder):
        yield active


INTEGRATION = Integration(
    "ModelExpress",
    ">=0.7,<0.8",
    module=_MODULE,
    wrappers={
        Known(f"{_RECORDER}.__init__", "self, ..."): _init,
        Known(f"{_RECORDER}.span", f"self, stage, {_STAGE_KEYWORDS}, duration_key"): _span,
        Known(f"{_RECORDER}.add_duration", f"self, stage, duration_s, {_STAGE_KEYWORDS}"): _add_duration,
        Known(f"{_RECORDER}.finish", "self"): _finish,
        Known(f"{_MODULE}:use_refit_timing", "recorder"): _use,
    },
    needs=[Known(f"{_RECORDER}.as_dict", "self, ...")],
    aliases_in="modelexpress",
    without="its refits have no spans",
)
