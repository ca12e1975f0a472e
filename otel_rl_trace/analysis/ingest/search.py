"""Finds a rollout's lines in compacted shards, by reading one column of them."""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import duckdb

from otel_rl_trace.analysis.ingest.archived import ArchivedShard
from otel_rl_trace.analysis.ingest.batches import ARCHIVED_ROWS, local_files
from otel_rl_trace.analysis.ingest.database import Database
from otel_rl_trace.analysis.ingest.shards import LineRange

_FILES_AT_ONCE = 256
_MOST_ROLLOUTS = 50  # more than any answer lists


def lines_about(db: Database, shards: list[ArchivedShard], wanted: str) -> dict[str, list[LineRange]]:
    """By file, ranges that hold what `show` needs of the rollouts that `wanted` may name."""
    wanted = wanted.encode(errors="backslashreplace").decode()
    db.execute(
        """CREATE TABLE sightings_in_archive (
            rollout VARCHAR, file VARCHAR, first BIGINT, last BIGINT, last_s DOUBLE)"""
    )
    condition = "starts_with(trace_id, $wanted) OR contains(trace_id, ':' || $wanted)"
    unsearched = set(_search(db, shards, condition, wanted))
    with suppress(ValueError):
        if not db.value("SELECT 1 FROM sightings_in_archive"):
            # A trace has a rollout's lines of only one launch.
            unsearched.update(_search(db, shards, "otel.trace = $wanted", uuid.UUID(wanted).hex))
            wanted = db.value("SELECT min(rollout) FROM sightings_in_archive") or wanted
            unsearched.update(_search(db, shards, "trace_id = $wanted", wanted))
    # Where several match, the answer only lists them, and their last lines will do.
    found = db.tuples(
        f"""WITH matches AS (
            SELECT rollout, rollout = $wanted OR ends_with(rollout, ':' || $wanted) AS exact
            FROM sightings_in_archive GROUP BY rollout QUALIFY exact = max(exact) OVER ()
            ORDER BY max(last_s) DESC LIMIT {_MOST_ROLLOUTS}
        )
        SELECT file, CASE WHEN (SELECT count(*) FROM matches) = 1 THEN first ELSE last END, last
        FROM sightings_in_archive JOIN matches USING (rollout)""",
        wanted=wanted,
    )
    # Reading these will say what is wrong with them.
    found += [(shard.name, 0, shard.parts.lines - 1) for shard in unsearched]
    ranges = defaultdict(list)
    for file, first, last in found:
        ranges[file].append(LineRange(first, last + 1, first + 1))
    return ranges


def _search(
    db: Database, shards: list[ArchivedShard], condition: str, wanted: str
) -> Iterator[ArchivedShard]:
    """Yields the shards that could not be searched."""
    for first in range(0, len(shards), _FILES_AT_ONCE):
        some = shards[first : first + _FILES_AT_ONCE]
        files = local_files(some, db.folder)
        here = {shard.name: str(file) for shard, file in files.items() if not isinstance(file, OSError)}
        try:
            db.execute(
                f"""INSERT INTO sightings_in_archive
                SELECT trace_id, $names[file_index::BIGINT + 1], min(file_row_number), max(file_row_number),
                    max(timestamp_s)
                FROM {ARCHIVED_ROWS} WHERE {condition} GROUP BY trace_id, file_index""",
                files=list(here.values()),
                names=list(here),
                wanted=wanted,
            )
        except duckdb.Error:
            here.clear()
        yield from (shard for shard in some if shard.name not in here)
