"""Reads the SQLite export of Nsight Systems: each NVTX range, with what its GPU did for it."""

import re
import sqlite3
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.schema import FORMAT_VERSION, Line, Otel, OtherLine
from otel_rl_exporters.format.values import MAX_NAME_BYTES, clean_text
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.tables.calls import Occupancy, grouped
from otel_rl_trace.tracing.ids import TraceIds

MAX_RANGES = 1_000_000
_MAGIC = b"SQLite format 3\0"
_ON_ONE_THREAD = 59  # pushed and popped. Ours are of the other kind, which may end on any thread
_THREAD_BITS = 24  # of a global id
_OUR_DOMAIN = "otel-rl-trace"
_DETAILS = re.compile(r", (seq|op_id|sizes|input_op_ids) = .*", re.DOTALL)  # PyTorch's
_RANGES = """SELECT start, end, globalTid, eventType, coalesce(text, value, ''), domainId FROM NVTX_EVENTS
    LEFT JOIN StringIds ON id = textId WHERE eventType IN (59, 60) AND end >= start AND globalTid NOT NULL"""
_DOMAINS = f"""SELECT globalTid >> {_THREAD_BITS}, domainId FROM NVTX_EVENTS
    LEFT JOIN StringIds ON id = textId WHERE eventType = 75 AND coalesce(text, value) = '{_OUR_DOMAIN}'"""
_KERNELS = """SELECT start, end, globalPid, correlationId, value LIKE 'nccl%' FROM CUPTI_ACTIVITY_KIND_KERNEL
    LEFT JOIN StringIds ON id = shortName"""


class Range(NamedTuple):
    """Times are in seconds, and moments since 1970."""

    id: int
    pid: int
    name: str
    text: str
    start_s: float
    duration_s: float
    kernel_s: float
    communication_s: float
    idle_s: float


class RangeTotal(Struct):
    """The NVTX ranges of one name. Those that nest count the same time again."""

    name: str  # their text, without the details that differ between them
    count: int  # how many ranges have this name
    duration_s: float  # their times added up
    kernel_s: float  # the time of the kernels that were launched in them, without NCCL's
    communication_s: float  # the time of NCCL's kernels that were launched in them
    idle_s: float  # the part of `duration_s` in which their process ran no kernel


class ImportedRanges(Struct):
    """NVTX ranges from Nsight's exports."""

    read: int  # how many ranges were read
    added: int  # how many of those were new to the folder
    totals: list[RangeTotal]  # their times by name, for the 100 longest, the longest first


class _Kernel(NamedTuple):
    start_s: float
    end_s: float
    is_communication: bool = False
    launched_s: float = 0
    thread: int = 0


class _Launches:
    """Running sums, in the order in which kernels were launched."""

    def __init__(self, kernels: list[_Kernel]) -> None:
        kernels = sorted(kernels, key=lambda kernel: kernel.launched_s)
        self._times = [kernel.launched_s for kernel in kernels]
        self._sums = [
            [
                0.0,
                *accumulate(
                    (each.end_s - each.start_s) * (each.is_communication == kind) for each in kernels
                ),
            ]
            for kind in (False, True)
        ]

    def during(self, start_s: float, end_s: float) -> tuple[float, float]:
        """The time in compute and in communication of those launched then, whenever they ran."""
        first, last = bisect_left(self._times, start_s), bisect_right(self._times, end_s)
        compute, communication = (sums[last] - sums[first] for sums in self._sums)
        return compute, communication


def is_export(path: Path) -> bool:
    if path.suffix == ".nsys-rep":
        raise InputError(
            f"{path} is Nsight's own format. Convert it with: nsys export --type sqlite {path.name}"
        )
    if not path.is_file():  # a pipe can be read only once
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False  # the reader of logs says why


