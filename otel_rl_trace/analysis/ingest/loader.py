"""Gets pieces of files into the database, and pairs starts with ends."""

from collections.abc import Iterable

from otel_rl_exporters.format.schema import FORMAT_VERSION
from otel_rl_trace.analysis.ingest.batches import Inserter
from otel_rl_trace.analysis.ingest.database import Database, script
from otel_rl_trace.analysis.ingest.redactor import Redactor
from otel_rl_trace.analysis.ingest.shards import Piece, writer_of

_IDENTITY = "hash(writer, seq, at_s, rollout, name, edge, elapsed_s)"
# At least as many as there are twins. Sequence numbers are counted as bits, which takes far less memory.
_REPEATS = f"""SELECT (SELECT count(*) - count(DISTINCT {_IDENTITY}) {{recent}} AND seq IS NULL) + (
    SELECT coalesce(sum(repeats), 0) FROM (
        SELECT count(*) - bit_count(bit_or(1::UBIGINT << (seq & 63)::UBIGINT)) AS repeats
        {{recent}} AND seq IS NOT NULL GROUP BY writer, seq >> 6))"""


class Loader:
    """Fills the table `lines`, with exactly one row for each line."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self._inserter = Inserter(database, script(__package__, "load"), version=FORMAT_VERSION)
        self.redactor = Redactor(database)
        self.rows = 0

    def load(self, pieces: Iterable[Piece]) -> bool:
        """Add `pieces`. False if there were none."""
        first_row = self.rows
        origins = []
        for inserted in self._inserter.insert(pieces):
            for piece in inserted:
                where = piece.where
                origins.append((self.rows, where.first_line, where.start, piece.file, writer_of(piece.file)))
                self.rows += piece.lines
        self._db.insert("pieces", origins)
        if self.rows > first_row:
            self.redactor.redact_up_to(self.rows)
            self._mark_duplicates(first_row)
            self._pair(first_row)
        return self.rows > first_row

    def _mark_duplicates(self, first_row: int) -> None:
        """A shard may have been copied. Only lines as old as the new ones can be their twins."""
        since = self._db.value("SELECT min(at_s) FROM good_lines WHERE row_id >= $row", row=first_row)
        recent = "FROM good_lines WHERE at_s >= $since"
        if not self._db.value(_REPEATS.format(recent=recent), since=since):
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
            {new} AND coalesce(kind NOT IN ('clock', 'command'), true) GROUP BY writer"""
        )
        if first_row:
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
