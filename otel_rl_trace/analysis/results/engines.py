"""Engines and GPUs, by their own figures."""

from msgspec import Struct

LIMITS = {
    "slots": "its slots",
    "kv_cache": "its KV cache",
    "prefill": "its prefill",
    "client": "the client",
    "unknown": "its slots or its KV cache",
}


class EngineLoad(Struct, kw_only=True):
    """One inference engine. What neither its answers nor its metrics give is null."""

    engine: str  # its address, or the process that it is in
    kind: str | None  # `vllm`, `sglang` or `llama.cpp`
    requests: int  # how many requests it served
    request_s: float  # their total time, as their callers saw it
    queue_s: float | None = None  # the total time that they waited in its queue
    prefill_s: float | None = None  # the total time in which it read their prompts
    decode_s: float | None = None  # the total time in which it wrote their answers
    client_s: float | None = None  # the total time that they waited for one of the client's connections
    limit: str | None = None  # what they waited for: `slots`, `kv_cache`, `prefill`, `client` or `unknown`
    slots: int | None = None  # how many it ran at once while others waited
    most_in_flight: int  # the most calls that were sent to it and not yet answered
    kv_tokens: float | None  # how many tokens its KV cache can hold
    peak_kv_usage: float | None  # the fullest that this cache was, from 0 to 1
    preemptions: float | None  # how often it put a running request back in its queue
    cached_share: float | None = None  # the share of prompt tokens that came from its prefix cache
    idle_share: float | None = None  # the share of its samples in which it had no request


class GpuLoad(Struct):
    """One GPU on which some process ran, as NVML measured it."""

    host: str | None  # the name of its machine
    index: int  # its number on that machine
    ranks: list[int]  # the ranks of the job's processes on it
    hours: float  # for how long it was sampled
    idle_hours: float  # the part of that in which no kernel ran
    peak_bytes: float | None  # the most memory that was in use, by all processes
    total_bytes: float | None  # how much memory it has
    throttled_share: float  # the share of its busy time in which heat or its hardware slowed it


class PhaseMemory(Struct):
    """GPU memory in one phase, as torch counts it. Each figure is the highest of any process."""

    stage: str  # the name of the phase's spans
    peak_bytes: float | None  # the peak of allocated memory that it set; null if it never set a new one
    allocated_bytes: float  # the memory of live tensors when it ended
    reserved_bytes: float | None  # what torch held then, in use or not
