"""Whether the run goes on, and which of its processes are alive."""

import os
import socket

from otel_rl_trace.analysis.ingest.database import Queries, script
from otel_rl_trace.analysis.results.health import Liveness, RunState
from otel_rl_trace.analysis.results.phrases import seconds

_GIVEN_UP_AFTER_S = 3600.0  # of silence, a run that did not say so is taken to be over
_DESCRIPTIONS: dict[RunState, str] = {
    "live": "Data is arriving.",
    "ended": "The run ended {ago} ago; ages count to its end.",
    "silent": "No data for {ago}, and the run did not close: it was killed, is frozen or cannot write.",
    "unknown": "The last event was {ago} ago. These files have no heartbeats, so they cannot tell "
    "a run that ended from one that hangs, or a slow process from a dead one.",
}


def judge_processes(db: Queries, wall_s: float) -> Liveness:
    """Say how the run stands, and make the table `processes`, which says that of each writer."""
    # It has missed three heartbeats.
    db.execute("CREATE MACRO has_stopped_beating(last_s, beat_s, now_s) AS now_s - last_s > 3 * beat_s + 1")
    liveness = _judge_run(db, wall_s)
    db.execute("CREATE TABLE moment AS SELECT $now_s::DOUBLE AS now_s", now_s=liveness.now_s)
    db.execute(script(__package__, "processes"))
    if not liveness.over:
        _confirm_local_deaths(db, wall_s)
    return liveness


def _judge_run(db: Queries, wall_s: float) -> Liveness:
    """By the processes of its latest launch."""
    ((last_s, state),) = db.tuples(
        """WITH latest AS (
            SELECT arg_max_null(launch, last_s) AS launch FROM selected_writers
        )
        SELECT coalesce(max(last_s), $wall_s), CASE
            WHEN coalesce(bool_and(closed) FILTER (ray_role = 'driver'), bool_and(closed)) THEN 'ended'
            WHEN count(beat_s) = 0 THEN 'unknown'
            WHEN bool_or(NOT closed AND NOT has_stopped_beating(last_s, beat_s, $wall_s)) THEN 'live'
            ELSE 'silent'
        END
        FROM selected_writers w, latest WHERE w.launch IS NOT DISTINCT FROM latest.launch""",
        wall_s=wall_s,
    )
    silence_s = max(wall_s - last_s, 0.0)
    over = state == "ended" or (state != "live" and silence_s > _GIVEN_UP_AFTER_S)
    goes_on = state in ("live", "unknown") and not over
    now_s = max(wall_s, last_s) if goes_on else last_s
    return Liveness(state, now_s, silence_s, over, _DESCRIPTIONS[state].format(ago=seconds(silence_s)))


def _confirm_local_deaths(db: Queries, wall_s: float) -> None:
    """Silence may be a frozen process. On this host we can look."""
    silent = db.tuples(
        """SELECT writer, pid FROM processes
        WHERE host = $host AND pid > 0 AND life <> 'earlier launch'
            AND NOT closed AND has_stopped_beating(last_s, beat_s, $wall_s)""",
        host=socket.gethostname(),
        wall_s=wall_s,
    )
    if gone := [writer for writer, pid in silent if _is_gone(pid)]:
        db.execute("UPDATE processes SET life = 'gone' WHERE writer IN (SELECT unnest($gone))", gone=gone)


def _is_gone(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):
        pass
    return False
