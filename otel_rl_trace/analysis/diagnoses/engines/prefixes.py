"""Turns of a rollout that miss an engine's prefix cache."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.engines.wording import advice_for, culprits_of
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.results.engines import EngineLoad
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import percent, whole
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped, wall_s
from otel_rl_trace.analysis.tables.engine_load import engine_loads
from otel_rl_trace.analysis.tables.engines import Engine, EngineCall, engines
from otel_rl_trace.analysis.tables.trace_model import TraceModel

PREFIX_CACHE_MISSED = declare(
    "prefix_cache_missed",
    "engine",
    meaning="Later turns of a rollout are computed from the start of their prompt, which costs 5% of the "
    "run. The finding says why: the cache is off or full, turns go to different engines, or the "
    "prompt changes.",
    example="Later turns miss the prefix cache of the vLLM engine at 10.0.0.1:8000 and others: 100% of the "
    "287,232 tokens that they share with the turn before were computed again. The turns of a rollout "
    "go to different engines.",
    advice="Send all turns of a rollout to one engine.",
)

_BLOCK_TOKENS = 16  # where an engine does not say


class _Turn(NamedTuple):
    engine: Engine
    call: EngineCall
    reusable: float  # the tokens that its prompt shares with the turn before
    has_moved: bool  # that one went to another engine


def prefix_misses(model: TraceModel) -> Iterator[Finding]:
    """Later turns of a rollout whose prompts are computed from the start."""
    turns = _later_turns(model)
    missed = {
        each.call.span: share
        for engine, its in grouped(turns, lambda turn: turn.engine).items()
        for each, share in _missed(engine, its)
    }
    turns = [turn for turn in turns if turn.call.span in missed]
    reusable = sum(turn.reusable for turn in turns)
    lost = sum(turn.reusable * missed[turn.call.span] for turn in turns)
    if len(turns) < thresholds.MIN_TIMED_CALLS or lost < thresholds.WASTEFUL_SHARE * reusable:
        return
    loads = engine_loads(model)
    shorter_s = {}
    for engine, call, tokens, _ in turns:
        load = loads[engine]
        prefill_s = (
            call.prefill_s if call.prefill_s is not None else (load.prefill_s or 0) / max(load.requests, 1)
        )
        computed = max((call.input_tokens or 0) - (call.cached_tokens or 0), 1)
        shorter_s[call.span] = prefill_s * min(tokens * missed[call.span] / computed, 1)
    cost_s = saved_s(model, shorter_s)
    if cost_s < thresholds.NOTABLE_RUN_SHARE * wall_s(model):
        return
    its = [
        engine for engine, _ in Counter(turn.engine for turn in turns if missed[turn.call.span]).most_common()
    ]
    why, advice = _why_missed(its[0], loads[its[0]], turns, missed)
    yield Finding(
        code=PREFIX_CACHE_MISSED.name,
        severity="warning",
        text=f"Later turns miss the prefix cache of {its[0].name}{' and others' * (len(its) > 1)}: "
        f"{percent(lost / reusable)} of the {whole(reusable)} tokens that they share with the turn before "
        f"were computed again. {why}",
        advice=advice,
        seconds=cost_s,
        evidence={"turns": len(turns), "reusable_tokens": reusable, "missed_tokens": lost},
        culprits=culprits_of(its),
    )


def _later_turns(model: TraceModel) -> list[_Turn]:
    """A prompt that holds the one before and its answer is taken to go on from them."""
    calls = [
        (call, engine)
        for engine in engines(model)
        for call in engine.served
        if call.rollout and call.requests == 1
    ]
    found = []
    for its in grouped(sorted(calls, key=lambda pair: pair[0].start_s), lambda pair: pair[0].unit).values():
        for (before, first), (call, engine) in pairwise(its):
            sample = next((each.sample for each in engine.asked if each.sample.error is None), None)
            block = (sample and sample.block_tokens) or _BLOCK_TOKENS
            reusable = (before.input_tokens or 0) // block * block
            if (
                reusable
                and before.end_s <= call.start_s
                and (call.input_tokens or 0) > (before.input_tokens or 0)
            ):
                found.append(_Turn(engine, call, reusable, first is not engine))
    return found


def _missed(engine: Engine, turns: list[_Turn]) -> list[tuple[_Turn, float]]:
    """The share for each: by its answer, or else the least that the engine's count of hits allows."""
    told = [(turn, turn.call.cached_tokens) for turn in turns]
    if all(cached is not None for _, cached in told):
        return [(turn, max(1 - (cached or 0) / turn.reusable, 0)) for turn, cached in told]
    if not engine.readings:
        return []
    is_off = engine.readings[0].sample.caches_prefixes is False
    seen = [
        turn
        for turn in turns
        if engine.readings[0].at_s < turn.call.start_s and turn.call.end_s < engine.readings[-1].at_s
    ]
    hits = 0 if is_off else engine.total("prefix_hits")
    if hits is None or not seen:
        return []
    share = max(1 - hits / sum(turn.reusable for turn in seen), 0)
    return [(turn, share) for turn in turns]


def _why_missed(
    engine: Engine, load: EngineLoad, turns: list[_Turn], missed: dict[int, float]
) -> tuple[str, str]:
    moved = sum(missed[turn.call.span] for turn in turns if turn.has_moved)
    if any(each.sample.caches_prefixes is False for each in engine.readings):
        return "Its prefix cache is off.", advice_for(engine, "prefix")
    if 2 * moved >= sum(missed.values()):
        return "The turns of a rollout go to different engines.", PREFIX_CACHE_MISSED.advice
    if (load.peak_kv_usage or 0) >= thresholds.POOL_FULLNESS:
        return "Its KV cache is full, so prefixes are evicted.", advice_for(engine, "kv_cache")
    advice = "Keep the start of a prompt the same from turn to turn: no time stamp, and no rewritten history."
    if engine.kind != "vllm":
        advice += f" Or: {advice_for(engine, 'prefix')}"
    return "Either the start of the prompt changes, or the engine does not keep it.", advice
