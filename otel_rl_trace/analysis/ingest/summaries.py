"""Remembers where in each shard each step is, so that a later question can skip the history.

The summary is one Parquet file in the user's cache folder. It is disposable: without it, everything is read.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import duckdb

from otel_rl_exporters.jsonl.stacks import REUSED_FOR_S
from otel_rl_trace.analysis.ingest.database import Database, script
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.shards import LineRange, Piece, Shard

WORTH_SAVING_BYTES = 4 * 2**20
_LAYOUT = 2
_RECENT_STEPS = 3
_RECENT_S = 600.0  # where there are no steps
_NEVER_S = 1e18

# `kind` is "range" for the lines of one step; "pin" for a line that is always read, and "open" if it is an
# open span's start; "end" for how far the shard is summarised.
_TABLE = """CREATE TABLE summary (file VARCHAR, kind VARCHAR, step BIGINT, first_byte BIGINT, end_byte BIGINT,
    first_line BIGINT, first_s DOUBLE, last_s DOUBLE, head BIGINT)"""


class _Entry(NamedTuple):
    """A row of `summarise.sql`. A line is given by its piece's first byte and its index in the piece."""

    file: str
    kind: str
    step: int | None
    first_line: int
    first_s: float | None
    last_s: float | None
    first_piece: int
    first_index: int
    last_piece: int
    last_index: int


def summary_file(location: str | os.PathLike[str]) -> Path:
    cache = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    name = blake2b(os.fsencode(location), digest_size=12).hexdigest()
    return cache / "otel-rl-trace" / f"{name}-{_LAYOUT}.parquet"


