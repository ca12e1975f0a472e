"""Rollouts as bars."""

from msgspec import Struct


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
    endings: dict[str, list[int]]  # the bars that were aborted or cancelled, failed or are lost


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
    busy: list[tuple[str, float, float]]  # the stage that took most of it, its start in the step, its length


class Lanes(Struct):
    workers: int
    lanes: list[Lane]  # of too many, the busiest and the idlest
