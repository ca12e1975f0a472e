"""Reads the dumps of PyTorch's Flight Recorder, pickled or JSON. It runs no code from them."""

import hashlib
import io
import json
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.shards import READ_ERRORS, unzipped
from otel_rl_trace.integrations.collectives.flight_recorder import Dump, by_group

_MAX_MIB = 256
_HEAD_BYTES = 4096
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(
    rb'(\xef\xbb\xbf)?\s*\{.*"(collective_seq_id|pg_config|nccl_comm_state|comm_lib_version)"', re.S
)
_OF_A_DAMAGED_PICKLE = (AttributeError, LookupError, MemoryError, OverflowError, RecursionError, TypeError)
_RANK = re.compile(r"^(.*?)(\d{1,9})((?:\.[A-Za-z]+)*)$")


class RankDump(NamedTuple):
    rank: int
    digest: str
    groups: list[dict[str, Any]]  # as in a heartbeat


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names the code {module}.{name}, and a dump holds only plain data")


def part(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """The dumps, with those in any folder that is given, and the other files."""
    dumps: list[Path] = []
    others = []
    for path in paths:
        inside = _dumps_in(path) if path.is_dir() else []
        if inside or _is_dump(path):
            dumps += inside or [path]
        else:
            others.append(path)
    return list(dict.fromkeys(dumps)), others


def read(paths: Sequence[Path]) -> Iterator[RankDump]:
    """Files in one folder whose names differ only in their rank are one job's."""
    read_ones = [(path, *_rank_in(path), *_read(path)) for path in paths]
    jobs: dict[object, list[tuple[int, str, Dump]]] = {}
    for path, prefix, rank, digest, dump in read_ones:
        jobs.setdefault((path.absolute().parent, prefix), []).append((rank, digest, dump))
    for key, members in jobs.items():
        world = hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()
        described = [by_group(dump.entries) for _, _, dump in members]
        # A rank that has nothing in its dump is in its groups all the same.
        backends = {key for its in described for key in its}
        sizes: dict[str, set[int]] = {}
        for (rank, _, _), its in zip(members, described, strict=True):
            for name, _ in its:
                sizes.setdefault(name, set()).add(rank)
        for _, _, dump in members:
            for name, config in dump.pg_config.items():
                if (
                    ranks := config.ranks
                    if isinstance(config.ranks, list)
                    else re.findall(r"\d{1,9}", config.ranks)
                ):
                    sizes[name] = set(map(int, ranks))
        for (rank, digest, _), its in zip(members, described, strict=True):
            groups = []
            for name, backend in sorted(backends):
                if rank in sizes[name]:
                    everyone = sorted(sizes[name])
                    group = {
                        "group": name,
                        "size": len(everyone),
                        "rank": everyone.index(rank),
                        "ranks": everyone,
                    }
                    group |= {"backend": backend, "world": world, "dumped": True}
                    groups.append(group | its.get((name, backend), {"last": []}))
            yield RankDump(rank, f"{rank}-{digest}", groups)


def _dumps_in(folder: Path) -> list[Path]:
    """With those that are named like one, or a damaged dump would pass for a rank that left none."""
    files = {path: _RANK.sub(r"\1/\3", path.name) for path in folder.iterdir() if path.is_file()}
    patterns = {pattern for path, pattern in files.items() if _is_dump(path)}
    return sorted(path for path, pattern in files.items() if pattern in patterns)


def _is_dump(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    try:
        with unzipped(path.open("rb")) as file:
            head = file.read(_HEAD_BYTES)
    except READ_ERRORS:
        return False
    return bool(_PICKLE.match(head) or _JSON.match(head))


def _rank_in(path: Path) -> tuple[str, int]:
    match = _RANK.fullmatch(path.name)
    if match is None:
        raise InputError(f"{path}: a Flight Recorder dump's name must end in its rank, as in trace_rank_3")
    return match[1], int(match[2])


def _read(path: Path) -> tuple[str, Dump]:
    try:
        with unzipped(path.open("rb")) as file:
            data = file.read((_MAX_MIB << 20) + 1)
        if len(data) > _MAX_MIB << 20:
            raise InputError(f"{path}: a Flight Recorder dump may be at most {_MAX_MIB} MiB")
        plain = _PlainData(io.BytesIO(data)).load() if _PICKLE.match(data) else json.loads(data)
        dump = msgspec.convert(plain, Dump, strict=False)
    except InputError:
        raise
    except (*READ_ERRORS, *BAD_JSON, pickle.UnpicklingError, *_OF_A_DAMAGED_PICKLE) as error:
        raise InputError(
            f"{path} is not a whole Flight Recorder dump: {error or type(error).__name__}"
        ) from None
    return hashlib.blake2b(data, digest_size=8).hexdigest(), dump
