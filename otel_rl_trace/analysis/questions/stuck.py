"""What is open, and why."""

from otel_rl_trace.analysis.diagnoses import diagnose
from otel_rl_trace.analysis.diagnoses.hangs import Hangs, hangs
from otel_rl_trace.analysis.diagnoses.hangs.verdicts import WAITING, verdict_on
from otel_rl_trace.analysis.diagnoses.open_work import judged
from otel_rl_trace.analysis.results.phrases import seconds
from otel_rl_trace.analysis.results.stuck import OpenCounts, OpenItem, Stuck
from otel_rl_trace.analysis.tables.open_items import open_items
from otel_rl_trace.analysis.tables.trace_model import TraceModel


def stuck(model: TraceModel, *, fail_after_s: float | None = None, limit: int | None = None) -> Stuck:
    """`limit` cuts only the list. The counts and the findings are of all that is open."""
    found = hangs(model)
    items = [item for item in open_items(model) if not item.explained or item.span_id in found.blame]
    items.sort(key=lambda item: _place_in_list(found, item))
    diagnosed = diagnose(model, "open")
    holding_up = [each for each in found.causes if each.severity != "info" and each.stalled_s is not None]
    counts = OpenCounts(
        open=len(items),
        lost=sum(item.lost for item in items),
        overdue=sum(len(cause.own) or 1 for cause in holding_up),
        waiting=sum(verdict_on(item) is WAITING or _is_victim(found, item) for item in items),
    )
    failures = []
    if fail_after_s is not None:
        blamed = [item for item in items if item.blamed and not _is_victim(found, item)]
        too_long = sum(item.idle_s >= fail_after_s for item in blamed)
        # A cause may be busy, or have nothing open.
        too_long += sum(
            (cause.stalled_s or 0) >= fail_after_s and all(item.idle_s < fail_after_s for item in cause.own)
            for cause in holding_up
        )
        failures = _failures(model, fail_after_s, too_long, bool(blamed))
    return Stuck(
        diagnosed.findings,
        diagnosed.diagnoses,
        run=model.liveness,
        counts=counts,
        failures=failures,
        stuck=[judged(model, item) for item in items[:limit]],
    )


def _is_victim(found: Hangs, item: OpenItem) -> bool:
    return item.span_id in found.blame and found.blame[item.span_id].path is not None


def _place_in_list(found: Hangs, item: OpenItem) -> tuple[bool, bool]:
    """What a warning blames, then what else could hold the run up, then what only waits."""
    if not item.blamed or _is_victim(found, item):
        return True, True
    return False, item.span_id not in found.blame or found.blame[item.span_id].cause.severity == "info"


def _failures(model: TraceModel, after_s: float, too_long: int, has_work: bool) -> list[str]:
    failures = []
    if too_long:
        failures.append(f"{too_long:,} stuck for {seconds(after_s)} or more")
    run = model.liveness
    # With no heartbeats, silence is only a sign while something is open.
    has_stopped = (run.state == "silent" and not run.too_soon) or (run.state == "unknown" and has_work)
    if has_stopped and run.silence_s >= after_s:
        failures.append(f"no data for {seconds(run.silence_s)}")
    return failures
