"""Which stages changed between two selections."""

import math

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.words import seconds, times

_SMALLEST_CHANGE = 1.1
_SMALLEST_CHANGE_S = 0.001
_STANDARD_ERRORS = 3
_FEWEST = 3


def profile(frame: Frame) -> dict[str, Row]:
    rows = frame.need("children").rows(
        """SELECT name, count(*) AS count,
            median(duration_s) AS p50_s, quantile_cont(duration_s, 0.95) AS p95_s,
            avg(work_s) AS mean_s, stddev_samp(work_s) / sqrt(count(*)) AS error_s,
            count(*) FILTER (outcome = 'error') AS errors, bool_or(rollout IS NOT NULL) AS of_rollouts
        FROM timed WHERE end_s IS NOT NULL GROUP BY name"""
    )
    return {row["name"]: row for row in rows}


def compare(before: dict[str, Row], after: dict[str, Row]) -> Row:
    """Judged by mean self time, so that the spans around a slower stage are not named with it."""
    rows = [
        _compare(name, before.get(name), after.get(name)) for name in sorted(before.keys() | after.keys())
    ]
    rows.sort(
        key=lambda row: (
            row["change"] in ("same", "too few"),
            not row["of_rollouts"],
            -abs(row["difference_s"] or 0),
        )
    )
    findings = [
        f"{row['stage']} is {row['change']}: its own time went from {seconds(row['self_a_s'])} to "
        f"{seconds(row['self_b_s'])}" + (f" ({times(row['ratio'])})." if row["ratio"] else ".")
        for row in rows
        if row["change"] in ("slower", "faster")
    ]
    return {"findings": findings[:5] or ["No stage changed by more than its own noise."], "stages": rows}


def _compare(name: str, a: Row | None, b: Row | None) -> Row:
    row: Row = {
        "stage": name,
        "ratio": None,
        "difference_s": None,
        "of_rollouts": (a or b or {})["of_rollouts"],
    }
    for side, found in (("a", a or {}), ("b", b or {})):
        row |= {f"count_{side}": found.get("count", 0), f"errors_{side}": found.get("errors", 0)}
        row |= {
            f"{key}_{side}_s": found.get(source)
            for key, source in (("p50", "p50_s"), ("p95", "p95_s"), ("self", "mean_s"))
        }
    if a is None or b is None:
        return row | {"change": "new" if a is None else "gone"}
    difference_s = b["mean_s"] - a["mean_s"]
    row |= {"difference_s": difference_s, "ratio": b["mean_s"] / a["mean_s"] if a["mean_s"] else None}
    if min(a["count"], b["count"]) < _FEWEST:
        return row | {"change": "too few"}
    noise_s = _STANDARD_ERRORS * math.hypot(a["error_s"], b["error_s"])
    smallest_s = max((_SMALLEST_CHANGE - 1) * min(a["mean_s"], b["mean_s"]), _SMALLEST_CHANGE_S, noise_s)
    return row | {
        "change": "same" if abs(difference_s) <= smallest_s else "slower" if difference_s > 0 else "faster"
    }
