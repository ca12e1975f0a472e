"""Holds each rollout's text until it has ended, and keeps those that are worth reading.

The job's threads only add to a queue. The writer's thread does the rest.
"""

import heapq
import math
import os
import threading
import time
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from otel_rl_exporters.format.attributes import FINISH_REASONS, REWARD
from otel_rl_exporters.format.schema import RolloutLine
from otel_rl_exporters.format.transcripts import Message, Transcript
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.sinks import EncodedLine
from otel_rl_trace.tracing.transcripts.files import Files
from otel_rl_trace.tracing.transcripts.messages import messages_of

ROUND_S = 10.0
SETTLED_S = 2.0  # a reward may follow in a span of its own
UNFINISHED_S = 30.0
MOST_FAILED = 8  # in a round
MOST_OF_A_KIND = 2
RANDOM_SHARE = 0.02
_MAX_CHARACTERS = 2**26  # in memory
_MAX_ROLLOUTS = 50_000
_LATER_NEWS = ("failed", "worst", "best")  # reasons for which one is written again

_guard = Guard("writing transcripts")


@dataclass(slots=True)
class _Rollout:
    id: str
    heard_s: float = 0
    trace: str | None = None
    open: set[str | None] = field(default_factory=set)
    first_s: float = math.inf
    last_s: float = 0
    reward: float | None = None
    has_failed: bool = False
    is_truncated: bool = False
    messages: list[Message] = field(default_factory=list)
    size: int = 0
    is_written: bool = False  # with these messages


class Keeper:
    """A sink, since the lines say how each rollout went."""

    def __init__(self, files: Files, run: str) -> None:
        self._files = files
        self._run = run
        self._pid = os.getpid()
        self._news: deque[RolloutLine | tuple[str, list[Message]]] = deque(maxlen=10 * _MAX_ROLLOUTS)
        self._rollouts: OrderedDict[str, _Rollout] = OrderedDict()  # the longest silent first
        self._size = 0
        self._open = 0  # rollouts
        self._next_round_s = time.monotonic() + ROUND_S
        self._tending = threading.Lock()

    def offer(self, rollout: str, messages: Any) -> None:
        self._queue((rollout, messages_of(messages)))

    def take(self, encoded: EncodedLine) -> None:
        if isinstance(encoded.line, RolloutLine):
            self._queue(encoded.line)

    def flush(self, timeout_s: float) -> bool:
        return True

    def close(self) -> bool:
        return True

    def tend(self, *, is_last: bool = False) -> None:
        if self._pid != os.getpid() or not self._tending.acquire(timeout=1):
            return
        try:
            with _guard, ignoring(OSError):  # a full disk is told of elsewhere
                # Ray kills its workers when a job ends, so a batch that is done does not wait.
                is_done = self._read_the_news() and self._size > 0
                is_full = self._size > _MAX_CHARACTERS or len(self._rollouts) > _MAX_ROLLOUTS
                if is_last or is_full or is_done or time.monotonic() >= self._next_round_s:
                    self._next_round_s = time.monotonic() + ROUND_S
                    self._files.write(self._round(is_last, is_full, is_done))
        finally:
            self._tending.release()

    def _queue(self, news: RolloutLine | tuple[str, list[Message]]) -> None:
        if self._pid != os.getpid():  # what a forked child inherited is its parent's to write
            Keeper.__init__(self, self._files, self._run)
        self._news.append(news)

    def _read_the_news(self) -> bool:
        """True if no rollout was open at some moment since the last call."""
        was_idle = False
        for _ in range(len(self._news)):
            news = self._news.popleft()
            key = news[0] if isinstance(news, tuple) else news.trace_id
            rollout = self._rollouts.setdefault(key, _Rollout(key))
            self._rollouts.move_to_end(key)
            rollout.heard_s = time.monotonic()
            if isinstance(news, tuple):
                size = sum(len(each.text) for each in news[1])
                self._size += size - rollout.size
                rollout.messages, rollout.size, rollout.is_written = news[1], size, False
            else:
                self._open -= bool(rollout.open)
                _note(rollout, news)
                self._open += bool(rollout.open)
                was_idle |= not self._open
        return was_idle or not self._open

    def _round(self, is_last: bool, is_full: bool, is_done: bool) -> list[Transcript]:
        now = time.monotonic()
        ended, late = [], []
        for rollout in list(self._rollouts.values()):
            is_over_limit = self._size > _MAX_CHARACTERS or len(self._rollouts) > _MAX_ROLLOUTS
            if rollout.open and not is_over_limit:
                if not rollout.is_written and (is_last or now - rollout.heard_s > UNFINISHED_S):
                    late.append(rollout)
            elif is_last or is_full or (rollout.messages and _is_settled(rollout, now)):
                ended.append(self._rollouts.pop(rollout.id))
                self._size -= rollout.size
                self._open -= bool(rollout.open)
            elif is_done:
                ended.append(rollout)  # and it stays, since a reward may follow
        chosen = {each.id: (each, "unfinished") for each in [it for it in late if it.messages][:MOST_FAILED]}
        for reason, rollouts in _worth_reading([each for each in ended if each.messages]):
            for rollout in rollouts:
                if not rollout.is_written or reason in _LATER_NEWS:
                    chosen.setdefault(rollout.id, (rollout, reason))
        for rollout, _ in chosen.values():
            rollout.is_written = True
        return [
            Transcript(each.id, self._run, each.trace, time.time(), reason, each.messages)
            for each, reason in chosen.values()
        ]


def _is_settled(rollout: _Rollout, now: float) -> bool:
    return rollout.reward is not None or rollout.has_failed or now - rollout.heard_s > SETTLED_S


def _note(rollout: _Rollout, line: RolloutLine) -> None:
    if (otel := line.otel) is None:
        return
    rollout.trace = otel.trace
    rollout.first_s = min(rollout.first_s, line.timestamp_s)
    rollout.last_s = max(rollout.last_s, line.timestamp_s)
    (rollout.open.add if otel.kind == "start" else rollout.open.discard)(otel.span)
    rollout.has_failed |= otel.outcome == "error" or line.status == "failed"
    attrs: dict[str, Any] = otel.attrs or {}
    rollout.is_truncated |= line.status == "truncated" or attrs.get(FINISH_REASONS) == ["length"]
    reward = attrs.get(REWARD)
    if isinstance(reward, int | float):
        rollout.reward = reward
    rollout.has_failed |= reward in ("nan", "inf", "-inf")


def _worth_reading(ended: list[_Rollout]) -> Iterator[tuple[str, list[_Rollout]]]:
    scored = [each for each in ended if each.reward is not None]
    yield "failed", [each for each in ended if each.has_failed][:MOST_FAILED]
    yield "truncated", [each for each in ended if each.is_truncated][:MOST_OF_A_KIND]
    yield "worst", heapq.nsmallest(MOST_OF_A_KIND, scored, key=lambda each: each.reward or 0)
    yield "best", heapq.nlargest(MOST_OF_A_KIND, scored, key=lambda each: each.reward or 0)
    yield "slowest", heapq.nlargest(MOST_OF_A_KIND, ended, key=lambda each: each.last_s - each.first_s)
    # By its id, which leaves the job's random state alone.
    yield "random", [each for each in ended if zlib.crc32(each.id.encode()) < RANDOM_SHARE * 2**32]
