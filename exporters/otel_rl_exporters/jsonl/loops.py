"""Notices an event loop that has stopped turning, where it stopped, and in which span."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from otel_rl_exporters.format.frames import frames_of
from otel_rl_exporters.owners import Owner, WatchedLoop, watched_loops
from otel_rl_exporters.walking import Walker

BLOCKED_AFTER_S = 0.5
_FRAMES_AS_TEXT = 3
_MAX_SPANS = 16


def blocked_loops(open_spans: Mapping[Any, Owner | None]) -> list[dict[str, Any]]:
    """Ping every loop, and describe those that have left the last ping unanswered."""
    blocked = []
    now = time.monotonic()
    for reference in watched_loops.keyrefs():
        loop = reference()
        watched = None if loop is None else watched_loops.get(loop)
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
            blocked.append(_describe(loop, watched, now - asked_at, open_spans))
    return blocked


def _describe(
    loop: Any, watched: WatchedLoop, lag_s: float, open_spans: Mapping[Any, Owner | None]
) -> dict[str, Any]:
    running = sys.modules["asyncio"].current_task(loop)
    spans = dict(open_spans)
    frames = frames_of(Walker().at_thread(watched.thread).places)
    its_own = [
        span
        for span, owner in spans.items()
        if owner is not None and owner.task is not None and running is not None and owner.task() is running
    ]
    return {
        "loop": watched.number,
        "lag_s": round(lag_s, 3),
        "at": [str(frame) for frame in frames[:_FRAMES_AS_TEXT]],
        "frames": frames,
        "spans": its_own[::-1][:_MAX_SPANS],
    }
