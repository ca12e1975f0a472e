"""Prints results. Whatever came from a trace is shown as text: never as markup or control codes."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from otel_rl_trace.analysis.results.finding import MOST_SHOWN, Finding
from otel_rl_trace.analysis.results.health import Liveness
from otel_rl_trace.analysis.results.phrases import printable, rollout_name, seconds
from otel_rl_trace.cli.wrapping import width_of, wrap

_PIPE_WIDTH = 400  # so that a file or `grep` gets whole rows


def console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def say(
    text: str = "", style: str = "", *, stderr: bool = False, keep: Iterable[object] = (), prefix: str = ""
) -> None:
    """Print prose, wrapped. Each of `keep`, such as a path, stays on one line. Each line has `prefix`."""
    width = width_of(sys.stderr if stderr else sys.stdout) - len(prefix)
    lines = wrap(printable(text), width, map(printable, keep))
    console(stderr=stderr).print(Text("\n".join(prefix + line for line in lines), style), soft_wrap=True)


def say_as_it_is(text: str, style: str = "") -> None:
    """Print what is no prose of ours, such as a frame or a line of a transcript, on one line."""
    console().print(Text(printable(text), style), soft_wrap=True)


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, default=_as_json))


def _as_json(value: object) -> object:
    """A result as its fields. What JSON has no form for, such as a path or a date, as text."""
    return msgspec.to_builtins(value, enc_hook=str) if isinstance(value, Struct) else str(value)


class Column(NamedTuple):
    title: str
    value: str | Callable[[Any], object]  # a row's field, or a function of the row
    number: Callable[[Any], str] | None = None  # how to show it, if it is one
    means: str = ""  # its line in the table's legend, unless the title says it all

    def cell(self, row: object) -> str:
        value = getattr(row, self.value) if isinstance(self.value, str) else self.value(row)
        if value is None:
            return "-"
        show = self.number or str
        return printable(show(value))


def percentile_columns(of: str) -> list[Column]:
    """For rows that have `p50_s`, `p95_s` and `max_s`. `of` is what the legend calls the things timed."""
    return [
        Column("median", "p50_s", seconds),
        Column("p95", "p95_s", seconds, f"95% of the {of} took no longer than this"),
        Column("max", "max_s", seconds),
    ]


def rollout_cell(rollout: str | None) -> str | None:
    return rollout and rollout_name(rollout)


def print_table(
    title: str, columns: Sequence[Column], rows: Iterable[object], legend: Mapping[str, str] | None = None
) -> None:
    """The table, and under it the meaning of each term in `legend` and of each column that needs one."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for column in columns:
        is_number = column.number is not None
        table.add_column(
            Text(printable(column.title)),
            justify="right" if is_number else "left",
            overflow="fold",
            no_wrap=is_number,
        )
    for row in rows:
        table.add_row(*(Text(column.cell(row)) for column in columns))
    say()
    if title:
        say(title, "bold")
    output = console()
    with output.capture() as drawn:
        output.print(table)
    print("\n".join(line.rstrip(" ") for line in drawn.get().splitlines()), flush=True)
    print_legend({**(legend or {}), **{column.title: column.means for column in columns if column.means}})


def print_legend(legend: Mapping[str, str]) -> None:
    for term, meaning in legend.items():
        say(f"  {term}: {meaning}.", "dim")


def print_diagnoses(
    diagnoses: Sequence[Finding], cost: Callable[[Finding], str] = lambda _: "", style: str = "bold"
) -> None:
    """Each as a sentence, and under a warning its `cost` and what to do."""
    for finding in diagnoses[:MOST_SHOWN]:
        say(f"* {finding.text}", style)
        if finding.severity != "info":
            if sentence := cost(finding):
                say(f"  {sentence}")
            say(f"  {finding.advice}", "dim")
    if len(diagnoses) > MOST_SHOWN:
        say(f"* {len(diagnoses) - MOST_SHOWN:,} more findings are in --json --full.")


def print_run_state(run: Liveness, diagnoses: Sequence[Finding]) -> None:
    """Say how the run stands, unless a diagnosis has."""
    if all(finding.text != run.description for finding in diagnoses[:MOST_SHOWN]):
        say(run.description)


def print_notes(notes: Iterable[str]) -> None:
    for number, note in enumerate(notes):
        if number == 0:
            say()
        say(note, "dim")


def left_out(rows: Sized, limit: int) -> list[str]:
    """The note under a table that lists only the latest `limit` rows."""
    if len(rows) <= limit:
        return []
    return [f"Only the latest {limit:,} of {len(rows):,} are listed. For others, use --limit or --step."]
