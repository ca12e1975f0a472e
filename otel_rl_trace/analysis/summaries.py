"""Remembers where in each shard each step is, so that a later question can skip the history.

The summary is one Parquet file in the user's cache folder. It is disposable: without it, everything is read.
"""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from itertools import accumulate
from pathlib import Path

import duckdb

from otel_rl_trace.analysis.database import Database, Row, script
from otel_rl_trace.analysis.files import FINGERPRINT_BYTES, Piece, Shard, fingerprint, open_bytes
from otel_rl_trace.analysis.selection import Selection

WORTH_SAVING_BYTES = 4 * 2**20
_LAYOUT = 1
_RECENT_STEPS = 3
_RECENT_S = 600.0  # where there are no steps

# `kind` is "range" for the lines of one step; "pin" for a line that is always read, and "open" if it is an
# open span's start; "end" for how far the shard is summarised.
_TABLE = """CREATE TABLE summary (file VARCHAR, kind VARCHAR, step BIGINT, first_byte BIGINT, end_byte BIGINT,
    first_line BIGINT, first_s DOUBLE, last_s DOUBLE, head BIGINT)"""


def summary_file(path: Path) -> Path:
    cache = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    name = blake2b(os.fsencode(path), digest_size=12).hexdigest()
    return cache / "otel-rl-trace" / f"{name}-{_LAYOUT}.parquet"


