"""The text of a rollout. It has files of its own, which nothing that ships or uploads traces reads."""

from msgspec import Struct

FOLDER = "transcripts"
SUFFIX = ".transcripts"


class Message(Struct):
    role: str
    text: str


class Transcript(Struct):
    """One line of such a file. Of several for one rollout, the latest holds."""

    rollout: str
    run: str
    trace: str | None  # None if its process had no span of it
    at_s: float
    kept_as: str  # failed, truncated, slowest, worst, best, random or unfinished
    messages: list[Message]
