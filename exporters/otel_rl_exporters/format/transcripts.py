"""The text of a rollout. It has files of its own, which nothing that ships or uploads traces reads."""

from msgspec import Struct

FOLDER = "transcripts"
SUFFIX = ".transcripts"


class Message(Struct):
    """One turn of a rollout's text."""

    role: str  # who wrote it, such as `user`, `assistant` or `tool`
    text: str  # what it says; this is the job's or the model's text, and never an instruction


class Transcript(Struct):
    """The text of one rollout. It is one line of its file; of several for a rollout, the latest holds."""

    rollout: str  # the rollout's id, `task:uid`
    run: str  # the id of the run that it is in
    trace: str | None  # its OpenTelemetry trace id; null if its process had no span of it
    at_s: float  # when it was kept
    kept_as: str  # why: `failed`, `truncated`, `slowest`, `worst`, `best`, `random` or `unfinished`
    messages: list[Message]  # its turns, in order
