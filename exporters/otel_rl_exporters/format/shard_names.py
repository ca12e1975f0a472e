"""What trace files are called. Writers and readers alike make and parse the names here."""

import re
from typing import NamedTuple

ROLLOUT_PREFIX = "producer_trace_"
OTHER_PREFIX = "rl_trace_"

# Readers also take names that people have changed, such as `..._000001 (copy).jsonl.gz`.
_NAME = re.compile(rf"({ROLLOUT_PREFIX}|{OTHER_PREFIX})([^/]*?)(?:_(\d{{6,}})[^/]*)?\.jsonl(?:\.gz)?")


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
