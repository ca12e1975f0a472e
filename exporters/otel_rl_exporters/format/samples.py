"""The records of a node's sampler. docs/engines.md describes them."""

from msgspec import Struct


class EngineSample(Struct, omit_defaults=True):
    """One answer of an engine's `/metrics`. What it does not report is None."""

    address: str  # as the job calls it
    ip: str | None = None
    kind: str | None = None
    error: str | None = None  # refused, timeout, or why else there are no figures
    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None  # of its fullest replica
    kv_tokens: float | None = None
    block_tokens: float | None = None
    caches_prefixes: bool | None = None
    asleep: bool = False
    replicas: int = 1
    # Since the engine began
    preemptions: float | None = None
    prefix_queries: float | None = None  # in tokens
    prefix_hits: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    progress: float | None = None  # a count that rises whenever it computes
    finished: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None


class GpuSample(Struct, omit_defaults=True):
    index: int
    uuid: str | None = None
    busy: float | None = None  # the share of the last moment in which a kernel ran
    used_bytes: int | None = None
    total_bytes: int | None = None
    processes: dict[int, int | None] = {}  # their bytes, by pid
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    celsius: int | None = None
    throttled: list[str] = []
    ecc_errors: int = 0  # uncorrected ones, since the driver was loaded
    xids: list[int] = []  # since the sample before
    is_lost: bool = False


def address_of(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    """Then it is another engine on each host."""
    return address.startswith(("127.", "localhost:", "[::1]", "0.0.0.0:"))
