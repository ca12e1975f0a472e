"""The one way of following a folder, which `watch`, `view`, `ship --follow` and `Run.refresh` share.

The folder may be empty or missing, get a new run, or be deleted and filled again. Memory stays bounded,
since old steps are let go of. A torn last line waits in its `Shard` until it is whole.
"""

from collections.abc import Callable

import duckdb

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.ingest.storage import Storage

FOLLOWED_ROWS = 400_000
READING_ERRORS = (InputError, OSError, duckdb.Error)


class Follower:
    """Keeps `source` up to date. That may be another object after each `refresh`.

    `on_forget` is given the source that is about to be closed, and the lighter one that replaces it. The
    lighter one's rows from `rows_of_history` on are the lines that the other had not read.
    `on_restart` is called when the files are read anew from their start.
    """

    def __init__(self, source: Source, run: str | None = None, threads: int | None = None) -> None:
        assert source.storage is not None
        self.source = source
        self.on_forget: Callable[[Source, Source], None] = lambda before, now: None
        self.on_restart: Callable[[], None] = lambda: None
        self._storage = source.storage
        self._recent = Selection(run)
        self._threads = threads
        self._rows_kept = source.rows_of_history

    @classmethod
    def of(
        cls, storage: Storage, run: str | None = None, *, history: bool = True, threads: int | None = None
    ) -> "Follower":
        """One that has read nothing yet. Without `history`, it skips what a summary lets it."""
        only = None if history else Selection(run)
        return cls(Source(storage, only=only, following=True, threads=threads), run, threads)

    def refresh(self, *, forget: bool = True) -> bool:
        """Read what is new. False if nothing was. After one of `READING_ERRORS`, it can be called again."""
        self.source.following = True
        if forget and self._has_outgrown():
            self._forget()
        changed = self._read()
        if not self.source.is_outdated:
            return changed
        self._replace_by(Source(self._storage, following=True, threads=self._threads))
        self.on_restart()
        self._read()
        return True

    def close(self) -> None:
        self.source.close()

    def _read(self) -> bool:
        try:
            return not self.source.is_outdated and self.source.read_new()
        except READING_ERRORS:
            self.source.is_outdated = True  # its shards may have handed out lines that it does not have
            raise

    def _has_outgrown(self) -> bool:
        source = self.source
        is_large = source.loader.rows > max(FOLLOWED_ROWS, 2.5 * self._rows_kept)
        return is_large and not source.is_outdated and source.unlisted is None

    def _forget(self) -> None:
        """If this fails, the source goes on as it is, and grows a while before the next try."""
        before = self.source
        self._rows_kept = before.loader.rows // 2
        try:
            summary = before.save_summary(at_least_bytes=0)
            if summary is None:
                return
            lighter = Source(self._storage, only=self._recent, summary=summary, threads=self._threads)
        except READING_ERRORS:
            return
        if not lighter.summary.was_loaded:
            lighter.close()
            return
        lighter.following = True
        self.on_forget(before, lighter)
        self._replace_by(lighter)

    def _replace_by(self, source: Source) -> None:
        self.source.close()
        self.source = source
        self._rows_kept = source.rows_of_history
