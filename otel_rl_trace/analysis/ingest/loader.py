"""Gets pieces of files into the database, and pairs starts with ends."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path

import duckdb

from otel_rl_exporters.format.schema import FORMAT_VERSION
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.database import Database, script
from otel_rl_trace.analysis.ingest.shards import Piece, is_json_object, writer_of

_BATCH_BYTES = 256 * 2**20  # smaller ones keep only one core busy
# DuckDB passes over blank lines, and then a row's number would not be its line's.
_BLANK_LINE = re.compile(rb"^[ \t\r\f\v]*\n", re.MULTILINE)
_BLANK_STAND_IN = b'{"otel":{"kind":" "}}\n'
_IDENTITY = "hash(writer, seq, at_s, rollout, name, edge, elapsed_s)"


@dataclass
class _Batch:
    """What one statement loads: settled shards as they are, or else a copy of the pieces in one file."""

    copy: Path
    in_place: bool
    lines: int = 0
    size: int = 0
    pieces: list[Piece] = field(default_factory=list)  # without their data

    def takes(self, piece: Piece) -> bool:
        if self.in_place != (piece.whole_shard is not None):
            return False
        return self.size < _BATCH_BYTES or (self.in_place and piece.where.start > 0)

    def add(self, piece: Piece) -> None:
        self.pieces.append(replace(piece, data=b""))
        self.lines += piece.lines
        self.size += len(piece.data)


class Loader:
    """Fills the table `lines`, with exactly one row for each line."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self.rows = 0

    def load(self, pieces: Iterable[Piece]) -> bool:
        """Add `pieces`. False if there were none."""
        first_row = self.rows
        batches = self._batches(iter(pieces))
        with ThreadPoolExecutor(1) as reader:
            # The next batch is read while DuckDB parses this one.
            batch = next(batches, None)
            while batch is not None:
                coming = reader.submit(next, batches, None)
                self._insert(batch)
                batch = coming.result()
        if self.rows > first_row:
            self._mark_duplicates(first_row)
            self._pair(first_row)
        return self.rows > first_row

    def _batches(self, pieces: Iterator[Piece]) -> Iterator[_Batch]:
        copies = cycle(self._db.folder / f"batch{n}.jsonl" for n in range(2))
        piece = next(pieces, None)
        while piece is not None:
            batch = _Batch(next(copies), in_place=piece.whole_shard is not None)
            with batch.copy.open("wb") as copy:
                while piece is not None and batch.takes(piece):
                    batch.add(piece)
                    if not batch.in_place:
                        copy.write(piece.data)
                    piece = next(pieces, None)
            yield batch

    def _insert(self, batch: _Batch) -> None:
        if not any(self._try_insert(files, batch.lines) for files in _ways_to_read(batch)):
            raise InputError(f"{batch.pieces[0].file} or a file beside it changed while it was being read")
        origins = []
        for piece in batch.pieces:
            where = piece.where
            origins.append((self.rows, where.first_line, where.start, piece.file, writer_of(piece.file)))
            self.rows += piece.lines
        self._db.insert("pieces", origins)

    def _try_insert(self, files: list[str], lines: int) -> bool:
        self._db.execute("BEGIN")
        whole = False
        try:
            with suppress(duckdb.InvalidInputException, duckdb.IOException):
                loaded = self._db.value(script(__package__, "load"), file=files, version=FORMAT_VERSION)
                whole = loaded == lines
        finally:
            self._db.execute("COMMIT" if whole else "ROLLBACK")
        return whole

    def _mark_duplicates(self, first_row: int) -> None:
        """A shard may have been copied. Only lines as old as the new ones can be their twins."""
        since = self._db.value("SELECT min(at_s) FROM good_lines WHERE row_id >= $row", row=first_row)
        recent = "FROM good_lines WHERE at_s >= $since"
        if not self._db.value(f"SELECT count(*) - count(DISTINCT {_IDENTITY}) {recent}", since=since):
            return
        # Lines with no sequence number may be alike by right, if they are in one file.
        self._db.execute(
            f"""UPDATE lines SET state = 'duplicate' WHERE rowid IN (
                WITH placed AS (
                    SELECT row_id, id, CASE WHEN seq IS NULL
                        THEN row_number() OVER (PARTITION BY id, file ORDER BY row_id) END AS occurrence
                    FROM (SELECT row_id, seq, {_IDENTITY} AS id {recent})
                    ASOF JOIN pieces ON row_id >= first_row
                )
                SELECT row_id FROM placed
                QUALIFY row_number() OVER (PARTITION BY id, occurrence ORDER BY row_id) > 1
            )""",
            since=since,
        )

    def _pair(self, first_row: int) -> None:
        db = self._db
        new = f"FROM good_lines WHERE row_id >= {first_row}"
        db.execute(f"INSERT INTO records SELECT row_id, writer, seq, kind, at_s, rare {new} AND name IS NULL")
        db.execute(
            f"""INSERT INTO activity SELECT writer, min(at_s), max(at_s)
            {new} AND kind IS DISTINCT FROM 'clock' GROUP BY writer"""
        )
        db.execute(f"DELETE FROM unanswered WHERE span IN (SELECT span {new} AND kind = 'end')")
        # An end is never older than its start, but its shard may have been read first.
        since = db.value(f"SELECT min(at_s) {new} AND kind = 'start'")
        db.execute(
            f"""INSERT INTO unanswered {new} AND row_id IN (
                SELECT row_id FROM (SELECT row_id, span {new} AND kind = 'start' AND NOT by_name)
                ANTI JOIN (
                    SELECT span FROM good_lines
                    WHERE kind = 'end' AND (at_s >= $since OR row_id >= {first_row})
                ) USING (span)
            )""",
            since=since,
        )
        if db.value("SELECT 1 FROM records WHERE kind = 'open' LIMIT 1"):
            db.execute(script(__package__, "dropped_ends"))
        if db.value(f"SELECT 1 {new} AND by_name LIMIT 1"):
            db.execute(script(__package__, "pair_by_name"))


def _ways_to_read(batch: _Batch) -> Iterator[list[str]]:
    """Ever slower ones, until DuckDB gives exactly one row for each line."""
    if batch.in_place:
        shards = [(piece.whole_shard, piece.where) for piece in batch.pieces if piece.whole_shard]
        yield list(dict.fromkeys(str(shard.stored.local_path) for shard, _ in shards))
        with batch.copy.open("wb") as copy:
            for shard, where in shards:
                copy.writelines(piece.data for piece in shard.read_again([where]))
    yield [str(batch.copy)]
    batch.copy.write_bytes(_BLANK_LINE.sub(_BLANK_STAND_IN, batch.copy.read_bytes()))
    yield [str(batch.copy)]
    lines = batch.copy.read_bytes().split(b"\n")[:-1]
    batch.copy.write_bytes(b"".join(line + b"\n" if is_json_object(line) else b"{}\n" for line in lines))
    yield [str(batch.copy)]
