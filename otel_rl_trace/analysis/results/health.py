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
