"""A private DuckDB database that holds a run's lines."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import duckdb
import msgspec

Row = dict[str, Any]

_MEMORY_LIMIT = "1200MB"  # past this DuckDB works on disk
_IN_MEMORY_BYTES = 1200 * 2**20  # of input; more is kept compressed in a file, which is slower to fill


@cache
def script(name: str) -> str:
    return (resources.files(__package__) / "sql" / f"{name}.sql").read_text(encoding="utf-8")


class Database:
    def __init__(self, input_bytes: int = 0) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="otel-rl-trace-"))
        self.connection = duckdb.connect(
            ":memory:" if input_bytes <= _IN_MEMORY_BYTES else self.folder / "run.duckdb",
            config={
                "memory_limit": _MEMORY_LIMIT,
                "temp_directory": str(self.folder / "spill"),
                "autoinstall_known_extensions": False,
            },
        )
        self.close = weakref.finalize(self, _close, self.connection, self.folder)
        self.execute("SET enable_progress_bar = false")
        self.execute(script("tables"))

    def execute(self, sql: str, **parameters: Any) -> duckdb.DuckDBPyConnection:
        return self.connection.execute(sql, parameters or None)

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        result = self.execute(sql, **parameters)
        columns = _distinct([column[0] for column in result.description])
        return [dict(zip(columns, row, strict=True)) for row in result.fetchall()]

    def row(self, sql: str, **parameters: Any) -> Row:
        (only,) = self.rows(sql, **parameters)
        return only

    def value(self, sql: str, **parameters: Any) -> Any:
        first = self.execute(sql, **parameters).fetchone()
        return None if first is None else first[0]

    def insert(self, table: str, rows: Sequence[Sequence[object]]) -> None:
        """Through JSON, which is a hundred times as fast as binding each value."""
        if rows:
            columns = ", ".join(f"r[{number}]" for number in range(1, len(rows[0]) + 1))
            self.execute(
                f"""INSERT INTO {table} SELECT {columns}
                    FROM unnest(from_json($rows, '[["VARCHAR"]]')) t(r)""",
                rows=msgspec.json.encode(rows).decode(),
            )

    def stream(self, sql: str, **parameters: Any) -> Iterator[tuple[Any, ...]]:
        """Rows a few at a time, while other queries go on."""
        with self.connection.cursor() as cursor:
            cursor.execute(sql, parameters or None)
            while rows := cursor.fetchmany(2048):
                yield from rows


def _distinct(names: list[str]) -> list[str]:
    """Number the names that repeat, as DuckDB does in a subquery: `name`, `name_1`."""
    distinct: list[str] = []
    for name in names:
        candidate = name
        number = 0
        while candidate in distinct or (number and candidate in names):
            number += 1
            candidate = f"{name}_{number}"
        distinct.append(candidate)
    return distinct


def _close(connection: duckdb.DuckDBPyConnection, folder: Path) -> None:
    connection.close()
    shutil.rmtree(folder, ignore_errors=True)
