"""A critical path: for each moment of a step, the one span that was being waited for."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from otel_rl_trace.analysis.database import Row

UNTRACED = "(untraced)"
_NEVER = float("inf")


def depths(spans: list[Row]) -> dict[int, int]:
    """How many ancestors each span has among `spans`."""
    parents = {span["span"]: span["parent"] for span in spans}
    found: dict[int, int] = {}
    for span in parents:
        chain: dict[int, None] = {}
        while span in parents and span not in found and span not in chain:  # damaged ids may form a ring
            chain[span] = None
            span = parents[span]
        for depth, member in enumerate(reversed(chain), found.get(span, -1) + 1):
            found[member] = depth
    return found


def critical_path(spans: list[Row], start_s: float, end_s: float) -> list[Row]:
    """Pieces that fill the time. A rollout's span comes before a refit's, and that before a step's phase.

    Among those the deepest counts, and of two side by side the one that ends last.
    """
    depth = depths(spans)

    def rank(span: Row) -> tuple[bool, bool, int, float]:
        return (
            span["rollout"] is not None,
            span["subject"] == "refit",
            depth[span["span"]],
            span["end_s"] or _NEVER,
        )

    edges = {at for span in spans for at in (span["start_s"], span["end_s"]) if at and start_s < at < end_s}
    coming = sorted(spans, key=lambda span: -span["start_s"])
    running: list[Row] = []
    path: list[Row] = []
    for begin, end in pairwise(sorted({start_s, end_s, *edges})):
        while coming and coming[-1]["start_s"] <= begin:
            running.append(coming.pop())
        running = [span for span in running if (span["end_s"] or _NEVER) > begin]
        chosen = max(running, key=rank, default={"name": UNTRACED, "rollout": None})
        if path and (path[-1]["stage"], path[-1]["rollout"]) == (chosen["name"], chosen["rollout"]):
            path[-1]["end_s"] = end
        else:
            path.append(
                {"stage": chosen["name"], "start_s": begin, "end_s": end, "rollout": chosen["rollout"]}
            )
    return path


def totals(pieces: Iterable[Row]) -> dict[str, float]:
    found: dict[str, float] = defaultdict(float)
    for piece in pieces:
        found[piece["stage"]] += piece["end_s"] - piece["start_s"]
    return dict(found)
