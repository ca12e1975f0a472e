"""Whether the run goes on, and how far its trace can be trusted."""

from typing import Literal

from msgspec import Struct

MOST_LOCATED = 20  # problems that are listed, and not only counted

# "silent": it stopped with no clean close. "unknown": there are no heartbeats.
RunState = Literal["live", "ended", "silent", "unknown"]


class Liveness(Struct):
    """Whether the run goes on."""

    # `silent` if it stopped writing and did not close; `unknown` if the files have no heartbeats
    state: RunState
    now_s: float  # the moment up to which ages are counted: now, or the last event of a run that has stopped
    silence_s: float  # the time since its latest launch last wrote a line
    over: bool  # whether it has ended, or has been silent so long that it is taken to have
    description: str  # how it stands, as a sentence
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

    file: str  # the file, by its name or path; for `compact --ray` it can be a node
    line: int | None  # the line's number, from 1; null if the trouble is not in one line
    reason: str  # why it could not be used


class Removed(Struct):
    """The oldest trace files, which were deleted to stay under `max_disk_mb`."""

    shards: int  # how many files were deleted
    bytes: int  # their total size


class Pause(Struct):
    """A time in which tracing was paused. Spans that began then are missing."""

    start_s: float  # when the first process stopped tracing
    end_s: float  # when the last went on, or else when it was last heard from
    resumed: bool  # whether any process went on tracing


class ClockSkew(Struct):
    """Two hosts whose clocks differ, so that calls between them seem to begin too early or end too late."""

    host: str  # the machine that was called
    against: str  # the machine of the callers
    calls: int  # how many calls were compared
    at_least_s: float  # how far the clock of `host` is ahead; negative if it is behind


class Health(Struct):
    """How far the trace itself can be trusted."""

    writers: int  # how many processes wrote trace files
    has_heartbeats: bool  # whether the files can tell a slow process from a dead one
    # what the writers lost, by cause: events for `disk`, `buffer` and `closed`, and spans that did not reach
    # the collector for `otlp`
    dropped: dict[str, int]
    removed: Removed  # what the limit on disk space deleted
    pauses: list[Pause]  # when tracing was paused
    skipped_lines: int  # how many lines could not be used
    problems: list[Problem]  # where up to 20 of those lines are
    duplicate_lines: int  # how many lines were read twice, as from a copied file; each counts once
    clock_skew: list[ClockSkew]  # up to 20 pairs of hosts whose clocks differ, the worst first
    notes: list[str] = []  # the trouble above, in sentences
