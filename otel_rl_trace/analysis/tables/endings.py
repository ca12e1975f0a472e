"""How each process, thread or task ended that did not end well, from all who recorded something of it."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from otel_rl_exporters.format.evidence import Crash, Exit
from otel_rl_exporters.identity import Identity
from otel_rl_exporters.jsonl.faults import fault_of
from otel_rl_trace.analysis.ingest.storage import LocalFiles
from otel_rl_trace.analysis.results.stacks import Raised, Stack
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables import local
from otel_rl_trace.analysis.tables.stacks import as_raised, decoded, raised_in
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

_MAX_RECORDS = 4096
_SHELLS_SIGNAL = 128  # a shell adds this to the signal that ended its command
# An exception left its step, and it was gone at once: an `os._exit` in a `finally` lets no hook run.
_FAILED_LAST = """SELECT writer, span, error FROM selected_spans JOIN processes p USING (writer)
    WHERE subject = 'step' AND parent IS NULL AND outcome = 'error' AND error NOT NULL AND NOT closed
        AND life IN ('gone', 'silent') AND end_s >= last_s - 1"""


@dataclass(eq=False, kw_only=True)
class Ending:
    """Times are on the run's clock."""

    launch: str | None
    host: str | None
    pid: int | None
    at_s: float
    writer: str | None = None
    name: str | None = None  # of a process that is not traced
    thread: str | None = None  # only this thread or task ended
    error: str | None = None
    raised: Raised | None = None
    unread: bool = False
    code: int | None = None
    signal: int | None = None
    stack: Stack | None = None  # at a fatal signal
    asked: bool = False  # its parent sent the signal
    is_command: bool = False  # the one that `run` started
    reason: str | None = None  # in Ray's words
    out_of_memory: bool = False
    limit_bytes: float | None = None
    vanished: bool = False  # nobody saw it go, so `at_s` is when it was last heard


class _Writer(NamedTuple):
    writer: str
    launch: str | None
    host: str | None
    pid: int | None
    first_s: float
    last_s: float
    patience_s: float
    closed: bool
    closed_s: float | None
    life: str
    ray_role: str | None
    identity: str | None
    death_reason: str | None
    memory_bytes: float | None


class _Record(NamedTuple):
    kind: str
    data: str
    at_s: float
    writer: str
    launch: str | None
    host: str | None
    pid: int | None


class _FailedStep(NamedTuple):
    writer: str
    span: int
    error: str


class _Kills(NamedTuple):
    host: str | None
    from_s: float
    to_s: float
    kills: int
    limit_bytes: float | None


@once
def endings(model: TraceModel) -> list[Ending]:
    """The earliest first."""
    records = model.db.fetch(
        _Record,
        f"""WITH found AS (
            SELECT kind, data, at_s - ahead_s AS at_s, writer, launch, host, pid
            FROM records JOIN selected_writers USING (writer) WHERE kind IN ('crash', 'exit', 'oom')
            UNION ALL SELECT kind, data, at_s - ahead_s, records.writer, launch, attr(data, 'host'), NULL
            FROM records JOIN (
                SELECT launch, coalesce(host, '') AS host, any_value(ahead_s) AS ahead_s FROM selected_writers
                GROUP BY ALL
            ) ON launch = attr(data, 'launch') AND host = attr(data, 'host') WHERE kind = 'command'
        )
        FROM (FROM found ORDER BY at_s DESC LIMIT {_MAX_RECORDS}) ORDER BY at_s""",
    )
    has_dead = "SELECT 1 FROM processes WHERE life IN ('gone', 'silent', 'reported') LIMIT 1"
    if not records and not model.db.value(has_dead):
        return []
    writers = model.db.fetch(
        _Writer,
        """SELECT writer, launch, host, pid, first_s, last_s, coalesce(patience(beat_s), 0) AS patience_s,
            closed, closed_s, life, ray_role, identity, death_reason, memory_bytes
        FROM processes WHERE writer NOT NULL ORDER BY first_s""",
    )
    found = _Collected(writers)
    for record in records:
        found.take(record)
    found.add_the_unseen(model, has_news=bool(records))
    found.match_kills()
    return sorted([*found.processes.values(), *found.threads], key=lambda ending: ending.at_s)


