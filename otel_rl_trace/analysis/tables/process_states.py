"""What is known of each process, in words, and what would settle the rest."""

from typing import NamedTuple

from otel_rl_trace.analysis.results.health import Life
from otel_rl_trace.analysis.results.phrases import brief, joined, seconds, size
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.locations import DEAD_LIVES
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once


class _Wording(NamedTuple):
    known: str
    to_decide: str | None = None


_LOOK_THERE = "To know for sure, run `otel-rl-trace stuck` on {host}, in its container."
_WORDINGS = {
    "alive": _Wording("Its process is alive"),
    "ended": _Wording("Its process was alive until the run ended"),
    "closed": _Wording("Its process closed the trace"),
    "earlier launch": _Wording("The job has been launched again since"),
    "restarted": _Wording("Its actor has since restarted in a new process"),
    "reported": _Wording("Ray reported that its process died"),
    "gone": _Wording("Its process no longer exists"),
    "frozen": _Wording("Its process is alive, but one thread has held the GIL for about {unheard}"),
    "stopped": _Wording("Its process was stopped by a signal or a debugger about {unheard} ago"),
    "mute": _Wording(
        "Its process runs, but has written nothing here for {unheard}: it cannot write, or this is a copy",
        "Its log would have a warning from otel-rl-trace if it cannot write.",
    ),
    "late": _Wording(
        "Its heartbeat is late ({unheard}); it is too soon to tell a dead process from files that come late "
        "or a clock that is behind",
        f"Ask again in a minute. {_LOOK_THERE}",
    ),
    "silent": _Wording(
        "The files cannot tell a dead process from one that is frozen holding the GIL or cannot write. "
        "It has sent no heartbeat for {unheard}",
        _LOOK_THERE,
    ),
    "unknown": _Wording(
        "With no heartbeats, the files cannot tell slow from dead", "Check that its process still runs."
    ),
}


class _Process(NamedTuple):
    writer: str
    life: str
    host: str | None
    has_ended: bool
    unheard_s: float
    memory_bytes: float | None
    memory_from_bytes: float | None
    death_reason: str | None


@once
def lives(model: TraceModel) -> dict[str, Life]:
    """By writer."""
    processes = model.db.fetch(_Process, f"SELECT {', '.join(_Process._fields)} FROM processes")
    return {process.writer: _life(process) for process in processes}


def _life(process: _Process) -> Life:
    wording = _WORDINGS[process.life]
    if process.life == "alive" and process.has_ended:
        wording = _WORDINGS["ended"]
    growth = _growth(process.memory_from_bytes, process.memory_bytes)
    evidence = wording.known.format(unheard=seconds(process.unheard_s))
    if process.life in DEAD_LIVES:
        evidence = joined(", ", evidence, growth)
    evidence += "."
    if process.death_reason:
        evidence += f" Ray says: {brief(process.death_reason, 300).rstrip('.')}."
    to_decide = wording.to_decide and wording.to_decide.format(host=process.host or "its host")
    return Life(
        life=process.life,
        certain=to_decide is None,
        unheard_s=process.unheard_s,
        memory_bytes=process.memory_bytes,
        memory_from_bytes=process.memory_from_bytes,
        death_reason=process.death_reason,
        growth=growth,
        evidence=evidence,
        to_decide=to_decide,
    )


def _growth(before: float | None, after: float | None) -> str | None:
    if before is None or after is None:
        return None
    if after < max(before * thresholds.FATAL_GROWTH_RATIO, before + thresholds.FATAL_GROWTH_BYTES):
        return None
    return f"after growing from {size(before)} to {size(after)}"
