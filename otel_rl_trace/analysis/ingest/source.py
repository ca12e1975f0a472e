"""A storage's lines in a database, kept up to date, and an account of those that could not be used."""

import time
from collections.abc import Callable, Iterable, Iterator

from otel_rl_exporters.format.schema import FORMAT_VERSION
from otel_rl_exporters.format.shard_names import OTHER_PREFIX, ROLLOUT_PREFIX
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.database import Database, script
from otel_rl_trace.analysis.ingest.loader import Loader
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.shards import Piece, Shard, expected_bytes
from otel_rl_trace.analysis.ingest.storage import LocalFiles, Storage
from otel_rl_trace.analysis.ingest.summaries import Summary, summary_file
from otel_rl_trace.analysis.results.health import MOST_LOCATED, Problem

Progress = Callable[[int, int], None]  # bytes read, and bytes in all

CLOCKS_AGREE_S = 2.0  # some file systems keep whole seconds
_FOLLOWED_ROWS = 400_000
_CLOCK_INTERVAL_S = 60.0


class Source:
    """The lines of a storage, or with None for one, only those that are given to `add`.

    With `only`, history is skipped: all but its steps, or all but the latest if it names none.
    A source that is `following` a live run takes a storage that cannot be read for an empty one.
    """

    def __init__(
        self,
        storage: Storage | None,
        progress: Progress | None = None,
        *,
        only: Selection | None = None,
        following: bool = False,
    ) -> None:
        self.storage = storage
        self.location = storage.location if storage else ""
        self.following = following
        self.shards: dict[str, Shard] = {}
        self.read_at_s = 0.0
        self._progress = progress
        self._ahead_of_disk_s: float | None = None
        self._next_clock_reading = 0.0
        self._clocks_differ = False
        self._list_shards()
        is_summarised = only is not None and summary_file(self.location).exists()
        self.db = Database(0 if is_summarised else self._unread_bytes())
        self.loader = Loader(self.db)
        self.summary = Summary(self.db, self.location)
        if only is not None:
            self.loader.load(self.summary.wanted_history(self.shards, only))
        self.summary.history_loaded(self.loader.rows)
        self._rows_of_history = self.loader.rows
        self._describe_writers()
        self.db.execute(script(__package__, "joined"))

    def read_new(self) -> bool:
        """Load what was added since the last call. False if nothing was."""
        self.read_at_s = time.time()
        self._list_shards()
        return self.add(self._new_pieces())

    def add(self, pieces: Iterable[Piece]) -> bool:
        if not self.loader.load(pieces):
            return False
        self.summary.forget_false_opens()
        self._describe_writers()
        return True

    def is_on_network_disk(self) -> bool:
        return isinstance(self.storage, LocalFiles) and self.storage.is_on_network_disk

    def ahead_of_disk_s(self) -> float | None:
        """How far this host's clock is ahead of the storage's, where that can be measured."""
        if isinstance(self.storage, LocalFiles) and time.monotonic() >= self._next_clock_reading:
            self._next_clock_reading = time.monotonic() + _CLOCK_INTERVAL_S
            self._ahead_of_disk_s = self.storage.ahead_of_disk_s()
        return self._ahead_of_disk_s

    def close(self) -> None:
        self.db.close()

    def save_summary(self, at_least_bytes: int | None = None) -> None:
        self.summary.save(self.shards, self.loader.rows, at_least_bytes=at_least_bytes)

    @property
    def has_outgrown(self) -> bool:
        """Whether it is time for `reopened`, when following a long run."""
        return self.loader.rows > max(_FOLLOWED_ROWS, 2 * self._rows_of_history)

    def reopened(self) -> "Source":
        """After `save_summary`, a new source with only the latest steps and what is open."""
        lighter = Source(self.storage, only=Selection(), following=True)
        lighter.read_new()
        lighter._rows_of_history = lighter.loader.rows
        return lighter

    def step_range(self) -> tuple[int | None, int | None]:
        """The first and last step in the files, whether or not they were read."""
        steps = "SELECT train_step AS step FROM good_lines UNION ALL SELECT step FROM summary"
        ((first, last),) = self.db.tuples(f"SELECT min(step), max(step) FROM ({steps})")
        return first, last

    def skipped(self) -> tuple[int, list[Problem]]:
        """How many lines could not be used, and where the first few are."""
        unusable = "WHERE state IN ('damaged', 'newer')"
        count = self.db.value(f"SELECT count(*) FROM lines {unusable}")
        problems = []
        if count:
            first = f"SELECT file, line, v FROM line_origins {unusable} ORDER BY row_id LIMIT {MOST_LOCATED}"
            problems = self.db.fetch(_problem, first)
        unread = [problem for shard in self.shards.values() for problem in shard.problems]
        for shard in self.shards.values():
            if shard.torn and (shard.is_quiet or not self.following):
                unread.append(shard.torn)
        return count + len(unread), (problems + unread)[:MOST_LOCATED]

    def require_lines(self, *, allow_empty: bool = False) -> None:
        """Raise unless there is something to analyse, saying what is there instead."""
        if self.db.value("SELECT 1 FROM good_lines LIMIT 1"):
            return
        count, problems = self.skipped()
        if count:
            first = problems[0]
            where = first.file if first.line is None else f"{first.file}, line {first.line}"
            raise InputError(f"no trace events in {self.location} ({where}: {first.reason})")
        if allow_empty:
            return
        if not self.shards:
            names = f"{ROLLOUT_PREFIX}*.jsonl or {OTHER_PREFIX}*.jsonl"
            raise InputError(f"no {names} files in or below {self.location}")
        raise InputError(f"the trace files in {self.location} are empty")

    def _describe_writers(self) -> None:
        db = self.db
        db.execute(script(__package__, "writers"))
        if not self.loader.rows:
            return
        spread_s = db.value("SELECT max(ahead_of_disk_s) - min(ahead_of_disk_s) FROM writers")
        self._clocks_differ |= (spread_s or 0) >= CLOCKS_AGREE_S
        if self._clocks_differ:
            db.execute(script(__package__, "disk_clocks"), agree_s=CLOCKS_AGREE_S)
            db.execute(script(__package__, "writers"))

    def _list_shards(self) -> None:
        if self.storage is None:
            return
        try:
            for stored in self.storage.shards():
                shard = Shard(self.storage, stored)
                self.shards.setdefault(shard.name, shard).listed_again(stored)
        except InputError:
            if not self.following:  # a folder that was removed under a live view may come back
                raise

    def _unread_bytes(self) -> int:
        return sum(expected_bytes(shard.stored) - shard.offset for shard in self.shards.values())

    def _new_pieces(self) -> Iterator[Piece]:
        total = self._unread_bytes()
        done = 0
        for shard in self.shards.values():
            for piece in shard.read_new():
                yield piece
                done += len(piece.data)
                if self._progress:
                    self._progress(min(done, total), total)


def _problem(file: str, line: int, v: int | None) -> Problem:
    reason = "not a JSON object with trace_id, stage and timestamp_s"
    if v is not None and v > FORMAT_VERSION:
        reason = f"format version {v}, and this release reads up to {FORMAT_VERSION}: upgrade otel-rl-trace"
    return Problem(file, line, reason)
