"""Requests that wait for an engine, or that it preempts."""

from collections.abc import Iterator
from statistics import fmean

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.engines.wording import advice_for, and_others, culprits_of, split_of
from otel_rl_trace.analysis.diagnoses.hangs.wording import capitalised
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.graph.limits import limits
from otel_rl_trace.analysis.results.engines import EngineLoad
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Finding
from otel_rl_trace.analysis.results.phrases import count_of, joined, percent, whole
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import Occupancy, Stretch, wall_s
from otel_rl_trace.analysis.tables.engine_load import engine_loads
from otel_rl_trace.analysis.tables.engines import Engine
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

ENGINE_QUEUE = declare(
    "engine_queue",
    "engine",
    meaning="Requests queue for an engine's slots, its KV cache or its prefill, which costs 10% of the run. "
    "For the cache or the prefill it is a warning only from 25%. The advice names that engine's "
    "flag.",
    example="The vLLM engine at 10.0.0.7:8000 has 6 slots for requests, while up to 24 want to run. Its KV "
    "cache peaks at 6%. A request spends 5.21 s in its queue.",
    advice="Raise --max-num-seqs.",
)
CLIENT_LIMIT = declare(
    "client_limit",
    "engine",
    meaning="The job has more calls in flight than ever reach the engine, so they queue in the client. It is "
    "given once it costs 10% of the run.",
    example="The client lets only 6 requests at once through to the vLLM engine at 10.0.0.7:8000, while up "
    "to 24 want to run. A request spends 5.14 s in the client.",
    advice="Raise the client's limit on connections: aiohttp's TCPConnector(limit=...), or httpx's Limits.",
)
ENGINE_PREEMPTS = declare(
    "engine_preempts",
    "engine",
    meaning="An engine's KV cache is full, so it evicts running requests and computes them again. Evictions "
    "during a weight sync do not count.",
    example="The KV cache of 1,792 tokens of the vLLM engine at 10.0.0.7:8000 is too small: it preempted 24 "
    "times in 96 requests, and computed up to 3,000 tokens again.",
    advice="Lower --max-num-seqs, or give it more cache with --gpu-memory-utilization.",
)
ENGINE_IDLE = declare(
    "engine_idle",
    "engine",
    meaning="One engine has a queue while others get far fewer requests, which is a warning. Or, as info, an "
    "engine has no request for half the time that rollouts are running.",
    example="Requests are spread unevenly: the vLLM engine at 10.0.0.7:8000 gets 92 and queues them, while "
    "the vLLM engine at 10.0.0.8:8000 gets 4. A request spends 8.32 s in its queue.",
    advice="Spread the requests evenly over the engines.",
)


def queues(model: TraceModel) -> Iterator[Finding]:
    """Requests that wait for an engine's slots, its cache or a connection."""
    loads = engine_loads(model)
    for stage, pool, cost_s in limits(model) if loads else ():
        its = [
            each for each in loads if loads[each].limit and any(call.stage == stage for call in each.calls)
        ]
        if not pool.is_measured or not its or cost_s < thresholds.NOTABLE_SHARE * wall_s(model):
            continue
        its.sort(key=lambda each: -(loads[each].client_s or loads[each].queue_s or 0))
        load = loads[its[0]]
        its = [each for each in its if loads[each].limit == load.limit]
        if load.limit == "kv_cache" and its[0] in _preempting(model):
            continue
        if spared := _spared(loads, its, stage):
            yield _uneven(loads, its, spared, cost_s)
            continue
        is_cheap = load.limit in ("slots", "client")  # the others are what a busy engine does
        yield Finding(
            code=CLIENT_LIMIT.name if load.limit == "client" else ENGINE_QUEUE.name,
            severity="warning" if is_cheap or cost_s >= thresholds.WASTEFUL_SHARE * wall_s(model) else "info",
            text=joined(" ", _limit(its[0], load), split_of(load), and_others(its)),
            advice=CLIENT_LIMIT.advice if load.limit == "client" else advice_for(its[0], str(load.limit)),
            seconds=cost_s,
            evidence={
                "limit": load.slots,
                "certain": pool.pinned,
                "engines": [loads[each] for each in its[:MOST_NAMED]],
            },
            culprits=culprits_of(its),
        )


def _spared(loads: dict[Engine, EngineLoad], queued: list[Engine], stage: str) -> list[Engine]:
    """The engines of that stage, or of none, that have no queue and far fewer requests."""
    return [
        engine
        for engine, load in loads.items()
        if not load.limit
        and thresholds.PEER_RATIO * load.requests <= loads[queued[0]].requests
        and (not engine.calls or any(call.stage == stage for call in engine.calls))
        and not any(each.sample.error or each.sample.running for each in engine.asked if not engine.calls)
    ]


