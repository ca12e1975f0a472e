"""Where an engine's requests spent their time, and what held them back: by the engine's own figures."""

from collections import Counter
from itertools import pairwise
from statistics import fmean, median_low

from otel_rl_exporters.format.samples import EngineSample
from otel_rl_trace.analysis.results.engines import EngineLoad
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import Occupancy, Stretch
from otel_rl_trace.analysis.tables.engines import Engine, EngineCall, engines
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

_TIMES = ("queue_s", "prefill_s", "decode_s")


@once
def engine_loads(model: TraceModel) -> dict[Engine, EngineLoad]:
    return {engine: _load_of(engine) for engine in engines(model)}


def _load_of(engine: Engine) -> EngineLoad:
    served = engine.served
    samples = [each.sample for each in engine.readings]
    load = EngineLoad(
        engine=engine.place.partition(" ")[2],
        kind=engine.kind,
        requests=round(sum(call.requests for call in served)),
        request_s=sum(call.end_s - call.start_s for call in served),
        most_in_flight=max((count for count, _ in Occupancy(served).levels()), default=0),
        kv_tokens=next((each.kv_tokens for each in samples), None),
        peak_kv_usage=max((each.kv_usage for each in samples if each.kv_usage is not None), default=None),
        preemptions=engine.total("preemptions"),
    )
    load.queue_s, load.prefill_s, load.decode_s = (_seconds(engine, name) for name in _TIMES)
    if load.preemptions is None and any(call.preemptions for call in served):
        load.preemptions = sum(call.preemptions for call in served)
    told = [call for call in served if call.cached_tokens is not None and call.input_tokens]
    if told:
        load.cached_share = sum(call.cached_tokens or 0 for call in told) / sum(
            call.input_tokens or 0 for call in told
        )
    elif queries := engine.total("prefix_queries"):
        load.cached_share = (engine.total("prefix_hits") or 0) / queries
    if len(samples) > 1:
        load.idle_share = fmean(not each.running and not each.waiting for each in samples)
    _find_the_limit(engine, load)
    return load


def _seconds(engine: Engine, name: str) -> float | None:
    """Over all requests: from their answers, or else from its counters."""
    served = engine.served
    told = [value for call in served if (value := getattr(call, name)) is not None]
    if told and 2 * len(told) >= len(served):
        return float(fmean(told) * len(served))
    total, finished = engine.total(name), engine.total("finished")
    if total is not None and finished:
        return total / finished * sum(call.requests for call in served)
    if name == "queue_s" and len(engine.readings) > 1:
        return sum(
            (new.at_s - old.at_s) * (new.sample.waiting or 0) for old, new in pairwise(engine.readings)
        )
    return None


def _find_the_limit(engine: Engine, load: EngineLoad) -> None:
    samples = [each.sample for each in engine.readings if each.sample.running]
    queued = [each for each in samples if each.waiting]
    most = max((each.running or 0 for each in samples), default=0)
    if len(queued) >= thresholds.MIN_RUN_LENGTH and (load.queue_s or 0) > _little_s(load):
        load.slots = round(median_low(each.running or 0 for each in queued))
        # An engine counts once those that ended have left, and before others take their slots.
        at_most = sum(each.running == most for each in samples)
        is_ceiling = any(each.running == most for each in queued)
        if 2 * sum(map(_has_no_room, queued)) >= len(queued):
            load.limit = "kv_cache"
        elif is_ceiling and at_most >= max(2, thresholds.FULL_SAMPLES_SHARE * len(queued)):
            load.limit, load.slots = "slots", round(most)
        else:
            load.limit = "unknown" if is_ceiling else "prefill"
    elif (held := _held_by_the_client(engine)) is not None:
        load.limit, load.slots = "client", round(most)
        load.client_s = held * load.request_s
        if engine.kind == "llama.cpp":  # its queue time is what is left of the client's
            load.queue_s = max((load.queue_s or 0) - load.client_s, 0)
    elif len(samples) < thresholds.MIN_RUN_LENGTH and (load.queue_s or 0) > _little_s(load):
        load.slots = _served_at_once(engine.served)
        load.limit = "slots" if engine.kind == "llama.cpp" else "unknown"
        load.limit = load.limit if load.slots and load.slots < load.most_in_flight else None


def _little_s(load: EngineLoad) -> float:
    return thresholds.POOL_WAIT_SHARE * load.request_s


def _has_no_room(sample: EngineSample) -> bool:
    """For one more request of the usual size."""
    running = (sample.running or 1) / sample.replicas
    return (sample.kv_usage or 0) * (running + 1) / running >= thresholds.NEARLY_ALL


def _held_by_the_client(engine: Engine) -> float | None:
    """The share of the calls in flight that had not reached it, if it was always given the same number."""
    in_flight = Occupancy([call for call in engine.served if call.requests == 1])
    counts = []
    for at_s, sample in engine.readings:
        sent = min(in_flight.at(at_s - thresholds.CLOCK_SKEW_S), in_flight.at(at_s + thresholds.CLOCK_SKEW_S))
        counts.append((sent, (sample.running or 0) + (sample.waiting or 0)))
    most = max((seen for _, seen in counts), default=0)
    crowded = [seen for sent, seen in counts if sent >= thresholds.PEER_RATIO * most and sent > most > 0]
    at_most = sum(seen >= thresholds.POOL_FULLNESS * most for seen in crowded)
    if at_most < max(thresholds.MIN_RUN_LENGTH, thresholds.MOSTLY * len(crowded)):
        return None
    share = sum(max(sent - most, 0) for sent, _ in counts) / sum(sent for sent, _ in counts)
    return share if share >= thresholds.HIDDEN_WAIT_SHARE else None


def _served_at_once(calls: list[EngineCall]) -> int | None:
    """With no samples: the most that were past their queue at once, for more than a moment."""
    served = [
        Stretch(min(call.start_s + call.queue_s, call.end_s), call.end_s) for call in calls if call.queue_s
    ]
    time_at: Counter[int] = Counter()
    for count, length_s in Occupancy(served).levels():
        time_at[count] += length_s  # type: ignore[assignment]
    least_s = thresholds.NOTABLE_SHARE * sum(time_at.values())
    return max((count for count, length_s in time_at.items() if length_s >= least_s), default=None)
