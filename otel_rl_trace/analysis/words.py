"""Numbers as people read them."""

from collections.abc import Mapping
from typing import Any


def seconds(value: float) -> str:
    size = abs(value)
    if size < 0.001:
        return f"{value * 1e6:.0f} us" if size else "0"
    if size < 0.9995:
        return f"{value * 1e3:.1f} ms" if size < 0.00995 else f"{value * 1e3:.0f} ms"
    if size < 120:
        return f"{value:.2f} s" if size < 9.995 else f"{value:.1f} s"
    return f"{value / 60:.1f} min" if size < 7200 else f"{value / 3600:.1f} h"


def whole(value: float) -> str:
    return f"{value:,.0f}"


def percent(share: float) -> str:
    return f"{share * 100:.0f}%" if share >= 0.01 or share == 0 else "<1%"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def times(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio < 100 else f"{ratio:,.0f}x"


def place(row: Mapping[str, Any]) -> str:
    """Such as `RolloutWorker (node7, pid 41)`, from what a row knows of its process."""
    pid = None if row.get("pid") is None else f"pid {row['pid']}"
    process = ", ".join(filter(None, (row.get("host"), pid)))
    return f"{row['actor']} ({process})" if row.get("actor") and process else row.get("actor") or process


def brief(text: str | None, limit: int = 140) -> str:
    line = " ".join((text or "no message").split())
    return line if len(line) <= limit else line[: limit - 3] + "..."
