"""What the viewer draws."""

from typing import Literal

from msgspec import Struct

from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.stacks import Frame
from otel_rl_trace.analysis.results.stuck import JudgedItem

Unit = Literal["number", "share", "bytes"]


class RefitWindow(Struct):
    version: str | None
    start_s: float
    end_s: float


class Timeline(Struct):
    """One step's rollouts, in the order of their ends. Times in `bars` and `in_flight` are in ticks."""

    start_s: float
    tick_s: float
    length_s: float
    rollouts: int
    stride: int  # one bar stands for so many rollouts
    stages: list[str]
    # Five numbers a bar: its busiest stage (from 1, and negative if it is open), its start and its length,
    # and how far that stage lies from its start and from its end.
    bars: list[int]
    in_flight: list[tuple[int, int]]
    refits: list[RefitWindow]
    endings: dict[str, list[int]]  # the bars that were aborted, resumed or cancelled, failed or are lost


class RolloutBar(Struct):
    place: int  # in its list
    rollout: str
    start_s: float
    duration_s: float
    spans: list[tuple[str, int, float, float, str]]  # name, depth, start within the bar, length, outcome


class Lane(Struct):
    """One worker or rank during a step. It is busy while an innermost span that is no wait is open."""

    rank: int | None
    actor: str | None
    host: str | None
    pid: int | None
    idle_share: float
    busy: list[tuple[str, float, float]]  # a stage, its start in the step, its length


class Lanes(Struct):
    workers: int
    lanes: list[Lane]  # of too many, the busiest and the idlest


class WaitLink(Struct, kw_only=True):
    """One thing in a chain of waits."""

    what: str
    rollout: str | None = None
    stage: str | None = None
    where: str = ""
    at: Frame | None = None
    stood_s: float | None
    others: int = 0  # for which the link before it waits as well
    closes_circle: bool = False
    wait: str | None = None  # how it waits for the next
    is_likely: bool = False  # that wait is inferred, and not recorded


class WaitChain(Struct):
    item: JudgedItem
    links: list[WaitLink]  # from the rollout to the cause
    findings: list[Finding]  # of that cause


class StepWindow(Struct):
    step: int
    launch: str | None
    start_s: float
    end_s: float
    open: bool


class Series(Struct):
    name: str
    points: list[tuple[float, float | None]]  # None breaks the line


class Chart(Struct):
    group: str
    title: str
    unit: Unit
    series: list[Series]
    not_finite_s: list[float] = []  # when a value was NaN or infinite


class Mark(Struct):
    kind: Literal["death", "restart", "refit"]
    at_s: float
    end_s: float
    text: str


class History(Struct):
    start_s: float
    end_s: float
    steps: list[StepWindow]
    charts: list[Chart]
    marks: list[Mark]
