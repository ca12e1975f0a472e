"""Failures that came together, and which of them was first."""

import re
import signal
from dataclasses import dataclass, field
from enum import IntEnum

from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.endings import Ending, endings
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.producers import Failure, origin_of
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

SERVERS_ERROR = (
    r"InternalServerError|\b50[0234]\b.{0,30}(Error|Unavail|Gateway)|(status|HTTP|code)\D{0,8}50[0234]\b"
)
# What a process is told when another has gone.
_SIGNS_OF_A_LOSS = (
    "BrokenPipe|EOFError|ConnectError|Disconnected|RemoteProtocol|IncompleteRead|(reset|closed) by peer",
    "Connection ?(Reset|Refused|Aborted|Error|closed|lost)",
    "Broken(Process|Thread)Pool|BrokenBarrier|Dist(Network|Store)Error|remote process",
    "ChildFailed|Process(Exited|Raised)Exception|CalledProcessError|EngineDead|root cause",
    "(Actor|Owner|Node)Died|RayActor|ActorUnavailable|WorkerCrashed|ObjectLost",
    SERVERS_ERROR,
    "(worker|process|engine|server|core).{0,40}(died|exited|killed|terminated|failed to start)",
)
LOST_A_PEER = re.compile("|".join(_SIGNS_OF_A_LOSS), re.IGNORECASE)
_TIMED_OUT = re.compile(r"(?i)time(d )?out|^Empty")
_INTERRUPTED = re.compile(r"KeyboardInterrupt|SignalException|CancelledError")
_MEANT_BY_RAY = re.compile(r"ray\.kill|all references|out of scope|exit_actor|INTENDED|__ray_terminate__")
_REQUESTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Manner(IntEnum):
    """In the order in which they are taken for the first cause."""

    OWN = 0  # an error or a fatal signal of its own
    EXITED = 1  # with a code, and no more is known
    VANISHED = 2
    LOST_A_PEER = 3
    TIMED_OUT = 4
    FOLLOWED = 5  # `run`'s command exited with a code, as a launcher or a shell does after what it started
    ASKED = 6  # it was told to end


@dataclass(eq=False)
class Cascade:
    first: Ending
    later: list[Ending]
    origin: Failure | None  # the span in which the first one's error arose
    began_s: float
    went_on: bool  # the run has got on since
    ended_the_job: bool
    is_past: bool  # the job has been launched again
    is_traced: bool  # the first is one of those that do the job's work
    writers: set[str] = field(default_factory=set)


def manner_of(ending: Ending) -> Manner:
    error = ending.error or ""
    if ending.out_of_memory:
        return Manner.OWN
    if _INTERRUPTED.match(error) or _MEANT_BY_RAY.search(ending.reason or ""):
        return Manner.ASKED
    if error:
        is_told = LOST_A_PEER.search(error) is not None
        return Manner.LOST_A_PEER if is_told else Manner.TIMED_OUT if _TIMED_OUT.search(error) else Manner.OWN
    if ending.asked or ending.signal in _REQUESTS or (ending.code or 0) - 128 in _REQUESTS:
        return Manner.ASKED
    if ending.signal == signal.SIGPIPE:
        return Manner.LOST_A_PEER
    if ending.signal is not None or ending.reason is not None:
        return Manner.OWN
    if ending.code is not None:
        return Manner.FOLLOWED if ending.is_command else Manner.EXITED
    return Manner.VANISHED


def is_hearsay(error: str | None) -> bool:
    """Whether it is an error that one gets when another process has gone."""
    return LOST_A_PEER.search(error or "") is not None


@once
def cascades(model: TraceModel) -> list[Cascade]:
    """Those with a known cause, the earliest first."""
    found = []
    of_processes = [each for each in endings(model) if each.thread is None]
    for launch, its in grouped(of_processes, lambda each: each.launch).items():
        if all(manner_of(each) in (Manner.VANISHED, Manner.ASKED) for each in its):
            continue
        progress = _progress(model, launch, its[0].at_s)
        for members in _split(its, progress):
            if (first := _first_of(model, members)) is not None:
                found.append(_cascade(model, first, members, progress))
    return sorted(found, key=lambda each: each.began_s)


@once
def all_follow_a_crash(model: TraceModel) -> bool:
    """Whether a crash has stopped the run, and most of the spans that failed did so with it or after it."""
    for each in cascades(model):
        if each.is_traced and not each.went_on and not each.is_past:
            query = "SELECT avg((end_s < $from_s)::INT) FROM selected_spans WHERE outcome = 'error'"
            return (model.db.value(query, from_s=each.began_s - thresholds.SURE_WAIT_S) or 0) <= 0.5
    return False


def origin_of_error(model: TraceModel, ending: Ending) -> Failure | None:
    """The innermost span that its exception left on its way up. For Ray's, that is in another process."""
    kind, _, message = (ending.error or "").partition(": ")
    remote = re.fullmatch(r"RayTaskError\((\w+)\)", kind)
    span = ending.error and model.db.value(
        """SELECT span FROM selected_spans
        WHERE outcome = 'error' AND (error = $own OR writer = $writer AND error = $error)
            AND launch IS NOT DISTINCT FROM $launch AND end_s BETWEEN $at_s - $within_s AND $at_s + 1
        ORDER BY error = $error, end_s DESC LIMIT 1""",
        own=remote and f"{remote[1]}: {message}",
        error=ending.error,
        writer=ending.writer,
        launch=ending.launch,
        at_s=ending.at_s,
        within_s=thresholds.NO_BASELINE_LIMIT_S if ending.unread else thresholds.CASCADE_S,
    )
    # A step does not contain its rollouts.
    inner = span and model.db.value(
        """SELECT inside.span FROM selected_spans inside JOIN selected_spans around USING (writer, error)
        WHERE around.span = $span AND inside.start_s >= around.start_s AND inside.end_s <= around.end_s
            AND inside.end_s > around.end_s - $within_s ORDER BY inside.end_s LIMIT 1""",
        span=span,
        within_s=thresholds.NOTICEABLE_S,
    )
    return origin_of(model, inner or span) if span else None


