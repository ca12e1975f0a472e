"""Which rows to keep of a list that is too long to print."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple, TypeVar

from otel_rl_exporters.format.transcripts import Message
from otel_rl_trace.analysis.results.compare import Commit
from otel_rl_trace.analysis.results.engines import EngineLoad, GpuLoad
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.health import Pause
from otel_rl_trace.analysis.results.refits import RefitStage, RefitVersion
from otel_rl_trace.analysis.results.report import RunLaunches, Stage, TrainAttempt, Trial
from otel_rl_trace.analysis.results.rollout import Attempt, RolloutSpan
from otel_rl_trace.analysis.results.steps import PathPiece, RefitOverlap, Step
from otel_rl_trace.analysis.results.whatif import StepPrediction

T = TypeVar("T")
_Order = Callable[[Sequence[Any]], Iterable[int]]  # the indexes of rows, the most important first


def _first(rows: Sequence[Any]) -> Iterable[int]:
    return range(len(rows))


def _last(rows: Sequence[Any]) -> Iterable[int]:
    return reversed(range(len(rows)))


def _highest(score: Callable[[Any], float | None]) -> _Order:
    """It leaves out the rows that score nothing."""

    def order(rows: Sequence[Any]) -> Iterable[int]:
        scores = {index: value for index, row in enumerate(rows) if (value := score(row))}
        return sorted(scores, key=scores.__getitem__, reverse=True)

    return order


class Rule(NamedTuple):
    keeps: str  # in words
    orders: list[_Order]  # which take turns to choose a row
    culprit: str | None = None  # the field by which a finding names such a row, which is then kept first


_FIRST = Rule("the first", [_first])  # lists of other rows are already in order of importance
_LATEST = Rule("the latest", [_last])
_BOTH_ENDS = Rule("the first and the last", [_first, _last])
_JOBS = Rule("the failed and the latest", [_highest(lambda job: job.error is not None), _last])
_RULES: dict[type, Rule] = {
    Stage: Rule(
        "the blamed, the failing, the open and the longest in total",
        [_highest(lambda stage: stage.total_s), _highest(lambda stage: stage.errors + stage.open)],
        "stage",
    ),
    Step: Rule("the blamed, the latest and the slowest", [_last, _highest(lambda step: step.own_s)], "step"),
    RefitVersion: Rule(
        "the blamed, the failed, the open, the latest and the slowest",
        [_last, _highest(lambda each: each.failed + each.open), _highest(lambda each: each.slowest_s)],
        "version",
    ),
    RefitOverlap: Rule(
        "the latest, and those that aborted most", [_last, _highest(lambda refit: refit.aborted)], "version"
    ),
    RolloutSpan: Rule(
        "the failed, the open, the longest and the last",
        [
            _highest(lambda span: span.start_s * (span.ending not in ("ok", "point"))),
            _highest(lambda span: span.duration_s),
            _last,
        ],
    ),
    EngineLoad: Rule("the blamed and the busiest", [_highest(lambda load: load.request_s)], "engine"),
    GpuLoad: Rule(
        "the idlest and the throttled",
        [_highest(lambda gpu: gpu.idle_hours), _highest(lambda gpu: gpu.throttled_share)],
    ),
    RefitStage: Rule("the slowest", [_highest(lambda stage: stage.max_s)]),
    PathPiece: Rule("the longest", [_highest(lambda piece: piece.end_s - piece.start_s)]),
    float: Rule("the largest", [_highest(abs)]),
    **dict.fromkeys((Trial, TrainAttempt), _JOBS),
    **dict.fromkeys((Attempt, Message), _BOTH_ENDS),
    **dict.fromkeys((StepPrediction, RunLaunches, Pause, Commit), _LATEST),
}


def rule_for(rows: Sequence[object]) -> Rule:
    kinds = set(map(type, rows))
    return _RULES.get(kinds.pop(), _FIRST) if len(kinds) == 1 else _FIRST


def chosen(rows: Sequence[object], limit: int, diagnoses: Sequence[Finding] = ()) -> list[int]:
    """The indexes of the `limit` most important rows, in ascending order."""
    rule = rule_for(rows)
    orders = [order(rows) for order in rule.orders]
    if (field := rule.culprit) is not None:
        names = [getattr(culprit, field) for finding in diagnoses for culprit in finding.culprits]
        weights = {name: 1 / place for place, name in reversed(list(enumerate(names, 1))) if name is not None}
        orders.insert(0, _highest(lambda row: weights.get(getattr(row, field)))(rows))
    in_turns = (index for turn in zip_longest(*orders) for index in turn if index is not None)
    return sorted(islice(dict.fromkeys(chain(in_turns, _first(rows))), limit))


def most_important(rows: Sequence[T], limit: int, diagnoses: Sequence[Finding] = ()) -> list[T]:
    """At most `limit` of the rows, in their order."""
    return [rows[index] for index in chosen(rows, limit, diagnoses)]