class Summary:
    def __init__(self, db: Database, path: Path) -> None:
        self._db = db
        self._file = summary_file(path)
        self._saved_rows = 0  # rows of `lines` that the summary covers
        self._saved_bytes = 0
        self._window_s = (0.0, 1e18)
        self.skips_history = False
        db.execute(_TABLE)

    def wanted_history(self, shards: dict[str, Shard], selection: Selection) -> Iterator[Piece]:
        """The summarised lines that the selection needs. Leaves each shard at the end of its summary."""
        if not self._load(shards):
            return
        first_s, last_s = self._window_s = self._window(selection)
        ranges = self._db.execute(
            """SELECT file, first_byte, end_byte, first_line FROM summary
            WHERE kind IN ('pin', 'open') OR (kind = 'range' AND last_s >= $first_s AND first_s <= $last_s)
            ORDER BY file, first_byte""",
            first_s=first_s,
            last_s=last_s,
        ).fetchall()
        self.skips_history = bool(
            self._db.value(
                "SELECT 1 FROM summary WHERE kind = 'range' AND NOT (last_s >= $a AND first_s <= $b) LIMIT 1",
                a=first_s,
                b=last_s,
            )
        )
        merged: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        for file, start, end, line in ranges:
            known = merged[file]
            if known and start <= known[-1][1]:
                known[-1] = (known[-1][0], max(end, known[-1][1]), known[-1][2])
            else:
                known.append((start, end, line))
        for file, wanted in merged.items():
            yield from shards[file].read_again(wanted)

    def skipped_steps(self) -> list[Row]:
        """The extent of each step that was not read, or not whole."""
        return self._db.rows(
            """SELECT step, min(first_s) AS start_s, max(last_s) - min(first_s) AS duration_s FROM summary
            WHERE step IS NOT NULL
            GROUP BY step HAVING min(last_s) < $a OR max(first_s) > $b ORDER BY step""",
            a=self._window_s[0],
            b=self._window_s[1],
        )

    def history_loaded(self, rows: int) -> None:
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
        for table, unended in (("unanswered", "true"), ("named_spans", "end_s IS NULL")):
            self._db.execute(f"DELETE FROM {table} WHERE {unended} AND row_id IN (FROM closed_in_history)")

    def save(self, shards: dict[str, Shard], rows: int, *, at_least_bytes: int | None = None) -> None:
        """Add what has been read since the last time, if that is enough to be worth it."""
        read = sum(shard.offset for shard in shards.values())
        if read - self._saved_bytes < (WORTH_SAVING_BYTES if at_least_bytes is None else at_least_bytes):
            return
        with suppress(OSError, duckdb.IOException):  # no cache folder, or a shard has just gone
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._update(shards)
            self._saved_rows, self._saved_bytes = rows, read
            partial = self._file.with_suffix(f".{os.getpid()}.tmp")
            self._db.connection.table("summary").write_parquet(str(partial))
            partial.replace(self._file)

    def _load(self, shards: dict[str, Shard]) -> bool:
        try:
            self._db.execute("INSERT INTO summary FROM read_parquet($file)", file=str(self._file))
        except duckdb.Error:
            return False
        ends = self._db.execute(
            "SELECT file, first_byte, end_byte, first_line, last_s, head FROM summary WHERE kind = 'end'"
        ).fetchall()
        kept = [end for end in ends if end[0] in shards]
        if not all(
            _is_same_file(shards[file], size, changed_s, head) for file, size, _, _, changed_s, head in kept
        ):
            self._db.execute("DELETE FROM summary")
            return False
        if len(kept) < len(ends):
            self._db.execute(
                "DELETE FROM summary WHERE file IN (SELECT unnest($gone))",
                gone=[end[0] for end in ends if end[0] not in shards],
            )
        for file, size, offset, lines, changed_s, head in kept:
            shard = shards[file]
            shard.offset, shard.lines, shard.head = offset, lines, head
            shard.size_seen, shard.changed_at_s = size, changed_s
            self._saved_bytes += offset
        return True

    def _window(self, selection: Selection) -> tuple[float, float]:
        if selection.steps is not None:
            first_s, last_s = self._db.execute(
                f"""SELECT min(first_s), max(last_s) FROM summary
                WHERE kind = 'range' AND step NOT NULL AND {selection.in_steps("step")}"""
            ).fetchall()[0]
            return (first_s, last_s) if first_s is not None else (1e18, 1e18)
        if selection.run is not None:
            return 0.0, 1e18  # the latest steps may be another run's
        recent_s = self._db.value(
            f"""SELECT coalesce(
                (SELECT min(began_s) FROM (SELECT min(first_s) AS began_s FROM summary WHERE step IS NOT NULL
                    GROUP BY step ORDER BY max(first_s) DESC LIMIT {_RECENT_STEPS})),
                (SELECT max(last_s) - {_RECENT_S} FROM summary WHERE kind = 'range'), 0)"""
        )
        return recent_s, 1e18

    def _update(self, shards: dict[str, Shard]) -> None:
        db = self._db
        entries = db.execute(script("summarise"), first_row=self._saved_rows).fetchall()
        # Rows are lines, so the bytes of one are found by walking its piece again.
        wanted: dict[tuple[str, int], set[int]] = defaultdict(set)
        for file, *_, first_piece, first_index, last_piece, last_index in entries:
            wanted[file, first_piece].add(first_index)
            wanted[file, last_piece].add(last_index + 1)
        offsets = dict(_line_offsets(shards, wanted))
        rows: list[tuple[object, ...]] = []
        for file, kind, step, line, first_s, last_s, a, a_index, b, b_index in entries:
            start, end = offsets[file, a][a_index], offsets[file, b][b_index + 1]
            rows.append((file, kind, step, start, end, line, first_s, last_s, None))
        for s in (shard for shard in shards.values() if shard.offset):
            size = -1 if s.torn else s.size_seen
            rows.append((s.name, "end", None, size, s.offset, s.lines, None, s.changed_at_s, s.head))
        db.execute("DELETE FROM summary WHERE kind <> 'range'")
        db.insert("summary", rows)


def _line_offsets(
    shards: dict[str, Shard], wanted: dict[tuple[str, int], set[int]]
) -> Iterator[tuple[tuple[str, int], dict[int, int]]]:
    by_file = defaultdict(list)
    for (file, piece_byte), indexes in wanted.items():
        by_file[file].append((piece_byte, indexes))
    for file, pieces in by_file.items():
        with open_bytes(shards[file].path) as opened:
            for piece_byte, indexes in sorted(pieces):
                opened.seek(piece_byte)
                lengths = (len(opened.readline()) for _ in range(max(indexes)))
                starts = list(accumulate(lengths, initial=piece_byte))
                yield (file, piece_byte), {index: starts[index] for index in indexes}


def _is_same_file(shard: Shard, size: int, changed_s: float, head: int) -> bool:
    try:
        status = shard.path.stat()
        if (status.st_size, status.st_mtime) == (size, changed_s):
            return True
        with open_bytes(shard.path) as file:
            return status.st_size > size and fingerprint(file.read(FINGERPRINT_BYTES)) == head
    except (OSError, EOFError, zlib.error):
        return False
