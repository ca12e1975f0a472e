"""A path's lines in a database, kept up to date, and an account of those that could not be used."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from otel_rl_exporters.schema import FORMAT_VERSION, OTHER_PREFIX, ROLLOUT_PREFIX
from otel_rl_trace.analysis.database import Database
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.files import Piece, Problem, Shard, find_shards
from otel_rl_trace.analysis.loader import Loader

Progress = Callable[[int, int], None]  # bytes read, and bytes in all

_MOST_LOCATED = 20
_GZIP_RATIO = 10


class Source:
    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path, self._progress = path, progress
        self.shards: dict[Path, Shard] = {}
        self._problems: list[Problem] = []
        self._find_new_shards()
        self.db = Database(sum(_size(p) * (_GZIP_RATIO if p.suffix == ".gz" else 1) for p in self.shards))
        self.loader = Loader(self.db)
        self.read_at_s = 0.0

    def read_new(self, *, final: bool) -> bool:
        """Load what was added since the last call. False if nothing was."""
        self.read_at_s = time.time()
        self._find_new_shards()
        return self.loader.load(self._new_pieces(final))

    def skipped(self) -> tuple[int, list[Problem]]:
        """How many lines could not be used, and where the first few are."""
        unusable = "state IN ('damaged', 'newer')"
        count = self.db.value(f"SELECT count(*) FROM lines WHERE {unusable}")
        located = (
            self.db.rows(f"FROM places WHERE {unusable} ORDER BY row_id LIMIT {_MOST_LOCATED}")
            if count
            else []
        )
        problems = self._problems + [Problem(row["file"], row["line"], _reason(row["v"])) for row in located]
        return count + len(self._problems), problems[:_MOST_LOCATED]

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
            found = find_shards(self.path)
        except InputError:
            if not self.shards:
                raise
            found = []  # the folder was removed under a live view, and may come back
        for path in found:
            if path not in self.shards:
                self.shards[path] = Shard(path)

    def _new_pieces(self, final: bool) -> Iterator[Piece]:
        total = sum(map(_size, self.shards)) if self._progress else 0
        done = 0
        for shard in self.shards.values():
            for piece in shard.read_new(self._problems, final=final):
                yield piece
                if self._progress:
                    self._progress(done + min(shard.offset, shard.size_seen), total)
            done += max(shard.size_seen, 0)


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _reason(version: int | None) -> str:
    if version is not None and version > FORMAT_VERSION:
        return (
            f"format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade otel-rl-trace"
        )
    return "not a JSON object with trace_id, stage and timestamp_s"
