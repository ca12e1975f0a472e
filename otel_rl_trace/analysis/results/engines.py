"""Engines and GPUs, by their own figures. docs/engines.md defines them."""

from msgspec import Struct

LIMITS = {
    "slots": "its slots",
    "kv_cache": "its KV cache",
    "prefill": "its prefill",
    "client": "the client",
    "unknown": "its slots or its KV cache",
}


class EngineLoad(Struct, kw_only=True):
    """Times are summed over its requests. What neither its answers nor its metrics give is null."""

    engine: str  # its address, or the process that it is in
    kind: str | None  # vllm, sglang or llama.cpp
    requests: int
    request_s: float  # as their callers saw it
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    client_s: float | None = None  # in which they waited for one of the client's connections
    limit: str | None = None  # what they waited for: slots, kv_cache, prefill, client or unknown
    slots: int | None = None  # how many it ran at once meanwhile
    most_in_flight: int
    kv_tokens: float | None  # that its cache holds
    peak_kv_usage: float | None
    preemptions: float | None
    cached_share: float | None = None  # of the prompts' tokens
    idle_share: float | None = None  # of its samples, in which it had no request


class GpuLoad(Struct):
    host: str | None
    index: int
    ranks: list[int]  # of the job's processes on it
    hours: float  # for which it was sampled
    idle_hours: float  # in which no kernel ran
    peak_bytes: float | None
    total_bytes: float | None
    throttled_share: float  # of its busy time, by heat or by its hardware


class PhaseMemory(Struct):
    """torch's figures for one phase, the highest of any process."""

    stage: str
    peak_bytes: float | None  # null if it never set a new peak
    allocated_bytes: float  # as it ended
    reserved_bytes: float | None
