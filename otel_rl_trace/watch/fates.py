"""Counts each rollout once, by its latest state, however long after its first lines its last ones come."""

import sqlite3
from collections import Counter
from collections.abc import Iterable

from otel_rl_trace.watch.histograms import VERSIONS, Histogram


class Fates:
    """Which rollouts have been counted is in a temporary file, so that memory does not grow with the run."""

    def __init__(self) -> None:
        self.now: Counter[str] = Counter()  # as `report` has them
        # A counter may not fall. When a rollout is taken up again, the next one to end so takes its place.
        self.highest: Counter[str] = Counter()
        self.staleness = Histogram(VERSIONS)
        self._db = sqlite3.connect("")
        self._db.executescript(
            """PRAGMA journal_mode = OFF;
            CREATE TABLE counted (key INTEGER PRIMARY KEY, state TEXT);
            CREATE TABLE due (key INTEGER PRIMARY KEY, state TEXT, staleness REAL)"""
        )

    def take(self, rollouts: Iterable[tuple[object, ...]]) -> None:
        """Each is a key, a state and a staleness."""
        with self._db as db:
            db.execute("DELETE FROM due")
            db.executemany("INSERT OR REPLACE INTO due VALUES (?, ?, ?)", rollouts)
            db.execute(
                """DELETE FROM due
                WHERE state = coalesce((SELECT state FROM counted WHERE counted.key = due.key), 'running')"""
            )
            changes = db.execute(
                """SELECT counted.state, due.state, staleness, count(*) FROM due LEFT JOIN counted USING (key)
                GROUP BY 1, 2, 3"""
            ).fetchall()
            db.execute("INSERT OR REPLACE INTO counted SELECT key, state FROM due")
        for before, state, staleness, count in changes:
            self.now[state] += count
            if before is not None:
                self.now[before] -= count
            elif staleness is not None:
                self.staleness.record(staleness, count)
        self.highest |= self.now

    def close(self) -> None:
        self._db.close()
