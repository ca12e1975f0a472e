"""What held up each train step."""

from msgspec import Struct

from otel_rl_trace.analysis.results.budget import Budget, RunBudget
from otel_rl_trace.analysis.results.finding import Diagnosed


class PathPiece(Struct):
    """A stretch of a critical path: the chain of work that a step waited for."""

    stage: str  # the name of the innermost span that ran then
    start_s: float  # when this stretch began
    end_s: float  # when this stretch ended
    rollout: str | None  # the id of the span's rollout; null for a phase, a refit or a call that many share


class Straggler(Struct):
    """The rollout whose own work ended last, and its longest stage on the path.

    Where that stage is one call over a list, whose rollouts all ended with it, no `rollout` is named.
    """

    rollout: str | None  # its id, as `show` takes it
    group: str | None  # the id that it shares with the other rollouts of its prompt
    stage: str | None  # the stage in which it spent most of the critical path
    stage_s: float | None  # how long it was in that stage on the path
    trace_id: str | None  # its OpenTelemetry trace id
    stages: dict[str, float] = {}  # its time in each stage, also while the step before still ran
    tied: int = 1  # how many rollouts ended together in that call; otherwise 1


class Step(Struct):
    """One train step, and what held it up."""

    launch: str | None  # the id of the start of the job in which it ran
    step: int  # its number, as `--step` takes it
    start_s: float  # when it began; with no `trace_step`, when its first rollout did
    end_s: float  # when it ended, or was last known to be open
    duration_s: float  # from `start_s` to `end_s`
    open: bool  # whether it has not ended
    overlap_s: float  # the time at its start in which an earlier step still ran
    rollouts: int  # how many rollouts worked for it
    outlived: int  # how many of those it went on without, validation aside
    tail_s: float | None  # the time from when 95% of its rollouts were done until all were
    queued_s: float | None  # the mean time that one of its rollouts waited in queues
    generating_s: float | None  # the mean time that one of its rollouts spent generating
    straggler: Straggler | None = None  # the rollout that it waited for last
    # for each stage, how much sooner the step would end if that took no time; the largest first. Stages
    # overlap, so these need not add up to the step
    exposed: dict[str, float] = {}
    path_totals: dict[str, float] = {}  # the time of each stage on the critical path
    critical_path: list[PathPiece] = []  # the chain of work that it waited for, in order, after `overlap_s`
    duration_by_stage: dict[str, float] = {}  # as `path_totals`, but with `overlap_s` too
    budget: Budget | None = None  # where the time that it added to the run went

    @property
    def own_s(self) -> float:
        """The time that it added to the run."""
        return self.duration_s - self.overlap_s


class RefitOverlap(Struct):
    """The rollouts that were in flight at a refit, and those of them that were aborted and resumed."""

    version: str | None  # the version of the weights
    step: int | None  # the train step in which the refit ran
    start_s: float  # when the refit began
    duration_s: float  # how long it took, on all ranks together
    in_flight: int  # how many rollouts were running when it began, or were aborted by it
    aborted: int  # how many were aborted or cancelled, from 1 s before it until its end
    resumed: int  # how many of those ran again
    # the output tokens of the calls that the rollouts in flight had begun by then
    in_flight_tokens: int | None
    aborted_tokens: int | None  # the part of those that belongs to the aborted rollouts
    resumed_tokens: int | None  # the part that belongs to the resumed rollouts


class StepsReport(Diagnosed):
    """Where the time went, and what held up each train step."""

    steps: list[Step]  # the selected steps, launch by launch and in order
    refits: list[RefitOverlap]  # what each refit did to the rollouts that were running, the earliest first
    notes: list[str]  # sentences on what the trace lacks
    budget: RunBudget  # where the wall time of the whole selection went
