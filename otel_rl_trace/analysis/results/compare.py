"""How stages differ between two selections, A and B."""

from msgspec import Struct


class StageChange(Struct):
    """One stage in A and in B. Calls that failed are left out of its times, unless all did."""

    stage: str  # the name of its spans
    change: str  # `slower`, `faster`, `same`, `too few` (to rule out chance), `new` (only in B) or `gone`
    ratio: float | None  # `self_b_s` divided by `self_a_s`
    difference_s: float | None  # `self_b_s` minus `self_a_s`
    of_rollouts: bool  # whether its spans belong to rollouts
    count_a: int  # how many calls ended in A
    errors_a: int  # how many of those raised an error
    p50_a_s: float | None  # the median time of a call in A
    p95_a_s: float | None  # the 95th percentile of that time
    self_a_s: float | None  # the mean time of a call in A, without the spans inside it
    count_b: int  # how many calls ended in B
    errors_b: int  # how many of those raised an error
    p50_b_s: float | None  # the median time of a call in B
    p95_b_s: float | None  # the 95th percentile of that time
    self_b_s: float | None  # the mean time of a call in B, without the spans inside it
    # how much longer it makes a step of B; given for the ten stages that moved most
    adds_s: float | None = None


class Commit(Struct):
    """What a launch was started from."""

    commit: str  # the git commit's hash
    dirty: bool  # whether a tracked file differed from it


class Comparison(Struct):
    """How the step time and each stage changed from A to B."""

    findings: list[str]  # sentences on the step time, and on up to five stages that changed
    stages: list[StageChange]  # every stage of either side; those that changed come first
    step_a_s: float | None = None  # the mean time of A's finished steps; null unless both sides have some
    step_b_s: float | None = None  # the same for B
    step_change: str | None = None  # `slower`, `faster`, `same` or `too few`
    commits_a: list[Commit] = []  # the commits of A's launches, the earliest first
    commits_b: list[Commit] = []  # the same for B
