"""The calls of the rollouts' stages, and how many were in flight."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol, TypeVar

from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

WorkerKey = tuple[str | None, int | None]  # a writer, and the rank that its spans give


class Timed(Protocol):
    @property
    def start_s(self) -> float: ...
    @property
    def end_s(self) -> float: ...


class Stretch(NamedTuple):
    start_s: float
    end_s: float


class StageLoad(NamedTuple):
    """A stage of the rollouts, over its calls that went well."""

    stage: str
    role: str | None
    calls: int
    work_s: float
    total_s: float
    share: float  # of all the rollouts' work
    has_kids: bool  # most of its calls have spans inside
    over_lists: bool
    tokens: float | None


class Call(NamedTuple):
    """A span that went well. One over a list of rollouts is a single call."""

    span: int  # of a call over a list, one of its spans, which stands for them all
    units: list[int]  # each is one rollout's work in one step
    step_key: int
    task: str | None
    group: int  # calls with the same one may be alike, as they have one prompt
    writer: str | None
    rank: int | None
    start_s: float
    end_s: float
    work_s: float
    output_tokens: float | None
    input_tokens: float | None

    @property
    def worker(self) -> WorkerKey:
        return self.writer, self.rank


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@once
def wall_s(model: TraceModel) -> float:
    """The time from the first event to the last, in each launch."""
    query = """SELECT sum(took_s) FROM (
        SELECT max(end_s) - min(start_s) AS took_s FROM cells GROUP BY job)"""
    return float(model.need("cells").value(query) or 0)


@once
def stage_loads(model: TraceModel) -> list[StageLoad]:
    """Those with most work first."""
    return model.need("cells").fetch(
        StageLoad,
        """SELECT name AS stage, mode(role)::VARCHAR AS role, sum(calls) AS calls,
            sum(work_s) AS work_s, sum(total_s) AS total_s,
            coalesce(sum(work_s) / nullif(sum(sum(work_s)) OVER (), 0), 0) AS share,
            2 * sum(with_kids) > sum(calls) AS has_kids, 2 * sum(over_lists) > sum(calls) AS over_lists,
            sum(tokens) AS tokens
        FROM cells WHERE subject IS NULL GROUP BY name ORDER BY work_s DESC, name""",
    )


@once
def calls_of(model: TraceModel, stage: str) -> list[Call]:
    """In the order in which they began. Spans that say that they are a queue are left out."""
    # Where only a rollout's root has its tokens, they are shared out among its generating calls.
    rows = model.need("work").tuples(
        """WITH found AS (
            SELECT hash(trace, train_step) AS unit, hash(job, train_step) AS step_key, *
            FROM by_job('timed')
            WHERE name = $stage AND rollout IS NOT NULL AND went_well(outcome, status)
                AND given_role(attrs) IS DISTINCT FROM 'queue'
        ), of_roots AS (
            SELECT hash(trace, train_step) AS unit, max(tokens) AS root_tokens
            FROM work WHERE parent IS NULL AND tokens IS NOT NULL GROUP BY unit
        ), counted AS (
            SELECT *, coalesce(rare_number(attrs, 'gen_ai.usage.output_tokens'), CASE
                WHEN root_tokens IS NOT NULL AND role_of(name, attrs) = 'generation'
                THEN root_tokens / count(*) OVER (PARTITION BY unit) END) AS tokens
            FROM found LEFT JOIN of_roots USING (unit)
        )
        SELECT coalesce(min(span), 0), list(unit), min(step_key), min(task),
            min(CASE WHEN grp IS NULL THEN unit ELSE hash(step_key, task, grp) END),
            min(writer), min(worker_rank), min(start_s) AS began_s, max(end_s),
            greatest(min(work_s - dispatch_s), 1e-6), sum(tokens),
            sum(rare_number(attrs, 'gen_ai.usage.input_tokens'))
        FROM counted GROUP BY coalesce(call, span, hash(unit, start_s)) ORDER BY began_s, min(seq)""",
        stage=stage,
    )
    return [Call(*row) for row in rows]


def have_tokens(calls: Sequence[Call]) -> bool:
    missing = sum((call.output_tokens or 0) <= 0 for call in calls)
    return missing <= thresholds.TOKENS_MISSING_SHARE * len(calls)


def in_flight_at_starts(calls: Iterable[Timed]) -> list[int]:
    """For each call, given in the order of their starts, how many earlier ones had not ended."""
    ends: list[float] = []
    counts = []
    for call in calls:
        while ends and ends[0] <= call.start_s:
            heapq.heappop(ends)
        counts.append(len(ends))
        heapq.heappush(ends, call.end_s)
    return counts


class Occupancy:
    """How many of some calls were in flight over time."""

    def __init__(self, calls: Sequence[Timed]) -> None:
        edges = sorted([(call.start_s, 1) for call in calls] + [(call.end_s, -1) for call in calls])
        self._times = [at_s for at_s, _ in edges]
        self._counts = list(accumulate(change for _, change in edges))
        self._call_s = [0.0, *accumulate(count * length_s for count, length_s in self._stretches())]

    def levels(self) -> list[tuple[int, float]]:
        """Each stretch in which any was: how many, and for how long."""
        return [(count, length_s) for count, length_s in self._stretches() if count > 0 and length_s > 0]

    def at(self, at_s: float) -> int:
        index = bisect_right(self._times, at_s) - 1
        return self._counts[index] if index >= 0 else 0

    def call_s(self, start_s: float, end_s: float) -> float:
        """The calls in flight between two moments, times how long."""
        return self._until(end_s) - self._until(start_s)

    def mean_during(self, call: Timed) -> float:
        return self.call_s(call.start_s, call.end_s) / max(call.end_s - call.start_s, 1e-6)

    def _stretches(self) -> Iterator[tuple[int, float]]:
        return zip(self._counts, (end_s - start_s for start_s, end_s in pairwise(self._times)), strict=False)

    def _until(self, at_s: float) -> float:
        index = bisect_right(self._times, at_s) - 1
        return self._call_s[index] + self._counts[index] * (at_s - self._times[index]) if index >= 0 else 0
