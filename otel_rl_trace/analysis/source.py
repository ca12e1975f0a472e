"""A path's lines in a database, kept up to date, and an account of those that could not be used."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from otel_rl_exporters.format.schema import FORMAT_VERSION
from otel_rl_exporters.format.shard_names import OTHER_PREFIX, ROLLOUT_PREFIX
from otel_rl_trace.analysis.database import Database, script
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.files import MOST_LOCATED, STILL_WRITING_S, Piece, Problem, Shard, find_shards
from otel_rl_trace.analysis.loader import Loader
from otel_rl_trace.analysis.selection import Selection
from otel_rl_trace.analysis.summaries import Summary, summary_file

Progress = Callable[[int, int], None]  # bytes read, and bytes in all

_GZIP_RATIO = 10
_FOLLOWED_ROWS = 400_000


class Source:
    def __init__(
        self,
        path: Path | None,
        progress: Progress | None = None,
        *,
        only: Selection | None = None,
        following: bool = False,
    ) -> None:
        """With `only`, skip history: all but its steps, or all but the latest if it names none."""
        self.path, self._progress = path, progress
        self.shards: dict[str, Shard] = {}
        self.read_at_s, self.following = 0.0, following
        self.has_views = False
        self._find_new_shards()
        summarised = path is not None and only is not None and summary_file(path).exists()
        self.db = Database(0 if summarised else sum(map(_expected_bytes, self.shards.values())))
        self.loader = Loader(self.db)
        self.summary = Summary(self.db, path or Path())
        if path is not None and only is not None:
            self.loader.load(self.summary.wanted_history(self.shards, only))
        self.summary.history_loaded(self.loader.rows)
        self._rows_of_history = self.loader.rows
        self.db.execute(script("writers") + script("joined"))

    def read_new(self) -> bool:
        """Load what was added since the last call. False if nothing was."""
        self.read_at_s = time.time()
        self._find_new_shards()
        return self.add(self._new_pieces())

    def add(self, pieces: Iterable[Piece]) -> bool:
        if not self.loader.load(pieces):
            return False
        self.summary.forget_false_opens()
        self.db.execute(script("writers"))
        return True

    def save_summary(self, at_least_bytes: int | None = None) -> None:
        self.summary.save(self.shards, self.loader.rows, at_least_bytes=at_least_bytes)

    @property
    def has_outgrown(self) -> bool:
        """Whether it is time for `reopened`, when following a long run."""
        return self.loader.rows > max(_FOLLOWED_ROWS, 2 * self._rows_of_history)

    def reopened(self) -> "Source":
        """After `save_summary`, a new source with only the latest steps and what is open."""
        lighter = Source(self.path, only=Selection(), following=True)
        lighter.read_new()
        lighter._rows_of_history = lighter.loader.rows
        return lighter

    def step_range(self) -> tuple[int | None, int | None]:
        steps = "SELECT train_step AS step FROM good_lines UNION ALL SELECT step FROM summary"
        first, last = self.db.execute(f"SELECT min(step), max(step) FROM ({steps})").fetchall()[0]
        return first, last

    def skipped(self) -> tuple[int, list[Problem]]:
        """How many lines could not be used, and where the first few are."""
        unusable = "state IN ('damaged', 'newer')"
        count = self.db.value(f"SELECT count(*) FROM lines WHERE {unusable}")
        rows = (
            self.db.rows(f"FROM places WHERE {unusable} ORDER BY row_id LIMIT {MOST_LOCATED}")
            if count
            else []
        )
        settled_s = self.read_at_s - STILL_WRITING_S if self.following else float("inf")
        unread = [problem for shard in self.shards.values() for problem in shard.problems]
        unread += [
            shard.torn for shard in self.shards.values() if shard.torn and shard.changed_at_s < settled_s
        ]
        problems = [Problem(row["file"], row["line"], _reason(row["v"])) for row in rows] + unread
        return count + len(unread), problems[:MOST_LOCATED]

    def require_lines(self, *, allow_empty: bool = False) -> None:
        """Raise unless there is something to analyse, saying what is there instead."""
        if self.db.value("SELECT 1 FROM good_lines LIMIT 1"):
            return
        count, problems = self.skipped()
        if count:
            first = problems[0]
            where = first.file if first.line is None else f"{first.file}, line {first.line}"
            raise InputError(f"no trace events in {self.path} ({where}: {first.reason})")
        if allow_empty:
            return
        if not self.shards:
            raise InputError(
                f"no {ROLLOUT_PREFIX}*.jsonl or {OTHER_PREFIX}*.jsonl files in or below {self.path}"
            )
        raise InputError(f"the trace files in {self.path} are empty")

    def _find_new_shards(self) -> None:
        try:
            found = [] if self.path is None else find_shards(self.path)
        except InputError:
            if not self.following:
                raise
            found = []  # the folder was removed under a live view, and may come back
        for shard in map(Shard, found):
            self.shards.setdefault(shard.name, shard)

    def _new_pieces(self) -> Iterator[Piece]:
        total = (
            sum(_expected_bytes(shard) - shard.offset for shard in self.shards.values())
            if self._progress
            else 0
        )
        done = 0
        for shard in self.shards.values():
            for piece in shard.read_new():
                yield piece
                if self._progress:
                    done += len(piece.data)
                    self._progress(min(done, total), total)


def bytes_under(path: Path) -> int:
    """About how much there is to read, without reading it."""
    with suppress(InputError):
        return sum(_expected_bytes(Shard(file)) for file in find_shards(path))
    return 0


def _expected_bytes(shard: Shard) -> int:
    with suppress(OSError):
        return shard.path.stat().st_size * (_GZIP_RATIO if shard.path.suffix == ".gz" else 1)
    return 0


def _reason(version: int | None) -> str:
    if version is not None and version > FORMAT_VERSION:
        return (
            f"format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade otel-rl-trace"
        )
    return "not a JSON object with trace_id, stage and timestamp_s"
