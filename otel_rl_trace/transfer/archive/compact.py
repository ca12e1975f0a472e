"""Turns finished shards into Parquet.

It needs no lock and keeps no state. A copy appears whole or not at all, under a name that says what it
holds, so doing the work twice makes the same file twice. Readers count a shard and its copy once.
"""

import os
from contextlib import closing, suppress

import duckdb
from msgspec import Struct

from otel_rl_exporters.format.shard_names import ArchiveName, parse_archive_name, parse_shard_name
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
from otel_rl_trace.transfer.archive.finished import finished_among
from otel_rl_trace.transfer.archive.parquet import Converter

SUMMARISED_FROM_LINES = 400_000


class Request(Struct, frozen=True):
    source: str
    destination: str
    remove: bool = False
    unfinished_too: bool = False


class Compacted(Struct):
    """What became of the shards."""

    shards: int = 0
    bytes: int = 0
    archive_bytes: int = 0
    already_there: int = 0
    removed: int = 0
    unfinished: int = 0
    problems: list[Problem] = []  # shards that were left as they are

    def add(self, other: "Compacted") -> None:
        for field in self.__struct_fields__:
            setattr(self, field, getattr(self, field) + getattr(other, field))


class CannotStore(InputError):
    """The destination is at fault, so the next shard would fare no better."""


class Compactor:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._source = places.place_at(request.source)
        self._destination = places.place_at(request.destination)
        self._converter: Converter | None = None
        self._copies: dict[tuple[str, int, int], tuple[StoredShard, ArchiveName]] = {}

    def due(self) -> tuple[list[StoredShard], int]:
        """The shards to compact, and how many others may still grow."""
        listed = [stored for stored in places.shards_in(self._source) if not is_archived(stored)]
        for stored in listed:
            if parse_shard_name(os.path.basename(stored.name)) is None:
                raise InputError(f"{stored.name} is not named as a shard is; give its folder, or rename it")
        finished = set(listed) if self._request.unfinished_too else finished_among(self._source, listed)
        return [stored for stored in listed if stored in finished], len(listed) - len(finished)

    def compact(self, shards: list[StoredShard], into: Compacted) -> None:
        """Counts `into` a result as it goes. Raises `CannotStore`."""
        if not shards:
            return
        self._list_copies()
        for stored in shards:
            try:
                self._compact(stored, into)
            except CannotStore:
                raise
            except FileNotFoundError:
                pass  # another compactor has been quicker
            except (InputError, duckdb.Error, *READ_ERRORS) as error:
                if stored.local_path is None or stored.local_path.exists():
                    reason = cause_of(error)
                    into.problems.append(Problem(stored.name, None, reason))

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

    def _compact(self, stored: StoredShard, result: Compacted) -> None:
        shard = Shard(self._source, stored)
        with shard.open() as file:
            known = self._copies.get((os.path.basename(stored.name), stored.size, fingerprint_of(file)))
        if known is not None and (not self._request.remove or self._is_sound(known, shard)):
            result.already_there += 1
        else:
            copy = self._store(shard)
            result.shards += 1
            result.bytes += stored.size
            result.archive_bytes += copy[0].size
            if self._request.remove and not self._is_sound(copy, shard):
                raise InputError("its copy could not be read back the same, so it is kept")
        if self._request.remove:
            places.remove(self._source, stored, self._destination)
            result.removed += 1

    def _store(self, shard: Shard) -> tuple[StoredShard, ArchiveName]:
        file, name = self._converting().to_parquet(shard)
        try:
            return places.put(self._destination, file, str(name)), name
        except OSError as error:
            raise CannotStore(f"cannot write to {self._destination.location}: {error.strerror}") from None

    def _is_sound(self, copy: tuple[StoredShard, ArchiveName], shard: Shard) -> bool:
        with suppress(*READING_ERRORS):
            return self._converting().holds(ArchivedShard(self._destination, *copy), shard)
        return False

    def _converting(self) -> Converter:
        self._converter = self._converter or Converter()
        return self._converter
