"""Prints the engines and the GPUs, for `report`."""

from otel_rl_trace.analysis.results.engines import LIMITS, EngineLoad
from otel_rl_trace.analysis.results.phrases import hours, percent, seconds, size, whole
from otel_rl_trace.analysis.results.report import Report
from otel_rl_trace.cli.output import Column, print_table

_MOST_LISTED = 16


def _mean(name: str, means: str) -> Column:
    def read(load: EngineLoad) -> float | None:
        total_s = getattr(load, f"{name}_s")
        return total_s / load.requests if total_s is not None and load.requests else None

    return Column(name, read, seconds, means)


_ENGINES = [
    Column("engine", "engine"),
    Column("requests", "requests", whole),
    _mean("queue", "waiting in the engine"),
    _mean("prefill", "reading the prompt"),
    _mean("decode", "writing the answer"),
    Column("waits for", lambda load: LIMITS.get(load.limit), means="the limit that made requests wait"),
    Column("at once", "slots", whole, "how many requests it ran while others waited"),
    Column("KV peak", "peak_kv_usage", percent, "the fullest that its KV cache was"),
    Column("preempted", "preemptions", whole, "how often it put a running request back in its queue"),
    Column("cached", "cached_share", percent, "the share of prompt tokens that came from its prefix cache"),
]
_GPUS = [
    Column("host", "host"),
    Column("GPU", "index", str),
    Column("ranks", lambda gpu: ", ".join(map(str, gpu.ranks)) or None),
    Column("idle", lambda gpu: gpu.idle_hours / gpu.hours if gpu.hours else None, percent),
    Column("idle hours", "idle_hours", hours),
    Column("peak memory", "peak_bytes", size),
    Column("total memory", "total_bytes", size),
    Column(
        "throttled",
        "throttled_share",
        percent,
        "the share of its busy time in which heat or hardware slowed it",
    ),
]
_PHASES = [
    Column("phase", "stage"),
    Column("new peak", "peak_bytes", size, "the process's highest use so far, if this phase raised it"),
    Column("allocated at its end", "allocated_bytes", size),
    Column("reserved", "reserved_bytes", size, "what torch held, in use or not"),
]


def print_engines_and_gpus(report: Report) -> None:
    told = [load for load in report.engines if (load.queue_s, load.cached_share) != (None, None)]
    engines = sorted(told, key=lambda load: -load.request_s)
    gpus = sorted(report.gpus, key=lambda gpu: -gpu.idle_hours)
    for title, columns, rows in (
        ("Engines, with the mean time of a request", _ENGINES, engines),
        ("GPUs, the idlest first", _GPUS, gpus),
        ("GPU memory, as torch counts it", _PHASES, report.gpu_memory),
    ):
        if rows:
            more = f" ({_MOST_LISTED} of {len(rows):,})" * (len(rows) > _MOST_LISTED)
            print_table(title + more, columns, rows[:_MOST_LISTED])
