"""Gives ModelExpress's own recorders the spans that ours have. Their records and log lines do not change."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from otel_rl_trace.integrations import signatures
from otel_rl_trace.integrations.patches import Patches
from otel_rl_trace.refit import observer

MODULE = "modelexpress.refit.timing"

_Original = Callable[..., Any]
_KNOWN = {
    "RefitTimingRecorder.span": "self, stage, *, status, metadata, accumulate_metadata, duration_key",
    "RefitTimingRecorder.add_duration": "self, stage, duration_s, *, status, metadata, accumulate_metadata",
    "RefitTimingRecorder.finish": "self",
    "RefitTimingRecorder.as_dict": "self, ...",
    "use_refit_timing": "recorder",
}


def attach(timing: ModuleType, patches: Patches) -> None:
    known = [(f"{MODULE}:{path}", parameters) for path, parameters in _KNOWN.items()]
    if (missing := signatures.first_missing(known)) is not None:
        signatures.warn_of_mismatch("ModelExpress", missing, "its refits have no spans")
        return
    recorder = timing.RefitTimingRecorder
    wrappers: dict[str, _Original] = {"span": _span, "add_duration": _add_duration, "finish": _finish}
    for name, wrapper in (wrappers | {"__init__": _init}).items():
        patches.wrap(recorder, name, wrapper)
    # Modules that were imported before us have their own name for this function. Any that got our
    # wrapper instead is wrapped again, which is harmless: activations nest.
    use = timing.use_refit_timing
    for name, module in list(sys.modules.items()):
        if name.startswith("modelexpress") and vars(module).get("use_refit_timing") is use:
            patches.wrap(module, "use_refit_timing", _use)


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
