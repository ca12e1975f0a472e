"""What is open, and why."""

from otel_rl_trace.analysis.diagnoses import diagnose
from otel_rl_trace.analysis.diagnoses.open_work import WAITING, judged, verdict_on
from otel_rl_trace.analysis.model.rollouts import open_items
from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.analysis.results.phrases import seconds
from otel_rl_trace.analysis.results.stuck import OpenCounts, Stuck


def stuck(model: TraceModel, *, fail_after_s: float | None = None, limit: int | None = None) -> Stuck:
    """`limit` cuts only the list. The counts and the findings are of all that is open."""
    items = open_items(model)
    found = diagnose(model, "open")
    counts = OpenCounts(
        open=len(items),
        lost=sum(item.lost for item in items),
        overdue=sum(item.blamed and item.overdue for item in items),
        waiting=sum(verdict_on(item) is WAITING for item in items),
    )
    return Stuck(
        found.findings,
        found.diagnoses,
        run=model.liveness,
        counts=counts,
        failures=[] if fail_after_s is None else _failures(model, fail_after_s),
        stuck=[judged(item) for item in items[:limit]],
    )


def _failures(model: TraceModel, after_s: float) -> list[str]:
    failures = []
    blamed = [item for item in open_items(model) if item.blamed]
    if too_long := sum(item.idle_s >= after_s for item in blamed):
        failures.append(f"{too_long:,} stuck for {seconds(after_s)} or more")
    run = model.liveness
    # With no heartbeats, silence is only a sign while something is open.
    has_stopped = run.state == "silent" or (run.state == "unknown" and blamed)
    if has_stopped and run.silence_s >= after_s:
        failures.append(f"no data for {seconds(run.silence_s)}")
    return failures
