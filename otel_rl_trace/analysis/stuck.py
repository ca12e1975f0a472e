"""What is open, and why."""

from dataclasses import asdict

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.words import counted, place, seconds

_DEATHS = {
    "earlier launch": "The job has been launched again since.",
    "restarted": "Its actor has since restarted in a new process.",
    "closed": "Its process closed the trace with this span open.",
    "reported": "Ray told the caller that its process died.",
    "gone": "Its process no longer exists.",
}


def stuck(frame: Frame, *, fail_after_s: float | None = None, limit: int | None = None) -> Row:
    db, liveness = frame.need("stuck"), frame.liveness
    rows = db.rows(
        """SELECT subject AS kind, rollout, attr(attrs, 'rl.refit.version') AS version,
            coalesce(worker_rank, number(attrs, 'rl.refit.rank')::BIGINT) AS rank, train_step, name AS stage,
            age_s, idle_s, usual_s, age_s / nullif(usual_s, 0) AS times_usual, actor, host, pid,
            verdict, overdue, blamed, lost, retried, left_behind,
            waits_for, queued_for, after_stage, blocked_s, blocked_at,
            hex_trace(trace) AS trace_id, life, now_s - heard_s AS unheard_s
        FROM stuck ORDER BY blamed DESC, overdue DESC, idle_s DESC, rollout LIMIT $limit""",
        limit=limit,
    )
    for row in rows:
        row["what"], row["certain"] = _what(row), row["life"] not in ("unknown", "late", "silent")
        row["evidence"] = _evidence(row)
    counts = db.row(
        """SELECT count(*) AS open, count(*) FILTER (lost) AS lost,
            count(*) FILTER (blamed AND overdue) AS overdue,
            count(*) FILTER (verdict = 'waiting for its group') AS waiting,
            count(*) FILTER (blamed AND idle_s >= $after_s) AS too_long, count(*) FILTER (blamed) AS blamed
        FROM stuck""",
        after_s=fail_after_s,
    )
    too_long, blamed = counts.pop("too_long"), counts.pop("blamed")
    failures = []
    if fail_after_s is not None:
        if too_long:
            failures.append(f"{too_long:,} stuck for {seconds(fail_after_s)} or more")
        # With no heartbeats, silence is only a sign while something is open.
        stopped = liveness.state == "silent" or (liveness.state == "unknown" and blamed)
        if stopped and liveness.silence_s >= fail_after_s:
            failures.append(f"no data for {seconds(liveness.silence_s)}")
    run = asdict(liveness) | {"description": liveness.describe()}
    return {"run": run, "counts": counts, "failures": failures, "stuck": rows}


def open_by_stage(frame: Frame) -> list[Row]:
    """How many sit in each stage."""
    return frame.need("stuck").rows(
        """SELECT name AS stage, count(*) AS count, max(age_s) AS oldest_s, any_value(usual_s) AS usual_s
        FROM stuck WHERE NOT lost GROUP BY name ORDER BY count DESC, name LIMIT 30"""
    )


def stuck_findings(result: Row) -> list[str]:
    """The culprits, with those alike in one sentence."""
    alike: dict[tuple[object, ...], list[Row]] = {}
    for row in result["stuck"]:
        if row["blamed"] and row["overdue"]:
            shared_cause = row["verdict"] in ("process dead", "event loop blocked")
            key = (row["host"], row["pid"]) if shared_cause else (row["stage"],)
            alike.setdefault((row["verdict"], *key), []).append(row)
    sentences = []
    for first, *others in list(alike.values())[:3]:
        usual = "" if first["usual_s"] is None else f" (usually {seconds(first['usual_s'])})"
        where = f" on {at}" if (at := place(first)) else ""
        more = f" So {'is' if len(others) == 1 else 'are'} {counted(len(others), 'other')}." if others else ""
        sentences.append(
            f"{first['what'][0].upper()}{first['what'][1:]} has been in {first['stage']} for "
            f"{seconds(first['age_s'])}{usual}{where}: {first['verdict']}.{more} {first['evidence']}"
        )
    return sentences


def _what(row: Row) -> str:
    if row["kind"] == "refit":
        return f"refit {row['version']}" + ("" if row["rank"] is None else f" rank {row['rank']}")
    return f"step {row['train_step']}" if row["kind"] == "step" else f"rollout {row['rollout']}"


def _evidence(row: Row) -> str:
    life = row["life"]
    if row["lost"]:
        why = _DEATHS.get(life) or (
            f"No heartbeat for {seconds(row['unheard_s'])}; the files cannot tell a dead process from one "
            "that is frozen holding the GIL or cannot write."
        )
        if row["retried"]:
            return f"{why} It was retried."
        return f"{why} The run went on without it." if row["left_behind"] else why
    if row["blocked_s"] is not None:
        at = f", at {' < '.join(row['blocked_at'][:3])}" if row["blocked_at"] else ""
        return f"Its event loop has not turned for {seconds(row['blocked_s'])}{at}."
    if row["waits_for"] is not None:
        return f"Its own work is done; it waits for {row['waits_for']}."
    said = []
    if row["queued_for"] is not None:
        said.append(
            f"Its call to {row['queued_for']} has not begun: it is waiting in a Ray queue, or for its actor."
        )
    elif row["after_stage"] is not None:
        said.append(
            f"Nothing has been traced inside it since {row['after_stage']} ended {seconds(row['idle_s'])} "
            f"before."
        )
    if life == "unknown":
        said.append("With no heartbeats, the files cannot tell slow from dead.")
    elif life == "late":
        said.append(
            f"Its heartbeat is late ({seconds(row['unheard_s'])}); it is too soon to tell slow from dead."
        )
    else:
        said.append("Its process sends heartbeats.")
    if row["usual_s"] is None:
        said.append("Too few spans of this stage have ended to say what is usual.")
    return " ".join(said)