class Summary:
    """One storage's summary, in the table `summary` and in its file."""

    def __init__(self, db: Database, location: str) -> None:
        self._db = db
        self._file = summary_file(location)
        self._saved_rows = 0  # rows of `lines` that the summary covers
        self._saved_bytes = 0
        self.skips_history = False
        self.skipped_steps: dict[int, float] = {}  # the length of each that was not read with all around it
        db.execute(_TABLE)

    def wanted_history(self, shards: dict[str, Shard], selection: Selection) -> Iterator[Piece]:
        """The summarised lines that the selection needs. Leaves each shard at the end of its summary."""
        if not self._load(shards):
            return
        first_s, last_s = self._window(selection)
        # A step that reaches into the window is read whole, since those in it are measured from its end.
        overlaps = f"(kind = 'range' AND last_s >= {first_s!r} AND first_s <= {last_s!r})"
        wanted = f"coalesce({overlaps} OR step IN (SELECT step FROM summary WHERE {overlaps}), false)"
        self.skipped_steps = dict(
            self._db.tuples(
                f"""SELECT step, max(last_s) - min(first_s) FROM summary WHERE step IS NOT NULL
                GROUP BY step HAVING min(first_s) < {first_s!r} OR max(first_s) > {last_s!r}"""
            )
        )
        self.skips_history = self._db.value(
            f"SELECT count(*) > 0 FROM summary WHERE kind = 'range' AND NOT {overlaps}"
        )
        ranges = self._db.tuples(
            f"""SELECT file, first_byte, end_byte, first_line FROM summary
            WHERE kind IN ('pin', 'open') OR {wanted} ORDER BY file, first_byte"""
        )
        merged: dict[str, list[LineRange]] = defaultdict(list)
        for file, start, end, line in ranges:
            known = merged[file]
            if known and start <= known[-1].end:
                known[-1] = known[-1]._replace(end=max(end, known[-1].end))
            else:
                known.append(LineRange(start, end, line))
        for file, its_ranges in merged.items():
            yield from shards[file].read_again(its_ranges)

    def history_loaded(self, rows: int) -> None:
        """Note that the first `rows` lines came from `wanted_history`."""
        self._saved_rows = rows
        # Any other unanswered start among these has its end in a part that was skipped.
        self._db.execute(
            """CREATE TABLE closed_in_history AS SELECT row_id FROM (
                SELECT row_id, file, first_line + row_id - first_row AS first_line
                FROM (
                    SELECT row_id FROM unanswered
                    UNION SELECT row_id FROM good_lines WHERE by_name AND edge = '.start'
                ) ASOF JOIN pieces ON row_id >= first_row
            ) ANTI JOIN (FROM summary WHERE kind = 'open') USING (file, first_line)"""
        )
        self.forget_false_opens()

    def forget_false_opens(self) -> None:
        """Drop the starts whose ends were skipped."""
        closed = "row_id IN (FROM closed_in_history)"
        self._db.execute(f"DELETE FROM unanswered WHERE {closed}")
        self._db.execute(f"DELETE FROM named_spans WHERE end_s IS NULL AND {closed}")

    def save(self, shards: dict[str, Shard], rows: int, *, at_least_bytes: int | None = None) -> None:
        """Add what has been read since the last time, if that is enough to be worth it."""
        if at_least_bytes is None:
            at_least_bytes = WORTH_SAVING_BYTES
        read = sum(shard.offset for shard in shards.values())
        if read - self._saved_bytes < at_least_bytes:
            return
        with suppress(OSError, duckdb.IOException):  # no cache folder, or a shard has just gone
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._update(shards)
            self._saved_rows = rows
            self._saved_bytes = read
            partial = self._file.with_suffix(f".{os.getpid()}.tmp")
            self._db.connection.table("summary").write_parquet(str(partial))
            partial.replace(self._file)

    def _load(self, shards: dict[str, Shard]) -> bool:
        try:
            self._db.execute("INSERT INTO summary FROM read_parquet($file)", file=str(self._file))
        except duckdb.Error:
            return False
        ends = self._db.tuples(
            "SELECT file, first_byte, end_byte, first_line, last_s, head FROM summary WHERE kind = 'end'"
        )
        kept = [end for end in ends if end[0] in shards]
        for file, size, _, _, changed_s, fingerprint in kept:
            if not shards[file].has_only_grown(size, changed_s, fingerprint):
                self._db.execute("DELETE FROM summary")
                return False
        if gone := [file for file, *_ in ends if file not in shards]:
            self._db.execute("DELETE FROM summary WHERE file IN (SELECT unnest($gone))", gone=gone)
        for file, size, offset, lines, _, fingerprint in kept:
            shard = shards[file]
            shard.size_seen = size
            shard.offset = offset
            shard.lines = lines
            shard.fingerprint = fingerprint
            self._saved_bytes += offset
        return True

    def _window(self, selection: Selection) -> tuple[float, float]:
        """The stretch of time whose lines the selection needs."""
        if selection.steps is not None:
            ((first_s, last_s),) = self._db.tuples(
                f"""SELECT coalesce(min(first_s), {_NEVER_S}), coalesce(max(last_s), {_NEVER_S}) FROM summary
                WHERE kind = 'range' AND step NOT NULL AND {selection.in_steps("step")}"""
            )
            return first_s, last_s
        if selection.run is not None:
            return 0.0, _NEVER_S  # the latest steps may be another run's
        recent_s = self._db.value(
            f"""SELECT coalesce(
                (SELECT min(began_s) FROM (SELECT min(first_s) AS began_s FROM summary WHERE step IS NOT NULL
                    GROUP BY step ORDER BY max(first_s) DESC LIMIT {_RECENT_STEPS})),
                (SELECT max(last_s) - {_RECENT_S} FROM summary WHERE kind = 'range'), 0)"""
        )
        return recent_s, _NEVER_S

    def _update(self, shards: dict[str, Shard]) -> None:
        self._db.execute(script(__package__, "sightings"))
        found = self._db.tuples(
            script(__package__, "summarise"),
            first_row=self._saved_rows,
            stacks_reused_for_s=REUSED_FOR_S + 10,
        )
        by_file = defaultdict(list)
        for entry in map(_Entry._make, found):
            by_file[entry.file].append(entry)
        rows: list[tuple[object, ...]] = []
        for file, entries in by_file.items():
            starts = _line_starts(shards[file], entries)
            for entry in entries:
                start = starts[entry.first_piece][entry.first_index]
                end = starts[entry.last_piece][entry.last_index + 1]
                times = (entry.first_s, entry.last_s)
                rows.append((file, entry.kind, entry.step, start, end, entry.first_line, *times, None))
        for shard in shards.values():
            if shard.offset:
                size = -1 if shard.torn else shard.size_seen
                progress = (size, shard.offset, shard.lines, None, shard.stored.changed_s)
                rows.append((shard.name, "end", None, *progress, shard.fingerprint))
        self._db.execute("DELETE FROM summary WHERE kind <> 'range'")
        self._db.insert("summary", rows)


def _line_starts(shard: Shard, entries: list[_Entry]) -> dict[int, list[int]]:
    """For each piece that the entries name, the bytes at which its lines start, found by walking it again."""
    lines_needed: dict[int, int] = defaultdict(int)
    for entry in entries:
        lines_needed[entry.first_piece] = max(lines_needed[entry.first_piece], entry.first_index)
        lines_needed[entry.last_piece] = max(lines_needed[entry.last_piece], entry.last_index + 1)
    starts = {}
    with shard.open() as file:
        for piece, lines in sorted(lines_needed.items()):
            file.seek(piece)
            lengths = (len(file.readline()) for _ in range(lines))
            starts[piece] = list(accumulate(lengths, initial=piece))
    return starts
