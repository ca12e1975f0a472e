"""Words for engines, and each one's own flags."""

from collections import Counter

from otel_rl_trace.analysis.results.engines import EngineLoad
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit
from otel_rl_trace.analysis.results.phrases import count_of, listed, seconds
from otel_rl_trace.analysis.tables.engines import Engine

_ADVICE = {
    "vllm": {
        "slots": "Raise --max-num-seqs.",
        "kv_cache": "Give it more cache with --gpu-memory-utilization or --kv-cache-dtype fp8, or add "
        "engines.",
        "prefill": "Raise --max-num-batched-tokens, or add engines.",
        "preempts": "Lower --max-num-seqs, or give it more cache with --gpu-memory-utilization.",
        "prefix": "Start it with --enable-prefix-caching.",
    },
    "sglang": {
        "slots": "Raise --max-running-requests.",
        "kv_cache": "Give it more cache with --mem-fraction-static or --kv-cache-dtype, or add engines.",
        "prefill": "Raise --chunked-prefill-size, or add engines.",
        "preempts": "Raise --schedule-conservativeness, or give it more cache with --mem-fraction-static.",
        "prefix": "Start it without --disable-radix-cache.",
    },
    "llama.cpp": {
        "slots": "Raise --parallel, and --ctx-size with it.",
        "prefix": "Leave cache_prompt on, and give it a slot for each rollout with --parallel, or more "
        "--cache-ram.",
    },
}


def advice_for(engine: Engine, topic: str) -> str:
    return _ADVICE.get(engine.kind or "", {}).get(topic, "Let it run more requests at once, or add engines.")


def culprits_of(its: list[Engine]) -> list[Culprit]:
    stages = [Counter(call.stage for call in each.calls).most_common(1) for each in its[:MOST_NAMED]]
    return [
        Culprit(engine=each.address, stage=top[0][0] if top else None)
        for each, top in zip(its, stages, strict=False)
    ]


def and_others(its: list[Engine]) -> str:
    return f"The same goes for {count_of(len(its) - 1, 'other engine')}." * (len(its) > 1)


def split_of(load: EngineLoad) -> str:
    words = {
        "in the client": load.client_s,
        "in its queue": load.queue_s,
        "in prefill": load.prefill_s,
        "in decode": load.decode_s,
    }
    parts = [
        f"{seconds(its_s / load.requests)} {name}" for name, its_s in words.items() if its_s and load.requests
    ]
    return f"A request spends {listed(parts)}." if parts else ""
