"""An encoded line on its way to the places that keep it."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from otel_rl_exporters.format.schema import Line
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.owners import Owner

_guard = Guard("keeping an event")


class Parcel(Struct, gc=False):
    """It remembers how far it got, so a delivery that was interrupted can be taken up again."""

    line: Line
    data: bytes
    owner: Owner | None = None  # of a span that starts
    taken: int = 0  # by this many sinks


class Sink(Protocol):
    """A place that keeps lines: the files, OTLP, or memory."""

    def take(self, parcel: Parcel) -> None:
        """Keep a line. It is called in the job's threads, so it must be quick.

        A sink that adds 1 to `parcel.taken` as it keeps the line, with no call or branch between the two,
        gets each exactly once: Python runs signal handlers only at those. Any other may see one twice.
        """

    def flush(self, timeout_s: float) -> bool:
        """Wait for the lines taken so far. False if they are late or were refused."""

    def close(self) -> bool:
        """Finish for good. False if something was lost."""


def deliver(parcel: Parcel, sinks: Sequence[Sink]) -> None:
    """Hand `parcel` to each sink that does not have it yet."""
    position = parcel.taken
    if position:
        sinks = sinks[position:]
    for sink in sinks:
        try:
            sink.take(parcel)
        except Exception as fault:
            _guard.caught(fault)
        position += 1
        parcel.taken = position
