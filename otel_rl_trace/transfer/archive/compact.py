"""Turns finished shards into Parquet.

It needs no lock and keeps no state. A copy appears whole or not at all, under a name that says what it
holds, so doing the work twice makes the same file twice. Readers count a shard and its copy once.
"""

import os
import time
from contextlib import closing, suppress
from pathlib import Path

import duckdb
from msgspec import Struct

from otel_rl_exporters.format.shard_names import ArchiveName, parse_archive_name, parse_shard_name
from otel_rl_exporters.jsonl.holds import is_held
from otel_rl_exporters.jsonl.mailbox import Backlog
from otel_rl_trace import exits
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.archived import ArchivedShard
from otel_rl_trace.analysis.ingest.following import READING_ERRORS
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.shards import READ_ERRORS, Shard, fingerprint_of
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.ingest.storage import StoredShard, is_archived
from otel_rl_trace.analysis.ingest.summaries import IN_ARCHIVE
from otel_rl_trace.analysis.results.health import Problem
from otel_rl_trace.analysis.results.phrases import cause_of
from otel_rl_trace.transfer.archive import places
from otel_rl_trace.transfer.archive.finished import Due, due_among
from otel_rl_trace.transfer.archive.parquet import Converter
from otel_rl_trace.transfer.archive.removal import Remover

SUMMARISED_FROM_LINES = 400_000
UPLOAD_WAIT_S = 15.0  # in all, for one list of shards
_UPLOAD_POLL_S = 0.1

_Copy = tuple[StoredShard, ArchiveName]


class Request(Struct, frozen=True):
    source: str
    destination: str
    remove: bool = False
    unfinished_too: bool = False


class Compacted(Struct):
    """What became of the trace files."""

    shards: int = 0  # how many files were turned into Parquet
    bytes: int = 0  # their size before
    archive_bytes: int = 0  # their size as Parquet
    already_there: int = 0  # files that had been compacted before
    removed: int = 0  # files that `--remove` deleted, after their copies were read back
    unfinished: int = 0  # files that may still grow, and were left; `--all` takes them
    kept: int = 0  # files that were copied but not removed, since they may be in use
    awaiting_upload: int = 0  # files that were copied but not removed, since the job has yet to upload them
    problems: list[Problem] = []  # files that could not be compacted, and were left as they are

    def add(self, other: "Compacted") -> None:
        for field in self.__struct_fields__:
            setattr(self, field, getattr(self, field) + getattr(other, field))


class CannotStore(InputError):
    """The destination or this machine is at fault, so the next shard would fare no better."""


