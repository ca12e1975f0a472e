"""Where open spans stand, which one holds up its process, and where failed ones were raised."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from otel_rl_exporters.format import frames
from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_exporters.jsonl.stacks import PROCESS
from otel_rl_trace.analysis import ingest
from otel_rl_trace.analysis.ingest.database import Queries, script
from otel_rl_trace.analysis.results.stacks import Frame, Freeze, LoopBlock, Raised, Stack
from otel_rl_trace.analysis.tables import spy
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

T = TypeVar("T")

_MOST_DUMPS = 8


class _Open(NamedTuple):
    """A span that is open in a process which has stopped."""

    span: int
    parent: int | None
    thread: int | None
    loop: int | None
    began_last: bool  # its start is the last that the process wrote of any span


class _Halted(NamedTuple):
    writer: str
    life: str
    host: str | None
    local_pid: int | None
    busy_threads: list[int] | None
    is_direct: bool


@once
def open_stacks(model: TraceModel) -> dict[int, Stack]:
    """The latest stack of each open span that has one."""
    found = _with_sightings(model).tuples(
        """SELECT list(span), any_value(frames) FROM open_sightings JOIN stacks USING (writer, stack)
        WHERE span IS NOT NULL GROUP BY writer, stack"""
    )
    stacks: dict[int, Stack] = {}
    for spans, text in found:
        if stack := _stack(text):
            stacks |= dict.fromkeys(spans, stack)
    for process in _halted(model):
        if process.life == "silent":
            continue
        by_thread = {thread.number: thread.stack for thread in _dumps(model)[process.writer][0]}
        for span in _open_when_halted(model).get(process.writer, []):
            if span.loop is None and span.thread is not None and span.thread in by_thread:
                stacks[span.span] = by_thread[span.thread]
        freeze = freezes(model)[process.writer]
        if freeze.span is not None and freeze.stack is not None:
            stacks[freeze.span] = freeze.stack
        elif freeze.span is not None:
            stacks.pop(freeze.span, None)  # it has moved since it was seen
    return stacks


@once
def process_stacks(model: TraceModel) -> dict[str, Stack]:
    """By writer, the latest stack of the thread that began its latest span, whether or not that is open."""
    found = _with_sightings(model).tuples(
        "SELECT writer, frames FROM open_sightings JOIN stacks USING (writer, stack) WHERE name = $name",
        name=PROCESS,
    )
    stacks = {writer: _stack(text) for writer, text in found}
    for process in _halted(model):
        if process.life != "silent":
            stacks[process.writer] = freezes(model)[process.writer].stack
    return {writer: stack for writer, stack in stacks.items() if stack is not None}


@once
def freezes(model: TraceModel) -> dict[str, Freeze]:
    """By writer, what each process that is frozen, stopped or silent was doing."""
    return {process.writer: _freeze(model, process) for process in _halted(model)}


@once
def loop_blocks(model: TraceModel) -> list[LoopBlock]:
    """Each time that a heartbeat found an event loop blocked, oldest first."""
    rows = model.db.dicts(
        """SELECT writer, try_cast(number(block, 'loop') AS BIGINT) AS loop, at_s,
            number(block, 'lag_s') AS lag_s, try_cast('0x' || attr(block, 'spans/0') AS UBIGINT) AS span,
            json_extract(block, '/frames') AS stack,
            -- The call may have returned since that heartbeat.
            is_latest AND coalesce(span NOT IN (SELECT span FROM all_spans WHERE end_s NOT NULL), true)
                AS current
        FROM (
            SELECT writer, at_s - ahead_s AS at_s, coalesce(data = counts, false) AS is_latest,
                unnest(json_extract(data, '$.blocked[*]')) AS block
            FROM records JOIN selected_writers USING (writer)
            WHERE kind = 'heartbeat' AND contains(data, '"blocked"')
        ) WHERE loop IS NOT NULL AND lag_s IS NOT NULL ORDER BY at_s"""
    )
    for row in rows:
        row["stack"] = _stack(row["stack"])
    return [LoopBlock(**row) for row in rows]


def raised_in(model: TraceModel, spans: Iterable[int]) -> dict[int, Raised]:
    """Where each of these spans' exceptions was raised, for those that say."""
    rows = model.db.tuples(
        """SELECT span, json_extract(rare, '/raised') FROM good_lines
        WHERE outcome = 'error' AND span IN (SELECT unnest(from_json($spans, '["UBIGINT"]')))""",
        spans=msgspec.json.encode(list(spans)).decode(),
    )
    found = {}
    for span, text in rows:
        if raised := decoded(text, frames.Raised):
            found[span] = as_raised(raised)
    return found


