"""Where the wall time went. docs/budget.md defines the figures."""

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

    wall_s: float
    parts: dict[str, float]
    stages: dict[str, dict[str, float]]  # for each part, the phases and refits in it
    output_tokens: int | None
    tokens_per_s: float | None
    mean_concurrency: float | None  # of rollouts
    peak_concurrency: int
    generator_idle_share: float | None
    trainer_idle_share: float | None
    training_alone_s: float  # the training during which nothing was generated
    pauses: dict[str, float]  # within the parts: the longest that one process stood still, by the cause


class Concurrency(Struct):
    """The mean number of rollouts in flight, and of those generating, over a slice of the run."""

    start_s: float
    end_s: float
    rollouts: float
    generating: float


class RunBudget(Budget):
    concurrency: list[Concurrency]
    launches: int
    gpus: float | None = None
    gpu_hours: float | None = None
    gpu_hours_by_part: dict[str, float] | None = None

    def gpu_hours_of(self, seconds: float | None) -> float | None:
        """What so much of the wall time cost, if the number of GPUs is known."""
        if seconds is None or self.gpu_hours is None or not self.wall_s:
            return None
        return self.gpu_hours * seconds / self.wall_s
