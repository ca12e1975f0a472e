"""Which rows to keep of a list that is too long to print."""

from typing import Any, TypeVar

T = TypeVar("T")


def most_important(rows: list[T], limit: int) -> list[T]:
    """At most `limit` of the rows, in their order."""

    def rank(index: int) -> tuple[bool, float]:
        stage: Any = rows[index]
        return not (stage.errors or stage.open), -(stage.total_s or 0)

    return [rows[index] for index in sorted(sorted(range(len(rows)), key=rank)[:limit])]
