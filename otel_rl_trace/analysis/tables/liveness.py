"""Whether the run goes on, and which of its processes are alive."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_exporters.identity import Identity
from otel_rl_trace.analysis.ingest.database import Queries
from otel_rl_trace.analysis.ingest.source import CLOCKS_AGREE_S, Source
from otel_rl_trace.analysis.results.health import Liveness, RunState
from otel_rl_trace.analysis.results.phrases import seconds
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables import local

_DESCRIPTIONS = {
    "live": "The job has not ended: it is still writing its trace.",
    "ended": "The run ended {ago} ago.",
    "unknown": "The last event was {ago} ago. These files have no heartbeats, so they cannot tell "
    "a run that ended from one that hangs, or a slow process from a dead one.",
    # A silent run, by how its processes stand. The first that applies counts.
    "frozen": "No data for {ago}: a process of the run is alive, but frozen holding the GIL.",
    "stopped": "No data for {ago}: a process of the run was stopped by a signal or a debugger.",
    "late": "No data for {ago}. It is too soon to tell a run that was killed from files that come late, "
    "or from clocks that differ. Ask again in a minute, or on one of its hosts.",
    "mute": "No data for {ago}, though the run's processes go on: they cannot write, or this is a copy.",
    "silent": "No data for {ago}, and the run did not close: it was killed, is frozen or cannot write. "
    "`otel-rl-trace stuck` on one of its hosts would tell which.",
    "gone": "No data for {ago}, and the run did not close: it was killed or left by os._exit.",
}


class _Unclosed(NamedTuple):
    writer: str
    identity: str | None
    host: str | None
    pid: int | None
    thread: int | None
    has_stopped: bool


class _Launch(NamedTuple):
    last_s: float
    state: RunState
    lives: list[str]


def judge_processes(db: Queries, source: Source, need: Callable[[str], object]) -> Liveness:
    """Say how the run stands, and make the table `processes`. `need` runs a script in `sql/`."""
    wall_s = _time_on_the_runs_clock(db, source)
    db.execute("CREATE TABLE reading AS SELECT $wall_s::DOUBLE AS wall_s", wall_s=wall_s)
    need("heard")
    _notice_a_kill(db, source)
    _look_on_this_machine(db)
    need("processes")
    liveness = _judge_run(db, wall_s)
    db.execute("CREATE TABLE moment AS SELECT $now_s::DOUBLE AS now_s", now_s=liveness.now_s)
    return liveness


def _time_on_the_runs_clock(db: Queries, source: Source) -> float:
    """The disk's clock is the one that a reader and the writers can all see."""
    wall_s = source.read_at_s or time.time()
    run_ahead_s = db.value(
        """SELECT arg_max(ahead_of_disk_s - ahead_s, last_s) FROM selected_writers
        HAVING NOT coalesce(bool_and(closed) FILTER (ray_role = 'driver'), bool_and(closed))"""
    )
    if run_ahead_s is None or (own_ahead_s := source.ahead_of_disk_s()) is None:
        return wall_s
    difference_s = float(own_ahead_s - run_ahead_s)
    # A local disk may hold a copy, and then its clock must not make anything look older.
    may_be_a_copy = abs(own_ahead_s) <= CLOCKS_AGREE_S and not source.is_on_network_disk()
    if abs(difference_s) <= CLOCKS_AGREE_S or (may_be_a_copy and difference_s < 0):
        return wall_s
    return wall_s - difference_s


def _notice_a_kill(db: Queries, source: Source) -> None:
    """If all that seemed alive ran here and are gone, there is no heartbeat to wait for."""
    seem_alive = "NOT (closed OR all_closed OR driver_closed OR has_stopped)"
    identities = db.tuples(f"SELECT identity FROM heard WHERE {seem_alive}")
    machine = local.Machine()
    are_gone = all(machine.find(_identity(text), None, None) == local.GONE for (text,) in identities)
    # They may have closed since the files were read.
    if identities and are_gone and source.has_read_all():
        db.execute(f"UPDATE heard SET has_stopped = true WHERE {seem_alive}")


def _look_on_this_machine(db: Queries) -> None:
    """Silence may be a dead process or a frozen one. Where it ran here, we can look."""
    unclosed = db.fetch(
        _Unclosed,
        """SELECT writer, identity, host, pid, thread, has_stopped FROM heard
        WHERE NOT closed AND NOT all_closed AND (has_stopped OR driver_closed)""",
    )
    if not unclosed:
        return
    machine = local.Machine()
    rows: list[tuple[object, ...]] = []
    existing = []
    for process in unclosed:
        pid = machine.find(_identity(process.identity), process.host, process.pid)
        if pid == local.GONE:
            rows.append((process.writer, "gone", None, None))
        elif pid is not None and process.has_stopped:
            existing.append((pid, process))
    signs = local.watch({pid: process.thread for pid, process in existing})
    for pid, process in existing:
        if sign := signs.get(pid):
            rows.append((process.writer, sign.state, pid, sign.busy_threads))
    db.insert("looked", rows)


def _identity(text: str | None) -> Identity | None:
    with suppress(*BAD_JSON):
        return msgspec.json.decode(text or "", type=Identity)
    return None


def _judge_run(db: Queries, wall_s: float) -> Liveness:
    """By the processes of its latest launch."""
    launch = db.fetch_one(
        _Launch,
        """WITH latest AS (
            SELECT arg_max_null(launch, last_s) AS launch FROM processes
        )
        SELECT coalesce(max(last_s), $wall_s) AS last_s, CASE
            WHEN bool_and(has_ended) THEN 'ended'
            WHEN count(beat_s) = 0 THEN 'unknown'
            WHEN bool_or(NOT closed AND NOT has_stopped AND beat_s IS NOT NULL) THEN 'live'
            ELSE 'silent'
        END AS state, coalesce(list(DISTINCT life), []) AS lives
        FROM processes p, latest WHERE p.launch IS NOT DISTINCT FROM latest.launch""",
        wall_s=wall_s,
    )
    state = launch.state
    wording: str = state
    if state == "silent":
        wording = next((life for life in _DESCRIPTIONS if life in launch.lives and life != "unknown"), "gone")
    silence_s = max(wall_s - launch.last_s, 0.0)
    is_there = wording in ("live", "frozen", "stopped")
    over = state == "ended" or (not is_there and silence_s > thresholds.RUN_OVER_AFTER_S)
    goes_on = is_there or (state == "unknown" and not over)
    now_s = max(wall_s, launch.last_s) if goes_on else launch.last_s
    description = _DESCRIPTIONS[wording].format(ago=seconds(silence_s))
    return Liveness(state, now_s, silence_s, over, description, too_soon=wording == "late")
