"""How stages differ between two selections, A and B."""

from msgspec import Struct


class StageChange(Struct):
    stage: str
    change: str  # slower, faster, same, too few, new or gone
    ratio: float | None
    difference_s: float | None
    of_rollouts: bool
    count_a: int
    errors_a: int
    p50_a_s: float | None
    p95_a_s: float | None
    self_a_s: float | None
    count_b: int
    errors_b: int
    p50_b_s: float | None
    p95_b_s: float | None
    self_b_s: float | None
    adds_s: float | None = None  # to a step in B, for the stages that moved most


class Commit(Struct):
    """What a launch was started from."""

    commit: str
    dirty: bool  # a tracked file differed from it


class Comparison(Struct):
    findings: list[str]
    stages: list[StageChange]
    step_a_s: float | None = None  # the mean of the steps that have ended
    step_b_s: float | None = None
    step_change: str | None = None  # slower, faster, same or too few
    commits_a: list[Commit] = []  # of its launches, the earliest first
    commits_b: list[Commit] = []