def as_raised(recorded: frames.Raised) -> Raised:
    cause_stack = Stack(tuple(recorded.cause_frames)) if recorded.cause_frames else None
    return Raised(Stack(tuple(recorded.frames)), recorded.cause, cause_stack)


@once
def _with_sightings(model: TraceModel) -> Queries:
    model.db.execute(script(ingest.__name__, "sightings"))
    return model.db


def _freeze(model: TraceModel, process: _Halted) -> Freeze:
    spans = _open_when_halted(model).get(process.writer, [])
    began_last = next((span.span for span in spans if span.began_last), None)
    if process.life == "silent":
        where = process.host or "its host"
        advice = f"If it is frozen, `otel-rl-trace stuck` beside it on {where} can take its stack."
        return Freeze(began_last, False, None, advice)
    threads, no_stack = _dumps(model)[process.writer]
    holder = next((thread for thread in threads if thread.holds_gil), None)
    stack = None if holder is None else holder.stack
    if process.life == "stopped":
        return Freeze(None, False, stack, no_stack)
    suspects = process.busy_threads or []
    if holder is not None and holder.number is not None:
        suspects = [holder.number]
    if not suspects:
        return Freeze(began_last, False, stack, no_stack)
    held = [span for span in spans if span.thread in suspects]
    parents = {span.parent for span in held}
    leaves = [span.span for span in held if span.span not in parents]
    # A buffer may hold the start of the span that is really to blame.
    certain = len(leaves) == 1 and process.is_direct
    return Freeze(next(iter(leaves), None), certain, stack, no_stack)


@once
def _halted(model: TraceModel) -> list[_Halted]:
    return model.db.fetch(
        _Halted,
        """SELECT writer, life, host, local_pid, busy_threads,
            attr(mode, 'mode') IS NOT DISTINCT FROM 'direct' AS is_direct
        FROM processes WHERE life IN ('frozen', 'stopped', 'silent') ORDER BY last_s""",
    )


@once
def _open_when_halted(model: TraceModel) -> dict[str, list[_Open]]:
    """By writer, and in the order of what it last wrote of each: its start, or a child's end."""
    rows = model.db.tuples(
        """WITH halted AS (
            SELECT writer, span, coalesce("within", parent) AS parent, thread, loop, seq FROM unanswered
            WHERE writer IN (SELECT writer FROM processes WHERE life IN ('frozen', 'stopped', 'silent'))
        ), written AS (
            SELECT writer, coalesce("within", parent) AS span, max(seq) AS child_seq FROM good_lines
            WHERE name IS NOT NULL AND writer IN (SELECT writer FROM halted) GROUP BY ALL
        )
        SELECT writer, span, parent, thread, loop, coalesce(seq = last_seq, false)
        FROM halted LEFT JOIN written USING (writer, span)
        JOIN (SELECT writer, max(child_seq) AS last_seq FROM written GROUP BY writer) USING (writer)
        ORDER BY greatest(seq, child_seq) DESC"""
    )
    found: dict[str, list[_Open]] = {}
    for writer, *rest in rows:
        found.setdefault(writer, []).append(_Open(*rest))
    return found


@once
def _dumps(model: TraceModel) -> dict[str, tuple[list[spy.SpiedThread], str | None]]:
    """By writer, its threads, or else why there are none."""
    dumps: dict[str, tuple[list[spy.SpiedThread], str | None]] = {}
    for process in _halted(model):
        if process.life == "silent" or process.local_pid is None:
            continue
        dumps[process.writer] = ([], f"`py-spy dump --pid {process.local_pid}` would show its stack.")
        if len(dumps) <= _MOST_DUMPS:
            try:
                dumps[process.writer] = (spy.dump(process.local_pid), None)
            except spy.NoDump as reason:
                dumps[process.writer] = ([], str(reason))
    return dumps


def _stack(text: str | None) -> Stack | None:
    found = decoded(text, tuple[Frame, ...])
    return Stack(found) if found else None


def decoded(text: str | None, kind: type[T]) -> T | None:
    """Evidence that is damaged is no evidence."""
    with suppress(*BAD_JSON):
        return msgspec.json.decode(text or "", type=kind)
    return None
