"""Keeps trace folders safe from Ray's `working_dir`, which it zips at each launch and deletes afterwards."""

import os
from pathlib import Path

from otel_rl_exporters.format.shard_names import OTHER_PREFIX, ROLLOUT_PREFIX
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.jsonl.folders import make_folder
from otel_rl_trace.config import notices

_RAY_WORKING_FOLDERS = "/runtime_resources/working_dir_files/"
# Ray can be told to disregard the first, and older versions know nothing of the second.
_IGNORE_FILES = (".gitignore", ".rayignore")
# Only what is ours, since the folder may be the user's own.
_IGNORED = (
    f"{ROLLOUT_PREFIX}*.jsonl*",
    f"{OTHER_PREFIX}*.jsonl*",
    "summary-*.index",
    "/evidence/????????-??????-*",
    *(f".{name}-*" for name in ("alerts", "compacting", "fault", "job", "sampler", "speaker", "upload")),
    "/.launches",
    *(f"/{name}" for name in _IGNORE_FILES),
)


def lasting(folder: str | Path) -> Path:
    """The folder's absolute path. One that Ray would delete is moved to Ray's temporary folder."""
    path = os.path.abspath(os.path.expanduser(folder))
    session, in_job, rest = path.partition(_RAY_WORKING_FOLDERS)
    if not in_job:
        return Path(path)
    moved = Path(session).parent.joinpath("otel-rl-trace", *Path(rest).parts[1:])
    notices.warn(f"Ray deletes a job's working folder, so traces go to {moved} instead.")
    return moved


def keep_out_of_uploads(folder: Path) -> None:
    """If the folder is below the current one, have Ray and git pass over our files in it."""
    with ignoring(OSError):
        if not folder.is_relative_to(os.getcwd()):
            return
        make_folder(folder)
        for name in _IGNORE_FILES:
            with ignoring(FileExistsError), open(folder / name, "x", encoding="utf-8") as file:
                file.write("\n".join(["# Written by otel-rl-trace.", *_IGNORED, ""]))
