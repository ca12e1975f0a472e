"""Histograms that take many values at once. The SDK's take one a call, which would cost most of a core."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 240, 480, 900, 1800, 3600, 7200)
VERSIONS = (0, 1, 2, 3, 4, 6, 8, 16, 32)


class Example(NamedTuple):
    """One of the values, and the span that had it."""

    value: float
    at_s: float
    trace_id: int
    span_id: int


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0
        self.least = math.inf
        self.most = -math.inf
        self.examples: dict[int, Example] = {}  # the latest of each bucket

    def record(self, value: float, count: int = 1, example: Example | None = None) -> None:
        self.add(count, value * count, value, value, example)

    def add(self, count: int, total: float, least: float, most: float, example: Example | None) -> None:
        """Values that all lie in one bucket."""
        bucket = bisect_left(self.bounds, most)
        self.counts[bucket] += count
        self.total += total
        self.least = min(self.least, least)
        self.most = max(self.most, most)
        if example is not None:
            self.examples[bucket] = example


def bucket_in_sql(column: str, bounds: Sequence[float]) -> str:
    cases = " ".join(f"WHEN {column} <= {bound}::DOUBLE THEN {number}" for number, bound in enumerate(bounds))
    return f"CASE {cases} ELSE {len(bounds)} END"