def _progress(model: TraceModel, launch: str | None, from_s: float) -> list[tuple[float, float]]:
    """When the later steps began and ended; or where there are none, rollouts' outermost spans."""
    return model.db.tuples(
        """WITH roots AS (
            FROM selected_spans WHERE launch IS NOT DISTINCT FROM $launch AND parent IS NULL
                AND (subject = 'step' OR rollout NOT NULL)
            QUALIFY subject = 'step' OR count(subject) OVER () = 0
        )
        SELECT max(start_s), min(end_s) FROM roots WHERE outcome = 'ok' AND start_s > $from_s
        GROUP BY floor(start_s * 10)""",
        launch=launch,
        from_s=from_s,
    )


def _split(its: list[Ending], progress: list[tuple[float, float]]) -> list[list[Ending]]:
    groups = [[its[0]]]
    for ending in its[1:]:
        before_s = groups[-1][-1].at_s
        went_on = any(before_s < start_s and end_s < ending.at_s for start_s, end_s in progress)
        manner = manner_of(ending)
        apart_s = ending.at_s - before_s
        if manner in (Manner.LOST_A_PEER, Manner.TIMED_OUT):  # a buffer may feed a step or two meanwhile
            is_new = went_on and apart_s > thresholds.CASCADE_S
        else:
            is_new = went_on or (manner <= Manner.EXITED and apart_s > thresholds.CASCADE_S)
        if is_new:
            groups.append([])
        groups[-1].append(ending)
    return groups


def _first_of(model: TraceModel, members: list[Ending]) -> Ending | None:
    """None if they only did as they were told, or nobody saw why."""
    asked_s = min((each.at_s for each in members if manner_of(each) is Manner.ASKED), default=float("inf"))
    told_s = {manner: each.at_s for each in reversed(members) for manner in [manner_of(each)]}
    candidates = []
    for each in members:
        manner = manner_of(each)
        if manner is Manner.VANISHED:
            missed_s = each.at_s + thresholds.MISSED_HEARTBEATS * processes(model)[each.writer].beat_s
            # It must have gone before those that tell of it, and not with them.
            is_cause = each.at_s <= told_s.get(Manner.LOST_A_PEER, 0) or missed_s < told_s.get(
                Manner.TIMED_OUT, 0
            )
            is_cause |= Manner.FOLLOWED in told_s and len(members) == 2
            is_cause &= each.at_s < asked_s
        else:
            # What fails while the job is being ended, or is killed for being slow about it, is no cause.
            is_late = asked_s < each.at_s and (manner is not Manner.OWN or each.signal == signal.SIGKILL)
            is_cause = manner is not Manner.ASKED and (
                each.out_of_memory or not is_late or _lost_it(each, members)
            )
        if is_cause:
            candidates.append((manner, _raised_at_s(model, each), each))
    return min(candidates, key=lambda each: each[:2])[2] if candidates else None


def _lost_it(ending: Ending, members: list[Ending]) -> bool:
    """It failed with an error after its own job had ended another process, and was not itself told to end."""
    is_from_outside = any(manner_of(each) is Manner.ASKED and not each.asked for each in members)
    return manner_of(ending) is not Manner.OWN and not is_from_outside


def _raised_at_s(model: TraceModel, ending: Ending) -> float:
    """A `finally` may come between an exception and the end of its process."""
    origin = _origin(model, ending) if manner_of(ending) is Manner.OWN else None
    return ending.at_s if origin is None else min(ending.at_s, model.liveness.now_s - origin.ago_s)


_origin = once(origin_of_error)


def _cascade(
    model: TraceModel, first: Ending, members: list[Ending], progress: list[tuple[float, float]]
) -> Cascade:
    writers = {each.writer for each in members if each.writer is not None}
    began_s = _raised_at_s(model, first)
    went_on = any(start_s > members[-1].at_s for start_s, _ in progress)
    process = processes(model).get(first.writer)
    has_spans = model.db.value("SELECT 1 FROM all_spans WHERE writer = $writer LIMIT 1", writer=first.writer)
    has_failed = any(each.is_command for each in members) or model.liveness.state in ("ended", "silent")
    is_past = bool(
        model.db.value(
            "SELECT bool_and(life = 'earlier launch') FROM processes WHERE launch = $launch",
            launch=first.launch,
        )
    )
    # A helper may fail on the way out of a job that has done its work.
    exits_well = model.db.value(
        """SELECT 1 FROM processes WHERE launch = $launch AND closed AND closed_s >= $at_s
            AND NOT list_contains($writers::VARCHAR[], writer) AND process_rank IS NULL
            AND ray_role IS DISTINCT FROM 'worker' AND NOT is_child LIMIT 1""",
        launch=first.launch,
        at_s=first.at_s,
        writers=sorted(writers),
    )
    ended_the_job = (
        has_failed and not went_on and (not exits_well or any(each.is_command for each in members))
    )
    is_rank = process is not None and process.rank is not None
    return Cascade(
        first=first,
        later=[each for each in members if each is not first],
        origin=_origin(model, first),
        began_s=began_s,
        went_on=went_on,
        ended_the_job=ended_the_job,
        is_past=is_past,
        is_traced=bool(has_spans) or is_rank or ended_the_job,
        writers=writers,
    )
