"""Where in the code something stands, or failed."""

from msgspec import Struct

from otel_rl_exporters.format.frames import Frame

__all__ = ["Frame", "Freeze", "LoopBlock", "Raised", "Stack"]


class Stack(Struct, frozen=True):
    """Frames from the innermost out. Equal stacks compare and hash alike."""

    frames: tuple[Frame, ...]

    @property
    def user_frame(self) -> Frame | None:
        """The innermost frame of the user's own code."""
        return next((frame for frame in self.frames if frame.user), None)

    @property
    def place(self) -> Frame | None:
        """The frame for a headline: the user's, or else an installed package's, or else Python's own."""
        installed = [frame for frame in self.frames if not frame.is_standard]
        return self.user_frame or next(iter(installed or self.frames), None)


class Freeze(Struct):
    """What a process was doing when its heartbeats stopped."""

    span: int | None  # the innermost that is open in the thread which holds the GIL
    certain: bool  # of `span`
    stack: Stack | None
    no_stack: str | None  # why not, and what would give one


class LoopBlock(Struct):
    """An event loop that one heartbeat found blocked."""

    writer: str
    loop: int
    at_s: float
    lag_s: float
    span: int | None  # the innermost of the task that was running
    stack: Stack | None
    current: bool  # it is in the process's latest heartbeat


class Raised(Struct):
    """Where a span's exception came from."""

    stack: Stack
    cause: str | None  # the exception at the root of its chain
    cause_stack: Stack | None
