"""What each view sends to the page."""

from msgspec import Struct, field

from otel_rl_trace.analysis.results.finding import Diagnosed
from otel_rl_trace.analysis.results.refits import RefitCycle, RefitReport, RefitVersion
from otel_rl_trace.analysis.results.report import ErrorGroup, SlowestWorker, Stage, TrainAttempt, Trial
from otel_rl_trace.analysis.results.rollout import Match, Rollout
from otel_rl_trace.analysis.results.steps import Step
from otel_rl_trace.analysis.results.stuck import JudgedItem, OpenCounts, OpenStage
from otel_rl_trace.analysis.results.timeline import RolloutBar, Timeline


class Now(Diagnosed):
    notes: list[str]
    remarks: list[str]  # the refits' sentences and the notes, for callers of the route
    totals: dict[str, int]
    step: int | None
    counts: OpenCounts
    trials: list[Trial]
    train_attempts: list[TrainAttempt]
    stages: list[OpenStage]
    open: list[JudgedItem]


class StepColumn(Struct):
    """A step in the chart. One that was never read has only its length."""

    step: int
    duration_s: float
    open: bool | None = None
    path_totals: dict[str, float] | None = None


class Steps(Diagnosed):
    steps: list[StepColumn]
    step: Step | None = None
    timeline: Timeline | None = None


class Bars(Struct):
    bars: list[RolloutBar]


class BinnedStage(Stage):
    bins: list[tuple[int, int]]


class Hotspots(Diagnosed):
    stages: list[BinnedStage]
    errors: list[ErrorGroup]
    workers: list[SlowestWorker]
    slowest: list[RolloutBar]


class Suggestions(Struct):
    suggestions: list[RolloutBar]


class Matches(Struct):
    matches: list[Match]


class OneRollout(Struct):
    rollout: Rollout
    link: str | None


class KeyedVersion(RefitVersion):
    key: str  # names it in the page's address


class Refit(RefitReport):
    chosen: KeyedVersion | None = None
    ranks: list[RefitCycle] = field(default_factory=list)
    link: str | None = None
