"""Decides that a job is stuck.

A wrong yes ends a healthy job, so silence is never enough. For the whole of the time, the job must have been
seen to run, to have work under way, and to finish none.
"""

import time
from collections import deque

from msgspec import Struct

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.ingest.database import script
from otel_rl_trace.analysis.results.stuck import Stuck
from otel_rl_trace.analysis.tables.repeated_work import repeats
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.watch.options import Options

JOB_STUCK = declare(
    "job_stuck",
    "hang",
    meaning="With `--fail-after`, the job had work under way and finished none for that long. Only `watch` "
    "and `run` give it, with the sentence and advice of the first finding. `run` then ends the job, "
    "and both exit with code 86.",
    example="Rollout math:20 is stuck in judge: 5.0 min so far (usually 1.00 s), on node1, pid 1000. Its "
    "process is alive. The job has made no progress for 60.0 s or more.",
    advice="Take the process's stack with `py-spy dump`, and give this stage a time limit.",
)

_LONGEST_TICK_S = 3.0


class Verdict(Struct):
    """That a job is stuck."""

    launches: list[str]


class Uptime:
    """The time in which `run`, its command and its watcher were all running. `run` ticks once a second."""

    def __init__(self, needed_s: float) -> None:
        self._needed_s = needed_s
        self._last_s = time.monotonic()
        self._ticks: deque[tuple[float, float]] = deque()  # the start and the length of each
        self._total_s = 0.0
        self._enough_since_s: float | None = None

    def tick(self) -> None:
        before_s = self._last_s
        self._last_s = time.monotonic()
        length_s = self._last_s - before_s
        if length_s > _LONGEST_TICK_S:
            return
        self._ticks.append((before_s, length_s))
        self._total_s += length_s
        while self._total_s >= self._needed_s:
            self._enough_since_s, oldest_s = self._ticks.popleft()
            self._total_s -= oldest_s

    def is_enough_within(self, last_s: float) -> bool:
        """Whether the last `last_s` seconds hold the time that is needed."""
        since_s = self._enough_since_s
        return since_s is not None and time.monotonic() - since_s <= last_s


def judge(model: TraceModel, answer: Stuck, options: Options, uptime: Uptime | None) -> Verdict | None:
    """`answer` was asked with `options.fail_after_s`. `uptime` is None unless the watcher is `run`'s."""
    after_s = options.fail_after_s
    if after_s is None or not answer.failures or model.liveness.state == "ended":
        return None
    launches = _launches(model, options)
    # Until a restarted job has written, all that the files tell of is the launch before it.
    if options.launch is not None and options.launch not in launches:
        return None
    verdict = Verdict(launches)
    if options.launch is None and _was_killed(model, answer, after_s):
        return verdict
    if _may_work_unseen(model):
        return None

    db = model.need("step_windows", "unobserved")
    stepped_s = db.value(
        """SELECT coalesce(max(CASE WHEN NOT open AND trace IS NOT NULL THEN end_s ELSE start_s END), 0)
        FROM step_windows"""
    )
    if model.liveness.now_s - stepped_s < after_s:
        return None
    loops = [each for each in repeats(model) if each.overdue]
    moved_on_s = db.value(
        script(__package__, "moved_on"),
        stepped_s=float(stepped_s),
        looping=[each.rollout or f"{each.trace_id}{each.writer}" for each in loops],
    )
    seen_s = db.value(
        script(__package__, "seen_waiting"),
        moved_on_s=moved_on_s,
        looping_writers=[each.writer for each in loops],
        launches=launches,
    )
    was_up = uptime is None or uptime.is_enough_within(model.liveness.now_s - moved_on_s)
    return verdict if seen_s >= after_s and was_up else None


def _launches(model: TraceModel, options: Options) -> list[str]:
    """Ours, and those that other nodes began with the same run id. Not those of an earlier one's orphans."""
    return model.db.column(
        """SELECT launch FROM processes WHERE launch IS NOT NULL AND life <> 'earlier launch'
        GROUP BY launch HAVING launch = $own OR min(first_s) >= $began_s ORDER BY launch""",
        own=options.launch,
        began_s=options.began_s,
    )


def _was_killed(model: TraceModel, answer: Stuck, after_s: float) -> bool:
    """`watch` has no command to wait for, so this is how it learns that one has died in mid-work."""
    if model.liveness.silence_s < after_s or not answer.counts.lost:
        return False
    query = """SELECT bool_and(closed OR life IN ('gone', 'reported', 'restarted', 'earlier launch'))
        FROM processes"""
    return bool(model.db.value(query))


def _may_work_unseen(model: TraceModel) -> bool:
    """A process cannot write, its lines may be on their way, or its tracing is paused."""
    query = """SELECT 1 FROM processes LEFT JOIN paused_until USING (writer)
        WHERE life = 'mute' OR is_delayed OR is_paused AND life IN ('alive', 'late', 'frozen')"""
    return bool(model.need("unobserved").value(query))
