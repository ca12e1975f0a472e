"""What trace files are called. Writers and readers alike make and parse the names here."""

import re
from typing import NamedTuple

ROLLOUT_PREFIX = "producer_trace_"
OTHER_PREFIX = "rl_trace_"
UPLOADER = "upload-"  # begins the writer's name in a shard that holds the lines of a whole node

# Readers also take names that people have changed, such as `..._000001 (copy).jsonl.gz`.
_NAME = re.compile(rf"({ROLLOUT_PREFIX}|{OTHER_PREFIX})([^/]*?)(?:_(\d{{6,}})[^/]*)?\.jsonl(?:\.gz)?")
_ARCHIVE_NAME = re.compile(r"([^/]+)\.([0-9]{1,18})-([0-9]{1,18})-([0-9a-f]{8})\.parquet")


class ShardName(NamedTuple):
    """The parts of a shard's file name."""

    prefix: str
    writer: str
    number: int | None


def shard_name(prefix: str, writer: str, number: int) -> str:
    """The file name of a writer's shard, in the series that `prefix` names."""
    return f"{prefix}{writer}_{number:06d}.jsonl"


def parse_shard_name(name: str) -> ShardName | None:
    """The parts of a file name without its folder, or None if it is not a shard's."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    prefix, writer, number = match.groups()
    return ShardName(prefix, writer, int(number) if number else None)


class ArchiveName(NamedTuple):
    """The parts of a compacted shard's file name, which `str` gives. They say what it is a copy of."""

    shard: str  # the file name that it had
    size: int
    lines: int
    fingerprint: int  # of its first line, which tells it from another file of that name

    def __str__(self) -> str:
        return f"{self.shard}.{self.size}-{self.lines}-{self.fingerprint:08x}.parquet"


def parse_archive_name(name: str) -> ArchiveName | None:
    """The parts of a file name without its folder, or None if it is not a compacted shard's."""
    match = _ARCHIVE_NAME.fullmatch(name)
    if match is None or parse_shard_name(match[1]) is None:
        return None
    return ArchiveName(match[1], int(match[2]), int(match[3]), int(match[4], 16))
