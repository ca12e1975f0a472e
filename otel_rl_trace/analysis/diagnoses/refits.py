"""Refits that are slow or fail."""

from collections.abc import Iterator

from otel_rl_trace.analysis.model.refits import versions
from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, labelled, percent, process_name, seconds, times
from otel_rl_trace.analysis.results.refits import RefitVersion

_STANDS_OUT = 1.5
_BEYOND_CHANCE = 3
_WORTH_SAYING_S = 0.1


def slow_rank(model: TraceModel) -> Iterator[Finding]:
    """The rank that the others waited for longest."""
    slow = [version for version in versions(model) if _wait_for_slowest_s(version)]
    if not slow:
        return
    worst = max(slow, key=_wait_for_slowest_s)
    its_versions = [version for version in slow if _slowest_of(version) == _slowest_of(worst)]
    took_s = worst.slowest_s or 0
    text = f"Refit {worst.version} waited for {labelled('rank', worst.slowest_rank) or 'one process'}"
    if process := process_name(None, worst.slowest_host, worst.slowest_pid):
        text += f" ({process})"
    text += f": {seconds(took_s)}"
    if worst.others_p50_s:
        text += f", {times(took_s / worst.others_p50_s)} the others"
    if worst.slowest_stage:
        text += f", with {seconds(worst.slowest_stage_s or 0)} in {worst.slowest_stage}"
    text += "."
    if len(its_versions) > 1:
        text += f" It was the slow one in {len(its_versions)} versions."
    # Among many ranks, some rank stands out in some version by chance.
    is_far_behind = took_s >= _BEYOND_CHANCE * (worst.others_p50_s or 0)
    compared = sum(version.backend == worst.backend for version in versions(model))
    is_usual = len(its_versions) > max(compared / 2, 1)
    yield Finding(
        code="slow_refit_rank",
        severity="warning" if is_far_behind or is_usual else "info",
        text=text,
        advice="Compare its stages with another rank's. For wire_transfer, check its host's network link.",
        seconds=sum(map(_wait_for_slowest_s, its_versions)),
        evidence={"worst": worst, "versions": len(its_versions)},
        culprits=[
            Culprit(
                stage=worst.slowest_stage,
                rank=worst.slowest_rank,
                host=worst.slowest_host,
                pid=worst.slowest_pid,
                version=worst.version,
            )
        ],
    )


def long_drain(model: TraceModel) -> Iterator[Finding]:
    """Refits that wait longer for the requests in flight than for the weights."""
    drained = [version for version in versions(model) if version.slowest_s and "drain" in version.phases]
    drain_s = sum(version.phases["drain"] for version in drained)
    transfer_s = sum(version.slowest_s or 0 for version in drained)
    if drain_s <= max(transfer_s, _WORTH_SAYING_S * len(drained)):
        return
    share = drain_s / (drain_s + transfer_s)
    yield Finding(
        code="long_drain",
        severity="info",
        text=f"Draining requests takes {percent(share)} of the time of a refit, more than the transfer.",
        advice="Abort the requests in flight and resume them after the refit, instead of waiting for them.",
        seconds=drain_s,
        evidence={"share": share, "transfer_s": transfer_s, "versions": len(drained)},
        culprits=[Culprit(stage="refit.drain")],
    )


def failed_cycles(model: TraceModel) -> Iterator[Finding]:
    """Cycles that ended in an error. The first is the culprit, since one rank's failure fails the rest."""
    failed = sum(version.failed for version in versions(model))
    if not failed:
        return
    first = model.need("refits").fetch(
        Culprit,
        """SELECT rank, host, pid, train_step AS step, version FROM cycles
        WHERE outcome IN ('error', 'cancelled') ORDER BY outcome = 'cancelled', end_s LIMIT 1""",
    )
    yield Finding(
        code="refit_failed",
        severity="warning",
        text=f"{count_of(failed, 'refit cycle')} failed.",
        advice="Read the log of the rank that failed first. Until a retry succeeds it serves old weights.",
        evidence={"failed": failed},
        culprits=first,
    )


def _wait_for_slowest_s(version: RefitVersion) -> float:
    """How long the others waited for the slowest rank, or 0 if it does not stand out."""
    if version.slowest_s is None or version.others_p50_s is None:
        return 0
    least_s = max(_STANDS_OUT * version.others_p50_s, version.others_p50_s + _WORTH_SAYING_S)
    return version.slowest_s - version.others_p50_s if version.slowest_s >= least_s else 0


def _slowest_of(version: RefitVersion) -> tuple[object, ...]:
    return version.backend, version.slowest_rank, version.slowest_host, version.slowest_pid
