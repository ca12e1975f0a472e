"""Where the wall time went."""

from msgspec import Struct

PAUSES = {"gc": "collecting garbage", "throttled": "at its CPU limit", "starved": "waiting for a core"}

# Each part's key, and its name for people.
PARTS = {
    "generating": "generating",
    "queued": "queued",
    "tools": "tools",
    "reward": "reward",
    "tail": "the tail",
    "training": "training",
    "weight_sync": "weight sync",
    "checkpoint": "checkpoints",
    "validation": "validation",
    "other_ranks": "waiting for other ranks",
    "other": "other stages",
    "untraced": "untraced",
}


class Budget(Struct):
    """A step's wall time or a run's, in parts that add up to it."""

    wall_s: float  # the wall time, which the parts add up to
    # the seconds of each of `generating`, `queued`, `tools`, `reward`, `tail`, `training`, `weight_sync`,
    # `checkpoint`, `validation`, `other_ranks`, `other` and `untraced`
    parts: dict[str, float]
    stages: dict[str, dict[str, float]]  # for each part, the seconds of the phases and refits in it
    output_tokens: int | None  # the tokens that the rollouts generated; null if no span gives a count
    tokens_per_s: float | None  # those tokens divided by `wall_s`
    mean_concurrency: float | None  # how many rollouts ran at once, on average
    peak_concurrency: int  # the most rollouts that ran at once
    # the share of the time in which an engine had no request, as a mean over the engines
    generator_idle_share: float | None
    trainer_idle_share: float | None  # the share of the time with no training; null if no training is traced
    training_alone_s: float  # the training time in which nothing was generated
    # the longest that one process stood still in all, by cause: `gc`, `throttled` (at its CPU limit) or
    # `starved` (waiting for a core). This time is within the parts
    pauses: dict[str, float]


class Concurrency(Struct):
    """How busy the run was during one sixtieth of it."""

    start_s: float  # when this slice of the run began
    end_s: float  # when this slice ended
    rollouts: float  # how many rollouts ran at once, on average
    generating: float  # how many of those were generating, on average


class RunBudget(Budget):
    """The whole run's wall time, in parts that add up to it. It includes the time between steps."""

    concurrency: list[Concurrency]  # how many rollouts ran at once, over time
    launches: int  # how many starts of the job are added up; each Tune trial is one
    # the number given with `--gpus`, or else the Ray cluster's; null if neither is known
    gpus: float | None = None
    gpu_hours: float | None = None  # that number times the hours in which any launch ran
    # those GPU-hours, shared among the parts as the time is
    gpu_hours_by_part: dict[str, float] | None = None

    def gpu_hours_of(self, seconds: float | None) -> float | None:
        """What so much of the wall time cost, if the number of GPUs is known."""
        if seconds is None or self.gpu_hours is None or not self.wall_s:
            return None
        return self.gpu_hours * seconds / self.wall_s