def _uneven(
    loads: dict[Engine, EngineLoad], queued: list[Engine], spared: list[Engine], cost_s: float
) -> Finding:
    busy = loads[queued[0]]
    others = spared[0].name if len(spared) == 1 else count_of(len(spared), "other engine")
    return Finding(
        code=ENGINE_IDLE.name,
        severity="warning",
        text=f"Requests are spread unevenly: {queued[0].name} gets {busy.requests:,} and queues them, while "
        f"{others} {'gets' if len(spared) == 1 else 'get'} {sum(loads[each].requests for each in spared):,}. "
        f"{split_of(busy)}".rstrip(),
        advice=ENGINE_IDLE.advice,
        seconds=cost_s,
        evidence={"engines": [loads[each] for each in [*queued, *spared][:MOST_NAMED]]},
        culprits=culprits_of(queued),
    )


def _limit(engine: Engine, load: EngineLoad) -> str:
    name, asking = engine.name, f"while up to {load.most_in_flight:,} want to run"
    cache = f" of {whole(load.kv_tokens)} tokens" if load.kv_tokens else ""
    room = "" if load.peak_kv_usage is None else f" Its KV cache peaks at {percent(load.peak_kv_usage)}."
    return {
        "slots": f"{capitalised(name)} has {count_of(load.slots or 0, 'slot')} for requests, {asking}.{room}",
        "kv_cache": f"The KV cache{cache} of {name} is full: it has room for about "
        f"{count_of(load.slots or 0, 'request')}, {asking}.",
        "prefill": f"Requests queue for prefill in {name}, though it has slots and cache to spare.",
        "client": f"The client lets only {count_of(load.slots or 0, 'request')} at once through to {name}, "
        f"{asking}.",
    }.get(str(load.limit), f"Requests queue in {name}, which runs about {load.slots} at once, {asking}.")


@once
def _preempting(model: TraceModel) -> dict[Engine, float]:
    """How often each did so for lack of cache. A weight sync preempts all that runs too."""
    found = {}
    for engine, load in engine_loads(model).items():
        count = load.preemptions or 0
        is_full = load.peak_kv_usage is None or load.peak_kv_usage >= thresholds.MOSTLY
        if count and is_full:
            query = """SELECT start_s, end_s FROM selected_spans
                WHERE role_of(name, attrs) = 'weight_sync' AND end_s NOT NULL"""
            syncs = Occupancy(model.db.fetch(Stretch, query))
            count -= sum(
                rise for old, new, rise in engine.rises("preemptions") if syncs.call_s(old.at_s, new.at_s)
            )
        if is_full and count >= max(thresholds.MIN_ORPHANS, thresholds.NOTABLE_RUN_SHARE * load.requests):
            found[engine] = count
    return found


def preemptions(model: TraceModel) -> Iterator[Finding]:
    """A request that is preempted loses its cache, and is computed again."""
    counts = _preempting(model)
    if not counts:
        return
    its = sorted(counts, key=counts.__getitem__, reverse=True)
    shorter_s: dict[int, float] = {}
    lost = {engine: _recomputed(engine, counts[engine]) for engine in its}
    for engine, (_, share) in lost.items():
        shorter_s |= {call.span: share * (call.end_s - call.start_s) for call in engine.served}
    engine, load = its[0], engine_loads(model)[its[0]]
    cache = f" of {whole(load.kv_tokens)} tokens" if load.kv_tokens else ""
    tokens, _ = lost[engine]
    yield Finding(
        code=ENGINE_PREEMPTS.name,
        severity="warning",
        text=joined(
            " ",
            f"The KV cache{cache} of {engine.name} is too small: it preempted "
            f"{count_of(round(counts[engine]), 'time')} in {count_of(load.requests, 'request')}"
            + f", and computed up to {whole(tokens)} tokens again" * bool(tokens)
            + ".",
            split_of(load),
            and_others(its),
        ),
        advice=advice_for(engine, "preempts"),
        seconds=max(saved_s(model, shorter_s), _queue_cost_s(model, engine)) or None,
        evidence={
            "preemptions": sum(counts.values()),
            "engines": [engine_loads(model)[each] for each in its[:MOST_NAMED]],
        },
        culprits=culprits_of(its),
        since_s=min(
            (old.at_s for each in its for old, _, rise in each.rises("preemptions") if rise), default=None
        ),
    )


def _queue_cost_s(model: TraceModel, engine: Engine) -> float:
    stages = {call.stage for call in engine.calls}
    return max(
        (each.seconds for each in limits(model) if each.pool.is_measured and each.stage in stages), default=0
    )


def _recomputed(engine: Engine, count: float) -> tuple[float, float]:
    """The tokens, taking a request to be half done; and their share of all that the engine computed."""
    calls = [call for call in engine.served if call.input_tokens and call.output_tokens]
    if not calls:
        return 0, 0
    tokens = count * fmean((call.input_tokens or 0) + (call.output_tokens or 0) / 2 for call in calls)
    needed = sum((call.input_tokens or 0) + (call.output_tokens or 0) for call in calls)
    return tokens, tokens / (tokens + needed)
