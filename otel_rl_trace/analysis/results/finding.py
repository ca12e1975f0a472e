"""What a diagnosis returns."""

from collections.abc import Iterable
from typing import Literal, get_args

from msgspec import Struct

Severity = Literal["critical", "warning", "info"]
# "run": it ends the run or spoils what it learns. "time": it only costs time. "none": it is for context.
Impact = Literal["run", "time", "none"]
MOST_SHOWN = 12  # on a terminal or a page
MOST_NAMED = 20  # culprits or victims in one finding


class Culprit(Struct, kw_only=True, omit_defaults=True):
    """Where a cause lies, by whichever of these apply. Never something that only suffers from it."""

    rollout: str | None = None
    stage: str | None = None
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    step: int | None = None
    version: str | None = None
    task: str | None = None
    engine: str | None = None  # its address


class Finding(Struct, kw_only=True):
    """One thing that a diagnosis found."""

    code: str
    severity: Severity
    text: str
    advice: str
    seconds: float | None = None  # the wall time that it cost
    evidence: dict[str, object] = {}
    culprits: list[Culprit] = []
    gpu_hours: float | None = None  # of that time, in a report that knows the number of GPUs
    impact: Impact = "time"  # findings are in this order, and those that cost time by `seconds`
    since_s: float | None = None  # when it began; null if it is of the whole run
    until_s: float | None = None  # when it ended; null if it goes on, or is of the whole run


class Diagnosed(Struct):
    """How an answer opens: with plain sentences, and with the findings as data, most important first."""

    findings: list[str]
    diagnoses: list[Finding]


def by_importance(findings: Iterable[Finding]) -> list[Finding]:
    """What ends or ruins the run, the most severe first. Then the rest by cost, with context last."""

    def place(finding: Finding) -> tuple[int, bool, float, int]:
        cost_s = 0 if finding.impact == "run" else finding.seconds or 0
        is_vague = finding.impact == "none" and not (finding.culprits and finding.seconds)
        severity = get_args(Severity).index(finding.severity)
        return get_args(Impact).index(finding.impact), is_vague, -cost_s, severity

    return sorted(findings, key=place)
