"""Prints results. Whatever came from a trace is shown as text: never as markup or control codes."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 400  # so that a file or `grep` gets whole rows


def printable(value: object) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def say(text: str = "", style: str = "", *, stderr: bool = False) -> None:
    console(stderr=stderr).print(Text(printable(text), style), soft_wrap=True)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, default=str))


class Column(NamedTuple):
    title: str
    key: str
    number: Callable[[Any], str] | None = None  # how to show it, if it is one


def print_table(title: str, columns: Iterable[Column], rows: Iterable[Mapping[str, Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    columns = list(columns)
    for column in columns:
        right = column.number is not None
        table.add_column(
            Text(printable(column.title)),
            justify="right" if right else "left",
            overflow="fold",
            no_wrap=right,
        )
    for row in rows:
        table.add_row(*(Text(_cell(column, row[column.key])) for column in columns))
    say()
    if title:
        say(title, "bold")
    console().print(table)


def _cell(column: Column, value: Any) -> str:
    return "-" if value is None else printable((column.number or str)(value))


def print_findings(findings: Iterable[str]) -> None:
    for finding in findings:
        say(f"* {finding}", "bold")


def print_notes(notes: Iterable[str]) -> None:
    for number, note in enumerate(notes):
        if number == 0:
            say()
        say(note, "dim")
