"""Who has taken the slots of each semaphore, asyncio lock, or queue that serves as a pool."""

import weakref
from typing import Any

MAX_HELD = 4096

Holder = Any  # a weak reference to a task, or a thread's `ident`


class Ledger:
    """It keeps no account of one that is given back by others than those who took it: that is a signal."""

    __slots__ = ("held", "is_pool", "is_signal", "slots")

    def __init__(self, slots: int | None) -> None:
        self.slots = slots
        self.held: list[tuple[Holder, str | None]] = []  # each with its rollout
        self.is_pool = False  # it was taken by `with`, or a taker has given it back
        self.is_signal = False

    def take(self, holder: Holder, rollout: str | None) -> None:
        self.held.append((holder, rollout))
        if len(self.held) > MAX_HELD:
            self._give_up()

    def give_back(self, holder: Holder, rollout: str | None) -> None:
        held = self.held
        entry = (holder, rollout)
        if entry not in held:
            alike = (each for each in held[::-1] if each[0] == holder or (rollout and each[1] == rollout))
            found = next(alike, None)
            if found is None:
                self._give_up()
                return
            entry = found
        self.is_pool = True
        held.remove(entry)

    def _give_up(self) -> None:
        self.is_signal = True
        self.held = []


ledgers: "weakref.WeakKeyDictionary[Any, Ledger]" = weakref.WeakKeyDictionary()