class Compactor:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._source = places.place_at(request.source)
        self._destination = places.place_at(request.destination)
        self._converter: Converter | None = None
        self._copies: dict[tuple[str, int, int], _Copy] = {}
        self._remover = Remover(self._source, self._destination)
        self._checked: set[tuple[StoredShard, StoredShard]] = set()  # shards, with copies that will do
        self._is_read_back = False  # the copy of the shard in hand
        self._upload_wait_s = 0.0

    def due(self) -> tuple[list[Due], int]:
        """The shards to compact, and how many others may still grow."""
        listed = [stored for stored in places.shards_in(self._source) if not is_archived(stored)]
        for stored in listed:
            if parse_shard_name(os.path.basename(stored.name)) is None:
                raise InputError(f"{stored.name} is not named as a shard is; give its folder, or rename it")
        due = due_among(self._source, listed, job_is_over=self._request.unfinished_too)
        return due, len(listed) - len(due)

    def compact(self, shards: list[Due], into: Compacted) -> None:
        """Counts `into` a result as it goes. Raises `CannotStore`."""
        if not shards:
            return
        self._list_copies()
        self._upload_wait_s = UPLOAD_WAIT_S
        for due in shards:
            stored = due.stored
            try:
                self._compact(due, into)
            except CannotStore:
                raise
            except FileNotFoundError:
                pass  # another compactor has been quicker
            except (InputError, duckdb.Error, *READ_ERRORS) as error:
                if (lack := exits.shortage(error)) is not None:
                    raise CannotStore(lack) from None
                if not places.has_gone(self._source, stored.name):
                    into.problems.append(Problem(stored.name, None, cause_of(error)))
        self._remover.finish()

    def summarise(self) -> str | None:
        """Leave a summary in a large archive, by which readers skip history. Returns why it could not."""
        try:
            self._list_copies()
            if sum(name.lines for _, name in self._copies.values()) < SUMMARISED_FROM_LINES:
                return None
            with closing(Source(self._destination, only=Selection())) as source:
                source.read_new()
                if source.save_summary(at_least_bytes=0) is not None:
                    source.summary.write_for_archive(source.db.folder / IN_ARCHIVE)
                    places.put(self._destination, source.db.folder / IN_ARCHIVE, IN_ARCHIVE)
        except READING_ERRORS as error:
            return cause_of(error)
        return None

    def close(self) -> None:
        if self._converter is not None:
            self._converter.close()

    def _list_copies(self) -> None:
        try:
            places.prepare(self._destination)
            listed = places.shards_in(self._destination)
        except InputError as error:
            raise CannotStore(str(error)) from None
        self._copies = {}
        for stored in listed:
            if name := parse_archive_name(os.path.basename(stored.name)):
                self._copies[name.shard, name.size, name.fingerprint] = stored, name

    def _compact(self, due: Due, result: Compacted) -> None:
        stored = due.stored
        shard = Shard(self._source, stored)
        with shard.open() as file:
            copy = self._copies.get((os.path.basename(stored.name), stored.size, fingerprint_of(file)))
        self._is_read_back = False
        if copy is not None and self._will_do(copy, shard):
            result.already_there += 1
        else:
            copy = self._store(shard, copy)
            result.shards += 1
            result.bytes += stored.size
            result.archive_bytes += copy[0].size
        if self._request.remove:
            self._remove(due, copy, result)

    def _will_do(self, copy: _Copy, shard: Shard) -> bool:
        """Whether a copy that is there is intact, and the shard has not been edited since."""
        if (shard.stored, copy[0]) in self._checked:
            return True
        with suppress(OSError):
            if not self._converting().is_intact(ArchivedShard(self._destination, *copy)):
                return False
            may_differ = self._request.remove or shard.stored.changed_s >= copy[0].changed_s
            self._is_read_back = may_differ and self._holds(copy, shard)
            if self._is_read_back or not may_differ:
                self._checked.add((shard.stored, copy[0]))
                return True
        return False

    def _store(self, shard: Shard, replaced: _Copy | None) -> _Copy:
        file, name = self._converting().to_parquet(shard)
        if replaced is not None and self._converting().has_damaged_lines() and self._differs(replaced, shard):
            raise InputError(f"it has damaged lines, and differs from its copy {replaced[0].name}")
        try:
            return places.put(self._destination, file, str(name)), name
        except OSError as error:
            raise CannotStore(f"cannot write to {self._destination.location}: {error.strerror}") from None

    def _remove(self, due: Due, copy: _Copy, result: Compacted) -> None:
        stored = due.stored
        if not due.is_final:
            result.kept += 1
            return
        if due.is_uploaded and stored.local_path and (backlog := self._backlog_with(stored.local_path)):
            if any(is_held(mailbox.lock) for mailbox in backlog.mailboxes):
                result.awaiting_upload += 1
                return
            if not self._request.unfinished_too:
                result.kept += 1
                return
        if not all(places.has_gone(self._source, name) for name in due.after):
            result.kept += 1
            return
        # A copy that was checked in an earlier pass may have been damaged since.
        if not (self._is_read_back or self._holds(copy, Shard(self._source, stored))):
            self._checked.discard((stored, copy[0]))
            raise InputError("its copy could not be read back the same, so it is kept")
        try:
            self._remover.remove(stored, copy[0])
        except BlockingIOError:
            result.kept += 1
        else:
            result.removed += 1

    def _backlog_with(self, shard: Path) -> Backlog | None:
        """The uploaders' backlog, if it still has lines of this shard after they were asked to hurry."""
        while (backlog := Backlog(shard.parent)).mailboxes and backlog.has_lines_of(shard):
            if self._upload_wait_s <= 0 or backlog.is_failing() or not backlog.is_in_use:
                return backlog
            backlog.hurry()
            time.sleep(_UPLOAD_POLL_S)
            self._upload_wait_s -= _UPLOAD_POLL_S
        return None

    def _holds(self, copy: _Copy, shard: Shard) -> bool:
        with suppress(*READING_ERRORS):
            return self._converting().holds(ArchivedShard(self._destination, *copy), shard)
        return False

    def _differs(self, copy: _Copy, shard: Shard) -> bool:
        """Whether it can be read to its end, and has other lines than the shard. Raises `OSError`."""
        with suppress(InputError, duckdb.Error):
            lines = sum(1 for _ in self._converting().lines_of(ArchivedShard(self._destination, *copy)))
            return lines == copy[1].lines and not self._holds(copy, shard)
        return False

    def _converting(self) -> Converter:
        if self._converter is None:
            with places.room_to_work(self._destination):
                self._converter = Converter()
        return self._converter
