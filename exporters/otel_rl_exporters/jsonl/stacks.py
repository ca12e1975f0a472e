"""Records where the spans that stay open stand, within a budget of time and one of bytes."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from otel_rl_exporters.format.frames import Place, frames_of
from otel_rl_exporters.jsonl.output import Output
from otel_rl_exporters.owners import working_thread
from otel_rl_exporters.walking import Walker

PROCESS = "process"  # stands for a span's id: the thread that began the latest span, or else the main one
REUSED_FOR_S = 300.0  # after this a stack is written out again, so that readers can skip what is older

_CPU_S_A_LOOK = 0.005
_BYTES_A_SECOND = 4096
_BURST_BYTES = 2**20
_BYTES_A_SPAN = 19
_MAX_REMEMBERED = 1000
_LONGEST_WAIT_S = 60.0


class _Sighting(msgspec.Struct, gc=False):
    """What is known of one span. Stacks are known by their hashes."""

    last: int = 0
    since: float = 0.0  # the first look that found it at `last`
    recorded: int = 0
    recorded_at: float = 0.0
    wait_s: float = 0.0  # until a stack that keeps changing is recorded again


class StackRecorder:
    """It goes round the open spans, and looks at those that were already open in the round before.

    A span's first stack is recorded, and then each at which it stays for two looks. One that keeps moving
    is recorded less and less often.
    """

    def __init__(
        self,
        writer: Output,
        record: Callable[[str, dict[str, Any]], None],
        on_stay: Callable[[str, int, float], None],
    ) -> None:
        """`on_stay` is told of a span that is still at a stack: its id, the stack's hash, and since when."""
        self._writer = writer
        self._record = record
        self._on_stay = on_stay
        self._sightings: dict[Any, _Sighting | None] = {}
        self._round: Iterator[Any] = iter(())
        self._written: dict[int, tuple[str, float]] = {}  # each stack's id in the files, and since when
        self._allowance = float(_BURST_BYTES)
        self._looked_at = time.monotonic()

    def look(self) -> None:
        """Go on with the round for a few milliseconds, and begin the next if it is over."""
        now = time.monotonic()
        self._allowance = min(self._allowance + (now - self._looked_at) * _BYTES_A_SECOND, _BURST_BYTES)
        self._looked_at = now
        if self._allowance <= 0:
            return
        deadline = time.thread_time() + _CPU_S_A_LOOK
        walker = Walker()
        seen: dict[str, list[str]] = defaultdict(list)
        walked: dict[object, tuple[Place, ...]] = {}
        try:
            for span in self._round:
                if places := self._places_of(span, walker, walked):
                    self._consider(span, places, seen)
                if self._allowance <= 0 or time.thread_time() > deadline:
                    return
            self._begin_round()
        finally:
            if seen:
                self._record("seen", {"stacks": seen})

    def stands_since(self, span: str) -> float | None:
        """When an open span came to its stack, on the monotonic clock."""
        sighting = self._sightings.get(span)
        return sighting.since if sighting and span in self._writer.open_spans else None

    def forget(self) -> None:
        """Record everything afresh, since earlier records may be lost."""
        self._written.clear()
        self._sightings = {}

    def _begin_round(self) -> None:
        # The newest first: they are the innermost, and the only ones that have no stack yet.
        spans = [*self._writer.open_spans, PROCESS]
        self._sightings = dict(zip(spans, map(self._sightings.get, spans), strict=True))
        self._round = reversed(spans)

    def _places_of(
        self, span: str, walker: Walker, walked: dict[object, tuple[Place, ...]]
    ) -> tuple[Place, ...]:
        if span == PROCESS:
            return walker.at_thread(working_thread(self._writer.last_owner).ident).places
        owner = self._writer.open_spans.get(span)
        if owner is None:
            return ()
        key = (id(owner.task), id(owner.lifetime))
        if key not in walked:
            walked[key] = walker.at_owner(owner).places
        return walked[key]

    def _consider(self, span: str, places: tuple[Place, ...], seen: dict[str, list[str]]) -> None:
        sighting = self._sightings.get(span)
        if sighting is None:
            sighting = self._sightings[span] = _Sighting()
        key = hash(places)
        has_stayed = key == sighting.last
        sighting.last = key
        if not has_stayed:
            sighting.since = self._looked_at
        elif span != PROCESS:
            self._on_stay(span, key, sighting.since)
        is_due = self._looked_at - sighting.recorded_at >= sighting.wait_s
        if key == sighting.recorded or not (has_stayed or is_due):
            return
        sighting.recorded = key
        sighting.recorded_at = self._looked_at
        sighting.wait_s = min(2 * sighting.wait_s + 2, _LONGEST_WAIT_S)
        seen[self._id_of(key, places)].append(span)
        self._allowance -= _BYTES_A_SPAN

    def _id_of(self, key: int, places: tuple[Place, ...]) -> str:
        """Writes the stack out, unless that was done lately."""
        known = self._written.get(key)
        if known is not None and self._looked_at - known[1] < REUSED_FOR_S:
            return known[0]
        if len(self._written) >= _MAX_REMEMBERED:
            self._written.clear()
        frames = frames_of(places)
        encoded = msgspec.json.encode(frames)
        name = hashlib.blake2b(encoded, digest_size=8).hexdigest()
        self._record("stack", {"id": name, "frames": frames})
        self._written[key] = (name, self._looked_at)
        self._allowance -= len(encoded)
        return name
