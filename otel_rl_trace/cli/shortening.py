"""Keeps a `--json` answer small. Only lists, maps and long texts lose anything, so totals stay true."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from otel_rl_trace.analysis.results import Data, as_data
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.cli.importance import chosen, rule_for
from otel_rl_trace.cli.output import print_json, say

MAX_WHOLE_BYTES = 150_000  # `steps` of a run with ten steps can be nearly this long
MAX_SHORTENED_BYTES = 50_000
_ROW_LIMITS = (100, 50, 30, 20, 15, 10, 7, 5, 3, 2, 1)  # tried in turn, for the answer's own lists
_MAX_NESTED = 25  # for lists and maps further in
_FINDINGS_PER_ROW = 3  # they matter more than any table
_CHARACTERS_PER_ROW = 500
_MIN_CHARACTERS = 2000
# Their lengths are bounded, and a part of one would mislead.
_KEPT_WHOLE = ("stack", "concurrency", "checked", "not_checked", "failures")


class Omitted(Struct):
    """What a shortened answer lacks in one place."""

    key: str  # the place, such as `stages`, or `steps[].critical_path` for that key in each listed step
    count: int  # how many rows, entries or characters are left out there
    total: int  # how many the lists, maps or texts that were shortened there have in full
    kept: str  # which ones are given, in words


def print_answer(answer: Struct, *, full: bool) -> None:
    """As JSON. Unless `full` is set, a long answer is shortened, and its first key, `omitted`, says how."""
    data = as_data(answer) if full else shortened(answer)
    print_json(data)
    if "omitted" in data:
        say('This long answer is shortened, as its key "omitted" says. --full gives all.', stderr=True)


def shortened(answer: Struct) -> Data:
    data = as_data(answer)
    if _fits(data, MAX_WHOLE_BYTES):
        return data
    for limit in _ROW_LIMITS:
        cutter = _Cutter(limit, getattr(answer, "diagnoses", ()))
        data = as_data(cutter.cut(answer, ""))
        if cutter.omitted:
            data = {"omitted": list(map(as_data, cutter.omitted.values())), **data}
        if _fits(data, MAX_SHORTENED_BYTES):
            break
    return data


def _fits(data: Data, max_bytes: int) -> bool:
    """Whether it does as it is printed. It stops encoding once it knows."""
    size = len("\n")
    for piece in json.JSONEncoder(indent=2).iterencode(data):
        size += len(piece)
        if size > max_bytes:
            return False
    return True


class _Cutter:
    """Makes a copy of an answer with at most `limit` rows in each of its own lists."""

    def __init__(self, limit: int, diagnoses: Sequence[Finding]) -> None:
        self._limit = limit
        self._diagnoses = diagnoses
        self.omitted: dict[str, Omitted] = {}

    def cut(self, value: Any, path: str) -> Any:
        if path.rpartition(".")[2] in _KEPT_WHOLE:
            return value
        if isinstance(value, Struct):
            fields = msgspec.structs.asdict(value)
            inside = {name: self.cut(each, f"{path}.{name}".lstrip(".")) for name, each in fields.items()}
            return msgspec.structs.replace(value, **inside)
        if isinstance(value, list | tuple):
            return [self.cut(value[index], f"{path}[]") for index in self._choose(value, path)]
        if isinstance(value, dict):
            keys = list(value)
            kept = [keys[index] for index in self._choose(list(value.values()), path)]
            return {key: self.cut(value[key], f"{path}.{key}") for key in kept}
        if isinstance(value, str):
            return self._cut_text(value, path)
        return value

    def _choose(self, rows: Sequence[object], path: str) -> Sequence[int]:
        limit = self._limit_for(path)
        if len(rows) <= limit:
            return range(len(rows))
        self._note(path, len(rows) - limit, len(rows), rule_for(rows).keeps)
        return chosen(rows, limit, self._diagnoses)

    def _limit_for(self, path: str) -> int:
        if path in ("findings", "diagnoses"):
            return _FINDINGS_PER_ROW * self._limit
        is_nested = "." in path or "[" in path
        return _MAX_NESTED if is_nested or path in ("totals", "notes") else self._limit

    def _cut_text(self, text: str, path: str) -> str:
        half = max(_CHARACTERS_PER_ROW * self._limit, _MIN_CHARACTERS) // 2
        if len(text) <= 2 * half:
            return text
        self._note(path, len(text) - 2 * half, len(text), "the start and the end of the text")
        return f"{text[:half]} [...] {text[-half:]}"

    def _note(self, path: str, count: int, total: int, kept: str) -> None:
        omitted = self.omitted.setdefault(path, Omitted(path, 0, 0, kept))
        omitted.count += count
        omitted.total += total
