"""All that the viewer remembers between two requests."""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
# Until the files are read again; for good; or for as long as a page keeps asking.
Lifetime = Literal["read", "viewer", "watched"]

_QUICK_S = 0.15


class _Entry(NamedTuple):
    value: Any
    lifetime: Lifetime
    made_at_s: float
    took_s: float


class Cache:
    """Values by key, each kept for its `Lifetime`."""

    def __init__(self, refresh_interval_s: float) -> None:
        self._refresh_interval_s = refresh_interval_s
        self._entries: dict[Hashable, _Entry] = {}
        self._coming: set[Hashable] = set()
        self._background = ThreadPoolExecutor(1)

    def get(self, key: Hashable, compute: Callable[[], T], lifetime: Lifetime = "read") -> T:
        """The value under `key`, which `compute` makes if there is none."""
        entry = self._entries.get(key) or self._make(key, compute, lifetime)
        value: T = entry.value
        return value

    def get_without_waiting(self, key: Hashable, compute: Callable[[], T]) -> T:
        """A new value; or, if making one is slow and a page is watching, the last while the next is made."""
        entry = self._entries.get(key)
        if entry is None or not self._is_worth_serving(entry):
            entry = self._make(key, compute, "watched")
        elif key not in self._coming and time.monotonic() - entry.made_at_s > entry.took_s:
            # It rests as long as the work took, so that the viewer never keeps a core busy.
            self._coming.add(key)
            self._background.submit(self._make, key, compute, "watched")
        value: T = entry.value
        return value

    def files_were_read(self) -> None:
        """Forget what has run out."""
        for key, entry in list(self._entries.items()):
            is_unwatched = entry.lifetime == "watched" and not self._is_worth_serving(entry)
            if entry.lifetime == "read" or is_unwatched:
                self._entries.pop(key, None)

    def _is_worth_serving(self, entry: _Entry) -> bool:
        watched_s = 2 * self._refresh_interval_s + 1 + 3 * entry.took_s
        return entry.took_s >= _QUICK_S and time.monotonic() - entry.made_at_s <= watched_s

    def _make(self, key: Hashable, compute: Callable[[], object], lifetime: Lifetime) -> _Entry:
        began_s = time.monotonic()
        try:
            value = compute()
            entry = _Entry(value, lifetime, time.monotonic(), time.monotonic() - began_s)
            self._entries[key] = entry
            return entry
        finally:
            self._coming.discard(key)
