"""What a diagnosis returns."""

from collections.abc import Iterable
from typing import Literal, get_args

from msgspec import Struct

Severity = Literal["critical", "warning", "info"]
Impact = Literal["run", "time", "none"]
MOST_SHOWN = 12  # on a terminal or a page
MOST_NAMED = 20  # culprits or victims in one finding


class Culprit(Struct, kw_only=True, omit_defaults=True):
    """Where a cause lies, by whichever of these apply. Never something that only suffers from it."""

    rollout: str | None = None  # the rollout's id, as `show` takes it
    stage: str | None = None  # the name of the span that is at fault
    rank: int | None = None  # the rank of the worker or the process
    host: str | None = None  # the name of its machine
    pid: int | None = None  # its process id on that machine
    step: int | None = None  # the train step that is at fault, or at which the trouble began
    version: str | None = None  # the version of the weights
    task: str | None = None  # the dataset or environment
    engine: str | None = None  # the inference engine's address


class Finding(Struct, kw_only=True):
    """One thing that a diagnosis found."""

    code: str  # the kind of finding, as listed in [the codes](diagnoses.md)
    severity: Severity  # a warning is worth fixing, as is what is critical; info needs no fix
    text: str  # what happened, for people; its wording can change between releases
    advice: str  # what to do about it
    # the wall time that it cost; for something that is open, how long it has stood still
    seconds: float | None = None
    # the figures behind it, by its code. `victims` lists up to 20 that only suffer from it
    evidence: dict[str, object] = {}
    culprits: list[Culprit] = []  # up to 20 causes, each with only the keys that apply
    gpu_hours: float | None = None  # that time on all GPUs, in a report that knows their number
    # `run` if it ends the run or spoils what it learns, `time` if it only costs time, `none` if it is
    # context. Findings are in this order, and those that cost time by `seconds`
    impact: Impact = "time"
    since_s: float | None = None  # when it began; null if it is of the whole run
    until_s: float | None = None  # when it ended; null if it goes on, or is of the whole run


class Diagnosed(Struct):
    """How an answer opens: with plain sentences, and with the findings as data, most important first."""

    findings: list[str]  # the sentences of the main diagnoses alone
    diagnoses: list[Finding]  # all that was found, the most important first


def by_importance(findings: Iterable[Finding]) -> list[Finding]:
    """What ends or ruins the run, the most severe first. Then the rest by cost, with context last."""

    def place(finding: Finding) -> tuple[int, bool, float, int]:
        cost_s = 0 if finding.impact == "run" else finding.seconds or 0
        is_vague = finding.impact == "none" and not (finding.culprits and finding.seconds)
        severity = get_args(Severity).index(finding.severity)
        return get_args(Impact).index(finding.impact), is_vague, -cost_s, severity

    return sorted(findings, key=place)
