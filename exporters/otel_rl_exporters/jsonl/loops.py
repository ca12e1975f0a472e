"""Notices an event loop that has stopped turning, and where it stopped."""

import itertools
import sys
import threading
import time
import weakref
from typing import Any

from otel_rl_exporters.format.values import clean_text

BLOCKED_AFTER_S = 0.5
_FRAMES = 3


class _Watched:
    def __init__(self, number: int) -> None:
        self.number = number
        self.thread = threading.get_ident()
        self.asked_at: float | None = None

    def answer(self) -> None:
        self.asked_at = None


_loops: "weakref.WeakKeyDictionary[Any, _Watched]" = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)


def watch_running_loop() -> int | None:
    """The number of this thread's running event loop, which is watched from now on."""
    # A process that has not imported asyncio has no loop, and should not pay for the import.
    asyncio = sys.modules.get("asyncio")
    loop = asyncio._get_running_loop() if asyncio is not None else None
    if loop is None:
        return None
    watched = _loops.get(loop)
    if watched is None:
        watched = _loops[loop] = _Watched(next(_numbers))
    return watched.number


def blocked_loops() -> list[dict[str, Any]]:
    """Ping every loop, and describe those that have left the last ping unanswered."""
    blocked = []
    now = time.monotonic()
    for reference in _loops.keyrefs():
        loop = reference()
        watched = None if loop is None else _loops.get(loop)
        if loop is None or watched is None:
            continue
        asked_at = watched.asked_at
        if not loop.is_running():
            watched.asked_at = None
        elif asked_at is None:
            watched.asked_at = now
            try:
                loop.call_soon_threadsafe(watched.answer)
            except RuntimeError:  # closed since we looked
                watched.asked_at = None
        elif now - asked_at > BLOCKED_AFTER_S:
            lag_s = round(now - asked_at, 3)
            blocked.append({"loop": watched.number, "lag_s": lag_s, "at": _stack(watched.thread)})
    return blocked


def _stack(thread: int) -> list[str]:
    places: list[str] = []
    frame = sys._current_frames().get(thread)
    while frame is not None and len(places) < _FRAMES:
        code = frame.f_code
        places.append(clean_text(f"{code.co_name} ({code.co_filename}:{frame.f_lineno})"))
        frame = frame.f_back
    return places
