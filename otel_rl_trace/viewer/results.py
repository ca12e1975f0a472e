"""What each view sends to the page."""

from msgspec import Struct, field

from otel_rl_trace.analysis.results.budget import RunBudget
from otel_rl_trace.analysis.results.finding import Diagnosed
from otel_rl_trace.analysis.results.health import Liveness
from otel_rl_trace.analysis.results.refits import RefitCycle, RefitReport, RefitVersion
from otel_rl_trace.analysis.results.report import ErrorGroup, SlowestWorker, Stage, TrainAttempt, Trial, Waste
from otel_rl_trace.analysis.results.rollout import Match, Rollout
from otel_rl_trace.analysis.results.steps import RefitOverlap, Step
from otel_rl_trace.analysis.results.stuck import JudgedItem, OpenCounts, OpenStage
from otel_rl_trace.analysis.results.timeline import History, Lanes, RolloutBar, Timeline, WaitChain
from otel_rl_trace.analysis.tables.runs import RunExtent


class Heading(Struct):
    """What every view shows at its top."""

    run: str | None
    usual_run: str | None  # the one that a page opens on
    runs: int
    run_list: list[RunExtent]
    latest_step: int | None
    step_range: tuple[int | None, int | None]
    step_numbers: list[int]
    liveness: Liveness
    read_at_s: float  # when the files were, by this machine's clock
    no_spans_s: float  # for how long none has begun or ended
    no_driver_s: float | None  # for how long only its workers have been heard from
    skips_history: bool
    first_step_at_hand: int | None  # if older ones were skipped
    trouble: str | None  # why what is shown may be out of date
    stage_order: list[tuple[str, str | None]]  # as first seen; the main one of a role comes with it


class Lead(Struct):
    """A link from a diagnosis to a culprit."""

    label: str
    view: str
    scope: str | None  # None for the page's own
    argument: str = ""


class Now(Diagnosed):
    notes: list[str]
    remarks: list[str]  # the refits' sentences and the notes, for callers of the route
    totals: dict[str, int]
    earlier_totals: dict[str, int]  # the part of them that is of earlier launches
    totals_at_hand: dict[str, int]  # of every step that the diagnoses are of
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
    launch: str | None = None
    parts: dict[str, float] | None = None  # of its budget, and of the time up to the next step
    between_s: float = 0  # that time; for a launch's first step, also the time before it


class Steps(Diagnosed):
    steps: list[StepColumn]
    budget: RunBudget  # of all those that were read
    step: Step | None = None
    timeline: Timeline | None = None
    lanes: Lanes | None = None
    refits: list[RefitOverlap] = field(default_factory=list)  # those that met rollouts
    notes: list[str] = field(default_factory=list)


class Bars(Struct):
    bars: list[RolloutBar]


class BinnedStage(Stage):
    bins: list[tuple[int, int]]


class Hotspots(Diagnosed):
    stages: list[BinnedStage]
    errors: list[ErrorGroup]
    workers: list[SlowestWorker]
    slowest: list[RolloutBar]
    waste: list[Waste]
    stages_left_out: int
    step_range: tuple[int | None, int | None]  # that all of this is of


class OverTime(Diagnosed):
    history: History


class Suggestions(Struct):
    suggestions: list[RolloutBar]


class Matches(Struct):
    matches: list[Match]
    count: int  # of which `matches` are the latest
    has_more: bool = False  # than were counted
    are_elsewhere: bool = False  # in other runs


class OneRollout(Struct):
    rollout: Rollout
    link: str | None
    exact: bool = True
    waits: WaitChain | None = None


class KeyedVersion(RefitVersion):
    key: str  # names it in the page's address


class Refit(RefitReport):
    chosen: KeyedVersion | None = None
    ranks: list[RefitCycle] = field(default_factory=list)
    link: str | None = None
    missing: str | None = None  # the version that was asked for, if it is not in scope
