"""The way into a folder of trace files."""

import os
from pathlib import Path

from otel_rl_trace.analysis.database import Row, script
from otel_rl_trace.analysis.source import Source


class Run:
    """The spans under a path, paired and ready for questions."""

    def __init__(self, source: Source, run: str | None) -> None:
        self._run = run
        source.db.execute(script("views"))
        self.source, self.db = source, source.db

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, run: str | None = None) -> "Run":
        """Read a trace file, a folder of them, or an experiment folder above that."""
        source = Source(Path(path).expanduser())
        source.read_new(final=True)
        source.require_lines()
        return cls(source, run)

    def close(self) -> None:
        self.db.close()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stages(self) -> list[Row]:
        """For each span name: how many ended, their times in seconds, and how many failed or are open."""
        return self.db.rows(
            """SELECT name AS stage, count(end_s) AS count, quantile_cont(duration_s, 0.5) AS p50_s,
                quantile_cont(duration_s, 0.95) AS p95_s, max(duration_s) AS max_s,
                count(*) FILTER (outcome = 'error') AS errors,
                count(*) FILTER (outcome = 'cancelled') AS cancelled,
                count(*) FILTER (end_s IS NULL) AS open
            FROM paired LEFT JOIN writers USING (writer)
            WHERE ($run IS NULL OR run = $run) AND (rollout IS NOT NULL OR call IS NULL)
            GROUP BY name ORDER BY sum(duration_s) DESC, name""",
            run=self._run,
        )
