"""`torch.distributed`: what a heartbeat says of collectives, and how long a refit waits in them."""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

from otel_rl_exporters.format.attributes import REFIT_WAITED
from otel_rl_exporters.guard import Guard
from otel_rl_trace.integrations.collectives import heartbeat
from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.tracing import compiler, hooks
from otel_rl_trace.tracing.handle import OPEN
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.scope import current_enclosing_span

# No rank leaves these before the last has come. The Flight Recorder does not say when a call returned.
_MEETINGS = ("all_gather", "all_reduce", "barrier")

_guard = Guard("timing a collective")
_following = Guard("reading the Flight Recorder")


def report_in_heartbeats(wanted: bool) -> None:
    """Add or remove our entry."""
    if heartbeat.entry in hooks.heartbeat_entries:
        hooks.heartbeat_entries.remove(heartbeat.entry)
    if wanted:
        hooks.heartbeat_entries.append(heartbeat.entry)


def start(pipeline: Pipeline) -> None:
    if pipeline.writer is not None and pipeline.config.collectives:
        pipeline.writer.on_check.append(lambda: _following.retry(heartbeat.follow))


def _timed(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    began = time.perf_counter()
    result = operation(*args, **kwargs)
    _book(time.perf_counter() - began)
    return result


@compiler.skipped
def _book(seconds: float) -> None:
    with _guard:
        span = current_enclosing_span()
        if span is not None and span.otel.subject == "refit" and span.state == OPEN:
            before: Any = span.attrs.get(REFIT_WAITED, 0)
            span.add_attributes({REFIT_WAITED: round(before + seconds, 6)})


class _Decorated:
    """Holds the function inside torch's logging decorator.

    We replace that one, since torch.compile knows a collective by the outer function's identity.
    """

    def __init__(self, cell: Any) -> None:
        vars(self).update(cell=cell, inner=cell.cell_contents)

    def __setattr__(self, name: str, function: Any) -> None:
        vars(self)[name] = self.cell.cell_contents = function  # type: ignore[attr-defined]


@cache
def _inside(outer: Any) -> _Decorated | None:
    names = getattr(getattr(outer, "__code__", None), "co_freevars", ())
    if "func" not in names:
        return None
    return _Decorated(outer.__closure__[names.index("func")])


class _Operation(Known):
    def locate(self) -> tuple[Any, str]:
        return _inside(getattr(*super().locate(), None)), "inner"


INTEGRATION = Integration(
    "torch",
    ">=2.3",
    module=heartbeat.MODULE,
    wrappers={_Operation(f"{heartbeat.MODULE}:{name}"): _timed for name in _MEETINGS},
    without="a refit's wait for other ranks counts as a rank's own time",
    wanted=lambda config: config.collectives,
)
