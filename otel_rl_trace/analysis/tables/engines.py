"""Each engine that the job called: its requests as the spans have them, and its own figures over time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from otel_rl_exporters.format.samples import EngineSample, address_of, is_loopback
from otel_rl_trace.analysis.results.phrases import joined, process_name
from otel_rl_trace.analysis.tables.stacks import decoded
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

_MAX_ROWS = 100_000  # the latest
_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}


class EngineCall(NamedTuple):
    span: int
    stage: str
    rollout: str | None
    unit: int
    writer: str | None
    host: str | None
    pid: int | None
    server: str | None
    port: str | None
    kind: str | None
    start_s: float
    end_s: float
    outcome: str | None
    error: str | None
    queue_s: float | None
    prefill_s: float | None
    decode_s: float | None
    input_tokens: float | None
    output_tokens: float | None
    cached_tokens: float | None
    preemptions: float
    requests: float
    sequences: int
    unanswered: float  # of its requests, if it sent several
    sent: float


class Reading(NamedTuple):
    at_s: float
    sample: EngineSample


@dataclass(eq=False)
class Engine:
    address: str | None  # None if it is inside a process of the job
    place: str  # such as `at 10.0.0.7:8000`
    calls: list[EngineCall] = field(default_factory=list)  # in the order in which they began
    asked: list[Reading] = field(default_factory=list)  # with those that gave no figures
    kind: str | None = None

    @property
    def name(self) -> str:
        return joined(" ", "the", _NAMES.get(self.kind or "", self.kind), "engine", self.place)

    @property
    def readings(self) -> list[Reading]:
        return [each for each in self.asked if each.sample.error is None]

    @property
    def served(self) -> list[EngineCall]:
        return [call for call in self.calls if call.outcome == "ok"]

    def rises(self, counter: str) -> Iterator[tuple[Reading, Reading, float]]:
        """From each reading to the next. A counter that falls has begun again with its engine."""
        for before, after in pairwise(self.readings):
            old, new = getattr(before.sample, counter), getattr(after.sample, counter)
            if old is not None and new is not None:
                yield before, after, new - old if new >= old else new

    def total(self, counter: str) -> float | None:
        """During the run. What it had counted before our first look counts, if it had served no others."""
        readings = self.readings
        if not readings or (first := getattr(readings[0].sample, counter)) is None:
            return None
        ours = sum(call.requests * call.sequences for call in self.calls if call.start_s < readings[0].at_s)
        is_new = readings[0].sample.finished is not None and readings[0].sample.finished <= ours
        return float(first * is_new + sum(rise for *_, rise in self.rises(counter)))


def has_moved(before: EngineSample, after: EngineSample) -> bool:
    """Whether it has computed anything between the two."""
    fields = ("progress", "input_tokens", "output_tokens", "kv_usage")
    return any(getattr(before, name) != getattr(after, name) for name in fields)


@once
def engines(model: TraceModel) -> list[Engine]:
    """Those that have shown what they are. A hosted API is none."""
    calls = model.need("engine_calls").fetch(
        EngineCall, f"FROM (FROM engine_calls ORDER BY start_s DESC LIMIT {_MAX_ROWS}) ORDER BY start_s"
    )
    rows = []
    if has_samples(model, "engine"):
        rows = model.need("sampled").tuples(
            f"""FROM (SELECT at_s, host, writer, data FROM sampled WHERE kind = 'engine'
            ORDER BY at_s DESC LIMIT {_MAX_ROWS}) ORDER BY at_s"""
        )
    is_one_host = len({call.host for call in calls} | {row[1] for row in rows}) == 1
    found: dict[str, Engine] = {}

    def at(address: str, host: str | None) -> Engine:
        place = f"at {address}" + (f" on {host}" if is_loopback(address) and not is_one_host else "")
        return found.setdefault(place, Engine(address, place))

    for call in calls:
        inside = f"in {process_name('a process', call.host, call.pid)}"
        engine = at(address_of(call.server, call.port), call.host) if call.server else None
        engine = engine or found.setdefault(inside, Engine(None, inside))
        engine.calls.append(call)
        engine.kind = call.kind or engine.kind
    heard: dict[Engine, dict[str, list[Reading]]] = {}
    for at_s, host, writer, text in rows:
        if (sample := decoded(text, EngineSample)) is not None:
            heard.setdefault(at(sample.address, host), {}).setdefault(writer, []).append(
                Reading(at_s, sample)
            )
    for engine, by_sampler in heard.items():
        # Nodes that share no disk each ask it. One of them speaks at a time.
        for its in by_sampler.values():
            reached_s = engine.asked[-1].at_s if engine.asked else 0
            engine.asked += [each for each in its if each.at_s > reached_s]
        engine.kind = next((each.sample.kind for each in engine.readings), engine.kind)
    return [
        each for each in found.values() if each.kind or any(call.queue_s is not None for call in each.calls)
    ]


@once
def has_samples(model: TraceModel, kind: str) -> bool:
    return bool(model.db.value("SELECT 1 FROM records WHERE kind = $kind LIMIT 1", kind=kind))
