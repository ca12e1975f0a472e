"""A critical path: for each moment of a step, the one span that was being waited for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from otel_rl_trace.analysis.results.steps import PathPiece

_UNTRACED = "(untraced)"


class PathSpan(NamedTuple):
    """A span that a path may run through."""

    span: int
    parent: int | None
    name: str
    subject: str | None
    rollout: str | None
    group: str | None
    start_s: float
    end_s: float  # infinite while it is open


def depths(parents: Mapping[int, int | None]) -> dict[int | None, int]:
    """How many ancestors each span has among these, given the parent of each."""
    found: dict[int | None, int] = {}
    for start in parents:
        chain: dict[int, None] = {}
        span: int | None = start
        # Damaged ids may form a ring.
        while span is not None and span in parents and span not in found and span not in chain:
            chain[span] = None
            span = parents[span]
        for depth, member in enumerate(reversed(chain), found.get(span, -1) + 1):
            found[member] = depth
    return found


def critical_path(spans: list[PathSpan], start_s: float, end_s: float) -> list[PathPiece]:
    """Pieces that fill the time. A rollout's span comes before a refit's, and that before a step's phase.

    Among those the deepest counts, and of two side by side the one that ends last.
    """
    depth = depths({span.span: span.parent for span in spans})

    def precedence(span: PathSpan) -> tuple[bool, bool, int, float]:
        return span.rollout is not None, span.subject == "refit", depth[span.span], span.end_s

    nothing = PathSpan(0, None, _UNTRACED, None, None, None, start_s, math.inf)
    edges = {at for span in spans for at in (span.start_s, span.end_s) if start_s < at < end_s}
    coming = sorted(spans, key=lambda span: -span.start_s)
    running: list[PathSpan] = []
    path: list[PathPiece] = []
    for begin, end in pairwise(sorted({start_s, end_s, *edges})):
        while coming and coming[-1].start_s <= begin:
            running.append(coming.pop())
        running = [span for span in running if span.end_s > begin]
        awaited = max(running, key=precedence, default=nothing)
        if path and (path[-1].stage, path[-1].rollout) == (awaited.name, awaited.rollout):
            path[-1].end_s = end
        else:
            path.append(PathPiece(awaited.name, begin, end, awaited.rollout))
    return path


def time_by_stage(pieces: Iterable[PathPiece]) -> dict[str, float]:
    found: dict[str, float] = defaultdict(float)
    for piece in pieces:
        found[piece.stage] += piece.end_s - piece.start_s
    return dict(found)
