"""The whole run on one page, opening with what matters."""

from otel_rl_trace.analysis.diagnoses import BEYOND_WHAT_IS_OPEN, diagnose
from otel_rl_trace.analysis.graph.budget import run_budget
from otel_rl_trace.analysis.questions.coverage import coverage
from otel_rl_trace.analysis.results.report import Report, RunLaunches
from otel_rl_trace.analysis.tables import jobs, rollouts, stages
from otel_rl_trace.analysis.tables.engine_load import engine_loads
from otel_rl_trace.analysis.tables.gpus import gpu_loads, phase_memory
from otel_rl_trace.analysis.tables.health import health
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.analysis.tables.waste import waste


def report(model: TraceModel, gpus: float | None = None) -> Report:
    budget = run_budget(model, gpus)
    found = diagnose(model, "open", *BEYOND_WHAT_IS_OPEN)
    for finding in found.diagnoses:
        finding.gpu_hours = budget.gpu_hours_of(finding.seconds)
    totals = rollouts.totals(model)
    trace_health = health(model)
    (extent,) = model.db.dicts(
        """SELECT count(*) AS events, count(rollout) AS rollout_events,
            min(at_s) AS start_s, max(at_s) AS end_s,
            min(train_step) AS first_step, max(train_step) AS last_step
        FROM selected_events""",
    )
    runs = model.db.fetch(
        RunLaunches,
        """SELECT run, count(DISTINCT launch) AS launches FROM selected_writers WHERE run IS NOT NULL
        GROUP BY run ORDER BY min(first_s)""",
    )
    staleness = rollouts.staleness(model)
    checked, not_checked = coverage(
        model, has_heartbeats=trace_health.has_heartbeats, has_staleness=bool(staleness)
    )
    return Report(
        findings=found.findings,
        diagnoses=found.diagnoses,
        **extent,
        rollouts=sum(totals.values()),
        skipped_lines=trace_health.skipped_lines,
        runs=runs,
        run=model.liveness,
        totals=totals,
        stages=stages.stages(model),
        errors=stages.errors(model),
        workers=stages.slowest_workers(model),
        staleness=staleness,
        health=trace_health,
        trials=jobs.trials(model),
        train_attempts=jobs.train_attempts(model),
        budget=budget,
        waste=waste(model),
        engines=list(engine_loads(model).values()),
        gpus=gpu_loads(model),
        gpu_memory=phase_memory(model),
        checked=checked,
        not_checked=not_checked,
    )
