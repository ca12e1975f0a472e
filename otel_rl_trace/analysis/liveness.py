"""Whether the run goes on, and which of its processes are alive."""

import os
import socket
from dataclasses import dataclass
from typing import Literal

from otel_rl_trace.analysis.database import Database, script
from otel_rl_trace.analysis.selection import Selection
from otel_rl_trace.analysis.words import seconds

GIVEN_UP_AFTER_S = 3600.0  # of silence, a run that did not say so is taken to be over

State = Literal["live", "ended", "silent", "unknown"]


@dataclass(frozen=True)
class Liveness:
    state: State  # "silent": it stopped with no clean close. "unknown": there are no heartbeats
    now_s: float  # what ages count to
    silence_s: float
    over: bool

    def describe(self) -> str:
        ago = seconds(self.silence_s)
        if self.state == "unknown":
            return (
                f"The last event was {ago} ago. These files have no heartbeats, so they cannot tell "
                "a run that ended from one that hangs, or a slow process from a dead one."
            )
        return {
            "live": "Data is arriving.",
            "ended": f"The run ended {ago} ago; ages count to its end.",
            "silent": f"No data for {ago}, and the run did not close: "
            "it was killed, is frozen or cannot write.",
        }[self.state]


def judge(db: Database, selection: Selection, wall_s: float) -> Liveness:
    """Also makes the table `processes`, which says how each writer stood at `now_s`."""
    db.execute(f"CREATE OR REPLACE VIEW chosen_writers AS FROM writers WHERE {selection.writes_run()}")
    found = db.row(
        """WITH latest AS (
            SELECT arg_max_null(launch, last_s) AS launch FROM chosen_writers
        )
        SELECT max(last_s) AS last_s, count(beat_s) > 0 AS has_beats,
            bool_or(NOT closed AND $wall_s - last_s <= overdue_s(beat_s)) AS beating,
            coalesce(bool_and(closed) FILTER (role = 'driver'), bool_and(closed)) AS closed
        FROM chosen_writers w, latest WHERE w.launch IS NOT DISTINCT FROM latest.launch""",
        wall_s=wall_s,
    )
    last_s = found["last_s"] or wall_s
    silence_s = max(wall_s - last_s, 0.0)
    state: State = "live" if found["beating"] else "silent"
    state = "ended" if found["closed"] else state if found["has_beats"] else "unknown"
    over = state == "ended" or (state != "live" and silence_s > GIVEN_UP_AFTER_S)
    goes_on = state == "live" or (state == "unknown" and not over)
    now_s = max(wall_s, last_s) if goes_on else last_s
    db.execute("CREATE OR REPLACE TABLE moment AS SELECT $now_s::DOUBLE AS now_s", now_s=now_s)
    db.execute(script("processes"))
    if not over:
        _confirm_local_deaths(db, wall_s)
    return Liveness(state, now_s, silence_s, over)


def _confirm_local_deaths(db: Database, wall_s: float) -> None:
    """Silence may be a frozen process. On this host we can look."""
    silent = db.rows(
        """SELECT writer, pid FROM processes
        WHERE host = $host AND NOT closed AND $wall_s - last_s > overdue_s(beat_s)""",
        host=socket.gethostname(),
        wall_s=wall_s,
    )
    for process in silent:
        if process["pid"] and _is_gone(process["pid"]):
            db.execute(
                "UPDATE processes SET life = 'gone' WHERE writer = $writer AND life <> 'earlier launch'",
                writer=process["writer"],
            )


def _is_gone(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):
        pass
    return False
