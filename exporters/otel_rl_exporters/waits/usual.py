"""What counts as overdue inside a process, which knows no baselines."""

from collections.abc import Hashable

STANDING_S = 2.0
_MAX_PLACES = 1000


class Usual:
    """A stay is overdue once it is longer than all but one of those at its place that have ended.

    One earlier stall then hides no later one, and a healthy job soon has nothing to look up.
    """

    def __init__(self) -> None:
        self._longest: dict[Hashable, list[float]] = {}

    def is_overdue(self, place: Hashable, stay_s: float) -> bool:
        return stay_s >= STANDING_S and stay_s > self._longest.get(place, [0.0])[0]

    def note_end(self, place: Hashable, stay_s: float) -> None:
        if stay_s < STANDING_S:
            return
        if len(self._longest) >= _MAX_PLACES:
            self._longest.clear()
        self._longest[place] = sorted([*self._longest.get(place, [0.0, 0.0]), stay_s])[-2:]
