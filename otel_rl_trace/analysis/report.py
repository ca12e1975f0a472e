"""The whole run on one page, opening with what matters."""

from otel_rl_trace.analysis import jobs, stages
from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.health import health
from otel_rl_trace.analysis.refits import refit_findings, versions
from otel_rl_trace.analysis.stuck import stuck, stuck_findings
from otel_rl_trace.analysis.words import brief, counted, percent, place, seconds, times

STATES = ("completed", "failed", "aborted", "cancelled", "running", "lost")
_SKEWED = 1.5
_LONG_TAIL = 3.0


def totals(frame: Frame, step: int | None = None) -> dict[str, int]:
    found = frame.need("stuck", "rollouts").execute(
        "SELECT state, count(*) FROM rollouts WHERE $step IS NULL OR train_step = $step GROUP BY state",
        step=step,
    )
    return dict.fromkeys(STATES, 0) | dict(found.fetchall())


def report(frame: Frame) -> Row:
    db, by_state, trace_health = frame.db, totals(frame), health(frame)
    open_now = stuck(frame, limit=500)
    result = {
        **db.row(
            """SELECT count(*) AS events, count(rollout) AS rollout_events,
                min(at_s) AS start_s, max(at_s) AS end_s,
                min(train_step) AS first_step, max(train_step) AS last_step
            FROM chosen_events"""
        ),
        "rollouts": sum(by_state.values()),
        "skipped_lines": trace_health["skipped_lines"],
        "runs": db.rows(
            """SELECT run, count(DISTINCT launch) AS launches FROM chosen_writers WHERE run IS NOT NULL
            GROUP BY run ORDER BY min(first_s)"""
        ),
        "run": open_now["run"],
        "totals": by_state,
        "stages": stages.stage_table(frame),
        "errors": stages.errors(frame),
        "workers": stages.worker_skew(frame),
        "staleness": db.rows(
            """SELECT staleness, count(*) AS rollouts FROM rollouts WHERE staleness IS NOT NULL
            GROUP BY staleness ORDER BY staleness LIMIT 100"""
        ),
        "health": trace_health,
        **jobs.overview(frame),
    }
    findings = (
        stuck_findings(open_now)
        + jobs.job_findings(result)
        + work_findings(result)
        + refit_findings(versions(frame))
    )
    return {"findings": findings} | result


def work_findings(result: Row) -> list[str]:
    """From a result with `errors`, `stages`, `workers` and perhaps `totals`."""
    found, by_state = [], result.get("totals") or dict.fromkeys(STATES, 0)
    if unfinished := [
        f"{by_state[state]:,} {state}"
        for state in ("failed", "cancelled", "aborted", "lost")
        if by_state[state]
    ]:
        found.append(f"Of {counted(sum(by_state.values()), 'rollout')}: {', '.join(unfinished)}.")
    for error in result["errors"][:1]:
        if error["outcome"] == "error":
            found.append(
                f"The commonest error is in {error['stage']} ({counted(error['count'], 'time')}): "
                f"{brief(error['message'])}"
            )
    # Spans over a list are mostly siblings waiting, which is not work.
    work = [stage for stage in result["stages"] if stage["subject"] == "rollout" and stage["work_s"]]
    if work:
        top, all_s = max(work, key=lambda stage: stage["work_s"]), sum(stage["work_s"] for stage in work)
        tail = top["max_s"] / top["p50_s"] if top["p50_s"] else 0
        found.append(
            f"{top['stage']} takes {percent(top['work_s'] / all_s)} of the rollouts' own time"
            + (
                f"; its slowest took {seconds(top['max_s'])}, {times(tail)} its median."
                if tail >= _LONG_TAIL
                else "."
            )
        )
        heavy = {stage["stage"]: stage["work_s"] for stage in work if stage["work_s"] >= 0.1 * all_s}
        skewed = [
            row for row in result["workers"] if row["stage"] in heavy and (row["ratio"] or 0) >= _SKEWED
        ]
        for row in skewed[:1]:
            who = " on ".join(
                filter(None, ["" if row["rank"] is None else f"rank {row['rank']}", place(row)])
            )
            found.append(
                f"{row['stage']} is {times(row['ratio'])} slower on {who or 'one worker'} than on the others."
            )
    return found