class _Collected:
    def __init__(self, writers: list[_Writer]) -> None:
        self.processes: dict[object, Ending] = {}
        self.threads: list[Ending] = []
        self._writers = {each.writer: each for each in writers}
        self._by_pid = {(each.launch, each.host, each.pid): each.writer for each in writers}
        self._kills: list[_Kills] = []

    def take(self, record: _Record) -> None:
        if record.kind == "crash" and (crash := decoded(record.data, Crash)):
            ending = Ending(launch=record.launch, host=record.host, pid=record.pid, at_s=record.at_s)
            if crash.thread is None:
                ending = self._of(record, record.pid)
            else:
                self.threads.append(ending)
            ending.writer = record.writer
            ending.thread, ending.unread = crash.thread, crash.unread
            ending.error, ending.raised = crash.error, as_raised(crash.raised) if crash.raised else None
        elif record.kind == "oom" and (counts := decoded(record.data, dict[str, float | None])):
            self._note_kills(record, int(counts.get("kills") or 0), counts.get("limit_bytes"), 0)
        elif record.kind in ("exit", "command") and (told := decoded(record.data, Exit)):
            if self._is_tidying_up(record, told):
                return
            ending = self._of(record, told.pid)
            ending.name, ending.code, ending.signal = told.name, told.code, told.signal or ending.signal
            ending.asked |= told.asked
            ending.is_command |= told.is_command
            ending.stack = Stack(tuple(told.frames)) if told.frames else ending.stack
            self._note_kills(record, told.oom_kills, told.limit_bytes, thresholds.CASCADE_S)

    def _is_tidying_up(self, record: _Record, told: Exit) -> bool:
        """A job that has closed its trace ends its helpers, such as Ray's, which go in any way."""
        parent = self._writers.get(record.writer)
        is_traced = (record.launch, record.host, told.pid) in self._by_pid
        return not is_traced and parent is not None and record.at_s >= (parent.closed_s or float("inf"))

    def _of(self, record: _Record, pid: int | None) -> Ending:
        key = record.launch, record.host, pid
        made = Ending(launch=key[0], host=key[1], pid=pid, at_s=record.at_s, writer=self._by_pid.get(key))
        return self.processes.setdefault(key, made)

    def _note_kills(self, record: _Record, kills: int, limit_bytes: float | None, since_s: float) -> None:
        if kills:
            slack_s = thresholds.SURE_WAIT_S
            times = record.at_s - since_s - slack_s, record.at_s + slack_s
            self._kills.append(_Kills(record.host, *times, kills, limit_bytes))

    def add_the_unseen(self, model: TraceModel, *, has_news: bool) -> None:
        """Those that Ray reported, and those that are gone without a word."""
        machine = local.Machine()
        storage = model.source.storage
        failed_last = {each.writer: each for each in model.db.fetch(_FailedStep, _FAILED_LAST)}
        for each in self._writers.values():
            key = each.launch, each.host, each.pid
            if each.closed or key in self.processes or each.writer != self._by_pid[key]:
                continue
            ending = Ending(launch=key[0], host=key[1], pid=key[2], at_s=each.last_s, writer=each.writer)
            is_gone = each.life in ("gone", "silent")
            if has_news and each.life in ("alive", "late"):
                is_gone = machine.find(decoded(each.identity, Identity), None, None) == local.GONE
            fault = None
            if is_gone and isinstance(storage, LocalFiles):
                fault = fault_of(Path(storage.location), each.host or "", each.pid or 0)
            if fault is not None:
                ending.signal, ending.stack = fault.signal, Stack(tuple(fault.frames))
            ending.reason = each.death_reason
            if is_gone and each.writer in failed_last:
                ending.error = failed_last[each.writer].error
                ending.raised = raised_in(model, [span := failed_last[each.writer].span]).get(span)
            ending.vanished = fault is None and each.death_reason is None and ending.error is None
            # Ray ends its workers with no word, and says so itself if one dies.
            if not ending.vanished or (is_gone and each.ray_role != "worker"):
                self.processes[key] = ending

    def match_kills(self) -> None:
        """The kernel counts its kills, and does not say whose. It takes the largest process."""
        for kills in self._kills:
            suspects = [each for each in self.processes.values() if self._may_be_among(each, kills)]
            suspects.sort(key=lambda each: (not each.out_of_memory, each.vanished, -self._bytes(each)))
            for ending in suspects[: kills.kills]:
                ending.out_of_memory, ending.limit_bytes = True, kills.limit_bytes

    def _may_be_among(self, ending: Ending, kills: _Kills) -> bool:
        is_unseen = ending.vanished or ending.reason is not None
        is_killed = ending.signal == signal.SIGKILL or ending.code == _SHELLS_SIGNAL + signal.SIGKILL
        writer = self._writers.get(ending.writer or "")
        until_s = ending.at_s + (writer.patience_s if writer and is_unseen else 0)
        is_in_time = ending.at_s <= kills.to_s and until_s >= kills.from_s
        return ending.host == kills.host and (is_killed or is_unseen) and not ending.asked and is_in_time

    def _bytes(self, ending: Ending) -> float:
        writer = self._writers.get(ending.writer or "")
        return (writer and writer.memory_bytes) or 0
