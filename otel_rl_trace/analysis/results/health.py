"""Whether the run goes on, and how far its trace can be trusted."""

from typing import Literal

from msgspec import Struct

MOST_LOCATED = 20  # problems that are listed, and not only counted

# "silent": it stopped with no clean close. "unknown": there are no heartbeats.
RunState = Literal["live", "ended", "silent", "unknown"]


class Liveness(Struct):
    state: RunState
    now_s: float  # what ages count to
    silence_s: float
    over: bool
    description: str
    too_soon: bool = False  # it is silent, but late files or a clock could explain that


class Life(Struct):
    """How one process stands."""

    life: str
    certain: bool
    unheard_s: float
    memory_bytes: float | None  # resident, at its last heartbeat
    memory_from_bytes: float | None  # the least since it had started up
    death_reason: str | None  # in Ray's words
    growth: str | None  # such as "after growing from 2.0 GB to 61.0 GB"
    evidence: str
    to_decide: str | None  # what would settle it, where the evidence cannot


class Problem(Struct):
    """A line, or the rest of a file, that could not be used."""

    file: str
    line: int | None
    reason: str


class Removed(Struct):
    """What the disk budget took."""

    shards: int
    bytes: int


class Pause(Struct):
    """From when the first process stopped tracing until the last went on."""

    start_s: float
    end_s: float
    resumed: bool


class ClockSkew(Struct):
    host: str
    against: str
    calls: int
    at_least_s: float  # how far `host` is ahead


class Health(Struct):
    writers: int
    has_heartbeats: bool
    dropped: dict[str, int]
    removed: Removed
    pauses: list[Pause]
    skipped_lines: int
    problems: list[Problem]
    duplicate_lines: int
    clock_skew: list[ClockSkew]
    notes: list[str] = []
