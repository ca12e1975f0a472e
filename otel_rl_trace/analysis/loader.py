"""Gets pieces of files into the database, and pairs starts with ends."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from otel_rl_exporters.schema import FORMAT_VERSION
from otel_rl_trace.analysis.database import Database, script
from otel_rl_trace.analysis.files import Piece

_BATCH_BYTES = 256 * 2**20  # smaller ones keep only one core busy
# DuckDB passes over blank lines, and then a row's number would not be its line's.
_BLANK_LINE, _STAND_IN = re.compile(rb"^[ \t\r\f\v]*\n", re.MULTILINE), b'{"otel":{"kind":" "}}\n'
_IDENTITY = "hash(writer, seq, at_s, rollout, name, edge, elapsed_s)"


@dataclass
class _Batch:
    """Pieces copied into one file: DuckDB needs a file, and the originals may be growing or gzipped."""

    file: Path
    lines: int = 0
    pieces: list[tuple[int, int, int, str, str]] = field(default_factory=list)


class Loader:
    def __init__(self, database: Database) -> None:
        self._db = database
        self.rows = 0

    def load(self, pieces: Iterable[Piece]) -> bool:
        """Add `pieces`. False if there were none."""
        first_row = self.rows
        source = iter(pieces)
        with ThreadPoolExecutor(1) as reader:
            # The next batch is read while DuckDB parses this one.
            number, batch = 0, self._gather(source, 0)
            while batch.lines:
                number += 1
                coming = reader.submit(self._gather, source, number)
                self._insert(batch)
                batch = coming.result()
        if self.rows > first_row:
            self._mark_duplicates(first_row)
            self._pair(first_row)
        return self.rows > first_row

    def _gather(self, pieces: Iterator[Piece], number: int) -> _Batch:
        batch = _Batch(self._db.folder / f"batch{number % 2}.jsonl")
        # Written over and not truncated first: fresh pages cost more than the copy does.
        batch.file.touch()
        with batch.file.open("r+b") as file:
            for piece in pieces:
                shard = piece.shard
                batch.pieces.append((batch.lines, piece.first_line, piece.offset, shard.name, shard.writer))
                batch.lines += piece.lines
                file.write(piece.data)
                if file.tell() >= _BATCH_BYTES:
                    break
            file.truncate()
        return batch

    def _insert(self, batch: _Batch) -> None:
        if not self._try_insert(batch):
            batch.file.write_bytes(_BLANK_LINE.sub(_STAND_IN, batch.file.read_bytes()))
            if not self._try_insert(batch):
                batch.file.write_bytes(b"".join(_one_object_a_line(batch.file.read_bytes())))
                if not self._try_insert(batch):
                    raise RuntimeError(f"DuckDB did not read one row for each line of {batch.pieces[0][2]}")
        self._db.execute(
            """INSERT INTO pieces SELECT $rows + p[1]::BIGINT, p[2], p[3], p[4], p[5]
            FROM unnest(from_json($pieces, '[["VARCHAR"]]')) AS t(p)""",
            rows=self.rows,
            pieces=msgspec.json.encode(batch.pieces).decode(),
        )
        self.rows += batch.lines

    def _try_insert(self, batch: _Batch) -> bool:
        self._db.execute("BEGIN")
        whole = False
        try:
            whole = (
                self._db.value(script("load"), file=str(batch.file), version=FORMAT_VERSION) == batch.lines
            )
        finally:
            self._db.execute("COMMIT" if whole else "ROLLBACK")
        return bool(whole)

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
        db, new = self._db, f"FROM good_lines WHERE row_id >= {first_row}"
        db.execute(f"INSERT INTO records SELECT row_id, writer, seq, kind, at_s, rare {new} AND name IS NULL")
        db.execute(f"INSERT INTO activity SELECT writer, min(at_s), max(at_s) {new} GROUP BY writer")
        db.execute(f"DELETE FROM unanswered WHERE span IN (SELECT span {new} AND kind = 'end')")
        # An end is never older than its start, but its shard may have been read first.
        since = db.value(f"SELECT min(at_s) {new} AND kind = 'start'")
        db.execute(
            f"""INSERT INTO unanswered {new} AND row_id IN (
                SELECT row_id FROM (SELECT row_id, span {new} AND kind = 'start' AND NOT by_name)
                ANTI JOIN (SELECT span FROM good_lines WHERE kind = 'end' AND (at_s >= $since
                    OR row_id >= {first_row})
                ) USING (span)
            )""",
            since=since,
        )
        if db.value(f"SELECT 1 {new} AND by_name LIMIT 1"):
            db.execute(script("pair_by_name"))


def _one_object_a_line(data: bytes) -> Iterator[bytes]:
    """The slow way, for damage that DuckDB reads as more or fewer rows than there are lines."""
    for line in data.split(b"\n")[:-1]:
        try:
            msgspec.json.decode(line, type=dict)
            yield line + b"\n"
        except ValueError:
            yield b"{}\n"
