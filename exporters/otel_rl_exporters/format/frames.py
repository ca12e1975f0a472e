"""Places in the code, as the files hold them: a file, a line and a function, and never a value."""

import re
from collections.abc import Iterable
from functools import lru_cache
from types import FrameType

from msgspec import Struct

from otel_rl_exporters.format.values import MAX_NAME_BYTES, clean_text

MOST_FRAMES = 24  # of a stack; as many again of the user's are kept from further out
_PATH_BYTES = 512
_OURS = re.compile(
    r"/otel_rl_exporters/|/otel_rl_trace/(tracing|integrations|refit|xtuner|samples|config|cli)/"
    r"|/otel_rl_trace(_startup|/__main__)\.py$"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/|\.pyx$")
_STANDARD = re.compile(r"/lib(64)?/python3\.\d+t?/|^<frozen ")

Place = tuple[str, int, str]  # file, line and function


class Frame(Struct, frozen=True, gc=False):
    """One line of a stack."""

    file: str  # the path of the source file
    line: int  # the line's number in that file
    function: str  # the name of the function that it is in
    user: bool  # false in the standard library and in installed packages

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"

    @property
    def is_standard(self) -> bool:
        """Whether it is in the standard library."""
        return _owner_of(self.file) == "python"


class Raised(Struct, omit_defaults=True, gc=False):
    """Where a span's exception was raised, and the exception at the root of its chain."""

    frames: list[Frame]
    cause: str | None = None
    cause_frames: list[Frame] = []


def place_of(frame: FrameType) -> Place:
    code = frame.f_code
    return code.co_filename, frame.f_lineno or 0, code.co_name


def is_users(frame: FrameType) -> bool:
    return _owner_of(frame.f_code.co_filename) == "user"


def frames_of(places: Iterable[Place], most: int = MOST_FRAMES) -> list[Frame]:
    """Given places from the innermost out, the first `most` and then as many of the user's, without ours."""
    frames: list[Frame] = []
    for file, line, function in places:
        owner = _owner_of(file)
        if owner == "us" or (len(frames) >= most and owner != "user"):
            continue
        name = clean_text(function, MAX_NAME_BYTES)
        frames.append(Frame(clean_text(file, _PATH_BYTES), line, name, owner == "user"))
        if len(frames) == 2 * most:
            break
    return frames


@lru_cache(maxsize=2048)
def _owner_of(file: str) -> str:
    if _OURS.search(file):
        return "us"
    if _INSTALLED.search(file):
        return "library"
    if _STANDARD.search(file):
        return "python"
    return "user"
