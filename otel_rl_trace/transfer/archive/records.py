"""Gives the records back as JSON lines, from shards and compacted shards alike."""

import codecs
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import duckdb
from msgspec import Struct

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.archived import ArchivedShard, Listing, shard_for
from otel_rl_trace.analysis.ingest.shards import READ_ERRORS, Shard, is_json_object
from otel_rl_trace.analysis.ingest.storage import Storage
from otel_rl_trace.analysis.results.phrases import cause_of
from otel_rl_trace.transfer.archive.parquet import MAX_STORED_LINE_BYTES, Converter
from otel_rl_trace.transfer.export import replacing


class Restored(Struct):
    """The records that were written back as JSON lines."""

    output: Path  # the file or folder that was written
    lines: int = 0  # how many lines were written there
    damaged: int = 0  # how many damaged lines were kept out of a single file
    damaged_file: Path | None = None  # the file that has those


def restore(storage: Storage, output: Path) -> Restored:
    """Into one file; or if `output` is a folder or has no suffix, each shard as it was."""
    shards = Listing(storage).shards()
    if not shards:
        raise InputError(f"there are no trace files in {storage.location}")
    result = Restored(output)
    with closing(Converter()) as converter:
        shards = [_sound_form(storage, shard, converter) for shard in shards]
        if output.is_dir() or not output.suffix:
            _into_folder(shards, converter, result)
        else:
            _into_file(storage, shards, converter, result)
    return result


def _sound_form(storage: Storage, shard: Shard, converter: Converter) -> Shard:
    """The shard itself or another copy as long, in place of a copy that may be damaged."""
    if not isinstance(shard, ArchivedShard):
        return shard
    spares = [shard_for(storage, stored) for stored in shard.spares]
    for form in [shard, *spares] if spares else []:
        if not isinstance(form, ArchivedShard):
            if form.stored.size == shard.parts.size:
                return form
        elif form.parts.size == shard.parts.size:
            with suppress(OSError):
                if converter.is_intact(form):
                    return form
    return shard


def _into_folder(shards: list[Shard], converter: Converter, result: Restored) -> None:
    folder = result.output
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    targets: dict[Path, Shard] = {}
    for number, shard in enumerate(shards):
        target = folder / shard.identity[0].removesuffix(".gz")
        if target in targets:  # two folders had a shard of this name
            target = target.with_stem(f"{target.stem} ({number})")
        if os.path.lexists(target):
            raise InputError(f"{target} is there already; give an empty folder")
        targets[target] = shard
    for target, shard in targets.items():
        with replacing(target, None) as unfinished, unfinished.open("wb") as file:
            for line in _lines(shard, converter):
                file.write(line)
                result.lines += not _goes_on(line)


def _into_file(storage: Storage, shards: list[Shard], converter: Converter, result: Restored) -> None:
    with ExitStack() as stack:
        good = stack.enter_context(stack.enter_context(replacing(result.output, storage)).open("wb"))
        aside = None
        for shard in shards:
            is_rest = False  # of a very long line
            for line in _lines(shard, converter):
                record = line.removeprefix(codecs.BOM_UTF8).strip()
                is_part = is_rest or _goes_on(line)
                if not is_part and _is_record(record):
                    good.write(record + b"\n")
                    result.lines += 1
                elif record or is_part:
                    if aside is None:
                        result.damaged_file = result.output.with_name(f"{result.output.name}.damaged")
                        unfinished = stack.enter_context(replacing(result.damaged_file, storage))
                        aside = stack.enter_context(unfinished.open("wb"))
                    aside.write(line if _goes_on(line) else line.removesuffix(b"\n") + b"\n")
                    result.damaged += not is_rest
                is_rest = _goes_on(line)


def _goes_on(line: bytes) -> bool:
    """Whether it is only a part of a line that is too long to hold in memory."""
    return len(line) == MAX_STORED_LINE_BYTES + 1 and not line.endswith(b"\n")


def _is_record(line: bytes) -> bool:
    """Python's `json` writes NaN, which our reader takes and a strict one does not."""
    return is_json_object(line) or is_json_object(line.replace(b"NaN", b"0").replace(b"Infinity", b"0"))


def _lines(shard: Shard, converter: Converter) -> Iterator[bytes]:
    try:
        if isinstance(shard, ArchivedShard):
            yield from converter.lines_of(shard)
        else:
            with shard.open() as file:
                yield from iter(partial(file.readline, MAX_STORED_LINE_BYTES + 1), b"")
    except (InputError, duckdb.Error, *READ_ERRORS) as error:
        reason = cause_of(error)
        raise InputError(f"cannot read {shard.name}: {reason}") from None
