"""A process that stands still as a whole: to collect garbage, or for want of a core."""

from collections.abc import Iterator

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs.wording import capitalised, described
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, seconds
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped, wall_s
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.moments import over_since_s
from otel_rl_trace.analysis.tables.pauses import Pause, pauses
from otel_rl_trace.analysis.tables.trace_model import TraceModel

GC_PAUSES = declare(
    "gc_pauses",
    "slow",
    meaning="Python's garbage collection paused a whole process, which costs 5% of the run or more. A single "
    "collection is only info.",
    example="Trainer (node1, pid 1000) paused 10 times for Python's garbage collection (generation 2), up to "
    "3.00 s at a time.",
    advice="Call gc.freeze() after loading, keep fewer long lists, or call gc.collect() between steps.",
)
CPU_THROTTLED = declare(
    "cpu_throttled",
    "slow",
    meaning="A process was held back by the CPU limit of its container, which costs 25% of the run and 2 s.",
    example="Trainer (node1, pid 1000) was held back for 80.0 s by the CPU limit of its container (cgroup).",
    advice="Raise its container's CPU limit, or give it fewer threads, as with OMP_NUM_THREADS.",
)
CPU_STARVED = declare(
    "cpu_starved",
    "slow",
    meaning="A process waited for a free core, which costs 25% of the run and 2 s. It is only info unless it "
    "costs most of the run.",
    example="Trainer (node1, pid 1000) waited 90.0 s for a free core.",
    advice="Run fewer processes or threads on that host, or give this one cores of its own.",
)

# The innermost spans that a pause met, and how much of it they show against those that met none.
_DELAYS = """
WITH spans AS MATERIALIZED (
    SELECT span, coalesce("within", parent) AS parent, name, subject, writer, start_s, end_s, duration_s,
        span NOT IN (SELECT coalesce("within", parent) FROM selected_spans WHERE parent NOT NULL) AS is_leaf
    FROM selected_spans WHERE duration_s NOT NULL AND list_contains($writers::VARCHAR[], writer)
        AND (subject IS DISTINCT FROM 'step' OR parent NOT NULL OR name <> 'train.step')
), touched AS MATERIALIZED (
    SELECT s.*, p.start_s AS pause, (least(s.end_s, p.end_s) - greatest(s.start_s, p.start_s)) * share AS by_s
    FROM spans s JOIN (FROM pauses WHERE kind = $kind) p
        ON s.writer = p.writer AND s.start_s < p.end_s AND s.end_s > p.start_s
), met AS MATERIALIZED (
    -- A collection may fall between the spans inside one. A lack of cores is not placed so exactly.
    SELECT span, name, subject, duration_s, sum(by_s) AS by_s FROM touched
    WHERE is_leaf OR $kind = 'gc' AND (span, pause) NOT IN (
        SELECT (parent, pause) FROM touched WHERE parent NOT NULL)
    GROUP BY ALL
), spared AS (
    SELECT name, median(duration_s) AS usual_s FROM spans ANTI JOIN touched USING (span) GROUP BY name
)
SELECT span, least(by_s, greatest(duration_s - coalesce(usual_s, 0), 0)),
    coalesce(subject = 'refit' OR role_of(name, NULL) = 'weight_sync', false)
FROM met LEFT JOIN spared USING (name)"""

_CODES = {"gc": GC_PAUSES, "throttled": CPU_THROTTLED, "starved": CPU_STARVED}


def paused_processes(model: TraceModel) -> Iterator[Finding]:
    run_s = wall_s(model) if pauses(model) else 0
    for kind, its in grouped(pauses(model), lambda pause: pause.kind).items():
        # Any busy host keeps a process waiting now and then.
        least_share = thresholds.NOTABLE_RUN_SHARE if kind == "gc" else thresholds.WASTEFUL_SHARE
        least_s = max(least_share * run_s, thresholds.MIN_WAIT_S if kind == "gc" else thresholds.WASTEFUL_S)
        by_writer = sorted(grouped(its, lambda pause: pause.writer).values(), key=_total_s, reverse=True)
        if _total_s(its) < least_s:
            continue
        worst = [each for each in by_writer if _total_s(each) >= _total_s(by_writer[0]) / 2]
        writers = [each[0].writer for each in worst]
        delays = model.db.tuples(_DELAYS, writers=writers, kind=kind)
        cost_s = saved_s(model, {span: by_s for span, by_s, _ in delays})
        if cost_s < least_s:
            continue
        finding = _finding(model, kind, worst, cost_s, run_s)
        in_syncs_s = sum(by_s for _, by_s, is_sync in delays if is_sync)
        if kind == "gc" and in_syncs_s >= thresholds.NEARLY_ALL * sum(by_s for _, by_s, _ in delays):
            finding.text += " That was during weight syncs."
            finding.advice = (
                "Take any gc.collect() out of the weight sync, or call gc.freeze() after loading."
            )
            finding.evidence["in_weight_syncs"] = True
        yield finding


def _total_s(its: list[Pause]) -> float:
    return sum((pause.end_s - pause.start_s) * pause.share for pause in its)


def _finding(model: TraceModel, kind: str, worst: list[list[Pause]], cost_s: float, run_s: float) -> Finding:
    its = worst[0]
    paused = [processes(model)[each[0].writer] for each in worst]
    longest = max(its, key=lambda pause: pause.end_s - pause.start_s)
    what = {
        "gc": f"paused {count_of(len(its), 'time')} for Python's garbage collection (generation "
        f"{longest.generation}), up to {seconds(longest.end_s - longest.start_s)} at a time",
        "throttled": f"was held back for {seconds(_total_s(its))} by the CPU limit of its container (cgroup)",
        "starved": f"waited {seconds(_total_s(its))} for a free core",
    }[kind]
    text = f"{capitalised(described(paused[0]))} {what}."
    if len(paused) > 1:
        text += f" The same goes for {count_of(len(paused) - 1, 'other process', 'other processes')}."
    stretches = [(pause.start_s, pause.end_s) for each in worst for pause in each]
    is_warning = len(its) > 1 if kind == "gc" else kind == "throttled" or cost_s >= thresholds.MOSTLY * run_s
    return Finding(
        code=_CODES[kind].name,
        severity="warning" if is_warning else "info",
        text=text,
        advice=_CODES[kind].advice,
        seconds=cost_s,
        evidence={"paused_s": _total_s(its), "processes": len(paused)},
        culprits=[Culprit(rank=each.rank, host=each.host, pid=each.pid) for each in paused[:MOST_NAMED]],
        since_s=min(start_s for start_s, _ in stretches),
        # A lack of cores is known only up to the last heartbeat.
        until_s=over_since_s(model, stretches) if kind == "gc" else None,
    )