def read(path: Path) -> list[Range]:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as db:
            db.text_factory = lambda data: data.decode(errors="replace")
            tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            for table, option in (("NVTX_EVENTS", "nvtx"), ("CUPTI_ACTIVITY_KIND_KERNEL", "cuda")):
                if table not in tables:
                    raise InputError(f"{path} has no table {table}. Profile with nsys --trace={option},...")
            if db.execute(f"SELECT 1 FROM NVTX_EVENTS LIMIT 1 OFFSET {MAX_RANGES}").fetchone():
                raise InputError(f"{path} has over {MAX_RANGES:,} NVTX events. Export a shorter time")
            return list(_ranges(db))
    except (sqlite3.Error, TypeError) as error:
        raise InputError(f"{path} is not a whole export of Nsight Systems: {error}") from None


def _ranges(db: sqlite3.Connection) -> Iterator[Range]:
    (zero_ns,) = db.execute("SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME").fetchone()
    calls = db.execute("SELECT globalTid, correlationId, start FROM CUPTI_ACTIVITY_KIND_RUNTIME")
    launches = {(thread >> _THREAD_BITS, number): (start / 1e9, thread) for thread, number, start in calls}
    kernels = defaultdict(list)
    for start, end, process, number, is_nccl in db.execute(_KERNELS):
        launch = launches.get((process >> _THREAD_BITS, number), (-1.0, 0))
        kernels[process >> _THREAD_BITS].append(_Kernel(start / 1e9, end / 1e9, bool(is_nccl), *launch))
    busy = {process: Occupancy(_merged(its)) for process, its in kernels.items()}
    of_process = {process: _Launches(its) for process, its in kernels.items()}
    by_thread = grouped((each for its in kernels.values() for each in its), lambda kernel: kernel.thread)
    of_thread = {thread: _Launches(its) for thread, its in by_thread.items()}
    nothing, ours, ids = _Launches([]), set(db.execute(_DOMAINS)), TraceIds(str(zero_ns), "nsight")
    for start, end, thread, kind, text, domain in db.execute(_RANGES):
        process = thread >> _THREAD_BITS
        launched = (
            of_thread.get(thread, nothing) if kind == _ON_ONE_THREAD else of_process.get(process, nothing)
        )
        kernel_s, communication_s = launched.during(start / 1e9, end / 1e9)
        busy_s = busy[process].call_s(start / 1e9, end / 1e9) if process in busy else 0
        name = str(text).partition(" ")[0] if (process, domain) in ours else _DETAILS.sub("", str(text))
        yield Range(
            ids.of("range", ascii((thread, start, end, text))) >> 64,
            process & (2**_THREAD_BITS - 1),
            clean_text(name, MAX_NAME_BYTES) or "unnamed",
            clean_text(text),
            (zero_ns + start) / 1e9,
            (end - start) / 1e9,
            kernel_s,
            communication_s,
            max((end - start) / 1e9 - busy_s, 0),
        )


def _merged(kernels: list[_Kernel]) -> list[_Kernel]:
    found: list[_Kernel] = []
    for kernel in sorted(kernels):
        if found and kernel.start_s <= found[-1].end_s:
            found[-1] = _Kernel(found[-1].start_s, max(found[-1].end_s, kernel.end_s))
        else:
            found.append(kernel)
    return found


def totals(ranges: list[Range]) -> list[RangeTotal]:
    found = [
        RangeTotal(name, len(its), *(sum(getattr(each, key) for each in its) for key in Range._fields[-4:]))
        for name, its in grouped(ranges, lambda each: each.name).items()
    ]
    return sorted(found, key=lambda total: -total.duration_s)[:100]


def line_of(each: Range) -> Line:
    """An end line holds the whole span."""
    times = {names.GPU_KERNEL_S: each.kernel_s, names.GPU_COMMUNICATION_S: each.communication_s}
    attrs = {key: round(value, 9) for key, value in (times | {names.GPU_IDLE_S: each.idle_s}).items()}
    otel = Otel(FORMAT_VERSION, "end", trace=f"{each.id:032x}", span=f"{each.id:016x}", subject="other")
    otel.outcome, otel.library, otel.attrs = "ok", "nsight", {"nvtx.text": each.text, **attrs}
    ended_s = round(each.start_s + each.duration_s, 6)
    return OtherLine(stage=f"{each.name}.end", timestamp_s=ended_s, elapsed_s=each.duration_s, otel=otel)
