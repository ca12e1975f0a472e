"""Finds a rollout's transcript in a local trace folder."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_exporters.format.transcripts import FOLDER, SUFFIX, Transcript


def transcript_of(location: str, rollout: str, run: str | None, trace: str | None) -> Transcript | None:
    """None if none was kept, or if it is another user's."""
    found: list[Transcript] = []
    with suppress(OSError):
        for file in Path(location, FOLDER).glob(f"*{SUFFIX}"):
            with suppress(OSError):  # it has given way to a newer one
                found += _in_file(file, file.stat().st_size, rollout)
    its = [each for each in found if each.trace == trace or (each.trace is None and each.run == run)]
    return max(its, key=lambda each: each.at_s, default=None)


@lru_cache(maxsize=4096)
def _in_file(file: Path, size: int, rollout: str) -> tuple[Transcript, ...]:
    """The viewer asks again each second, and a file only grows."""
    start = b'{"rollout":%s,' % msgspec.json.encode(rollout)
    found = []
    with file.open("rb") as lines:
        for line in lines:
            if line.startswith(start):
                with suppress(*BAD_JSON):  # its writer was killed
                    found.append(msgspec.json.decode(line, type=Transcript))
    return tuple(found)
