"""Tune trials and Train attempts."""

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.words import brief


def overview(frame: Frame, limit: int = 1000) -> Row:
    trials = frame.db.rows(
        """SELECT trial, coalesce(attr(attrs, 'rl.trial.name'), trial) AS name,
            coalesce(attr(attrs, 'rl.trial.status'), 'RUNNING') AS status, duration_s, error,
            coalesce(results, 0) AS results, coalesce(checkpoints, 0) AS checkpoints,
            coalesce(pauses, 0) AS pauses, coalesce(retries, 0) AS retries
        FROM chosen s LEFT JOIN (
            SELECT parent, count(*) FILTER (name = 'tune.result') AS results,
                count(*) FILTER (name = 'tune.checkpoint') AS checkpoints,
                count(*) FILTER (name = 'tune.pause') AS pauses,
                count(*) FILTER (name = 'tune.retry') AS retries
            FROM chosen_events WHERE subject = 'trial' GROUP BY parent
        ) e ON e.parent = s.span
        WHERE subject = 'trial' AND s.name = 'tune.trial' ORDER BY start_s LIMIT $limit""",
        limit=limit,
    )
    attempts = frame.db.rows(
        """SELECT attr(attrs, 'rl.train.run.name') AS name,
            number(attrs, 'rl.train.attempt')::BIGINT AS attempt,
            coalesce(attr(attrs, 'rl.train.status'), 'RUNNING') AS status,
            number(attrs, 'rl.train.workers')::BIGINT AS workers, duration_s, error
        FROM chosen WHERE subject = 'train' AND chosen.name = 'train.attempt'
        ORDER BY start_s LIMIT $limit""",
        limit=limit,
    )
    return {"trials": trials, "train_attempts": attempts}


def job_findings(result: Row) -> list[str]:
    found = []
    for key, noun in (("trials", "trials"), ("train_attempts", "Train attempts")):
        if failed := [row for row in result[key] if row["error"]]:
            first = failed[0]
            found.append(
                f"{len(failed)} of {len(result[key])} {noun} failed, first {first['name']}: "
                f"{brief(first['error'])}"
            )
    return found


def surroundings(frame: Frame, rollout_key: int) -> Row:
    """A rollout's trial, the Train attempt that was running, and the GPU profiles of its processes."""
    return frame.db.row(
        """WITH own AS MATERIALIZED (
            SELECT trial, launch, writer, at_s FROM all_events WHERE rollout_key = $key
        )
        SELECT (SELECT max(trial) FROM own) AS trial,
            (SELECT CASE WHEN count(*) = 1 THEN any_value(
                attr(attrs, 'rl.train.attempt') || ' of ' || attr(attrs, 'rl.train.run.name')) END
            FROM all_spans WHERE name = 'train.attempt' AND launch IN (SELECT launch FROM own)
                AND (SELECT min(at_s) FROM own) BETWEEN start_s AND coalesce(end_s, 1e18)) AS train_attempt,
            (SELECT coalesce(list(concat_ws(':', host, attr(attrs, 'ray.nsight.report'))), []) FROM writers
            WHERE writer IN (SELECT writer FROM own)
                AND attr(attrs, 'ray.nsight.report') IS NOT NULL) AS profiles""",
        key=rollout_key,
    )
