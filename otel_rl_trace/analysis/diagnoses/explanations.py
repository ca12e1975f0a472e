"""Reasons for which a finding only follows from another trouble, so that one fault gives one warning."""

from collections.abc import Callable

from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.cascades import all_follow_a_crash
from otel_rl_trace.analysis.tables.trace_model import TraceModel

# Takes a finding and all the warnings of the same answer, and says whether the finding is explained.
Explanation = Callable[[TraceModel, Finding, list[Finding]], bool]


def any_of(*codes: str) -> Explanation:
    """There is a warning with one of these codes."""
    return lambda model, finding, warnings: any(each.code in codes for each in warnings)


def same_stage(*codes: str) -> Explanation:
    """A warning with one of these codes blames the same stage."""

    def explains(model: TraceModel, finding: Finding, warnings: list[Finding]) -> bool:
        blamed = {culprit.stage for each in warnings if each.code in codes for culprit in each.culprits}
        return any(culprit.stage in blamed for culprit in finding.culprits)

    return explains


def a_crash(model: TraceModel, finding: Finding, warnings: list[Finding]) -> bool:
    """Little failed before a crash, so the finding only counts what the crash brought down."""
    return all_follow_a_crash(model)


def a_failing_stage(model: TraceModel, finding: Finding, warnings: list[Finding]) -> bool:
    """A stage that keeps failing explains failed rollouts, but not lost ones."""
    return not finding.evidence["lost"] and any(each.code == "errors_began" for each in warnings)


def garbage_collection(model: TraceModel, finding: Finding, warnings: list[Finding]) -> bool:
    """Collections during weight syncs are most of what those cost."""
    paused_s = sum(each.seconds or 0 for each in warnings if each.evidence.get("in_weight_syncs"))
    return paused_s > thresholds.MOSTLY * (finding.seconds or 0)
