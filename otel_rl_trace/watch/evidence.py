"""Saves what a bug report needs, while the job still stands as it was found."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from otel_rl_trace.analysis.results.phrases import printable, stage_name
from otel_rl_trace.analysis.results.stacks import Frame
from otel_rl_trace.analysis.results.stuck import Stuck
from otel_rl_trace.config import environment

_SHARED_FOR_S = 60.0  # alerts that come together, as when a node dies, have one folder
_PAGE_DETAIL_S = 5.0  # a stuck job keeps its GPUs until the page is done
_PAGE_TIMEOUT_S = 120.0
_MOST_NAMED = 20


class Evidence:
    """`describe` gives `stuck`'s answer as the command prints it."""

    def __init__(
        self, folder: Path, location: str, describe: Callable[[Stuck], str], tell: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._location = location
        self._describe = describe
        self._tell = tell
        self._last: dict[str | None, tuple[float, Path]] = {}
        self._pages: list[tuple[float, subprocess.Popen[bytes]]] = []

    def lately_saved(self, run: str | None) -> Path | None:
        saved_at, folder = self._last.get(run, (0.0, None))
        return folder if time.monotonic() - saved_at < _SHARED_FOR_S else None

    def save(self, run: str | None, code: str, answer: Stuck) -> Path | None:
        """The new folder, or None if it cannot be written. Its page follows from another process."""
        name = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"\W", "_", code)
        folder = self._folder / name
        as_json = msgspec.json.format(msgspec.json.encode(answer, enc_hook=str))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "stuck.json").write_bytes(as_json)
            (folder / "stuck.txt").write_text(self._describe(answer), encoding="utf-8")
            (folder / "stacks.txt").write_text(_stacks(answer), encoding="utf-8")
            self._begin_page(run, folder / "page.html")
        except OSError as error:
            self._tell(f"Cannot save the evidence in {folder}: {error.strerror}.")
            return None
        self._last = {run: (time.monotonic(), folder)}
        return folder

    def tend(self, wait_s: float | None = None) -> None:
        """Collect the pages that are done, and end those that take too long, or longer than `wait_s` more."""
        deadline = time.monotonic() + (wait_s or 0)
        for began, process in list(self._pages):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            if wait_s is not None or time.monotonic() - began > _PAGE_TIMEOUT_S:
                process.kill()
                process.wait()
            if process.returncode is not None:
                self._pages.remove((began, process))
            if process.returncode:
                self._tell("The evidence has no page.html; `otel-rl-trace view -o` makes one.")

    def _begin_page(self, run: str | None, page: Path) -> None:
        command = [sys.executable, "-m", "otel_rl_trace", "view", "--recent", f"--output={page}"]
        command.append(f"--time-limit={_PAGE_DETAIL_S}")
        if run is not None:
            command.append(f"--run={run}")
        process = subprocess.Popen(
            [*command, "--", self._location],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ | environment.OFF,
        )
        self._pages.append((time.monotonic(), process))


def _stacks(answer: Stuck) -> str:
    """Each distinct stack once, with what stands there."""
    standing: dict[tuple[Frame, ...], list[str]] = {}
    for item in answer.stuck:
        if item.stack:
            name = f"{item.what} in {stage_name(item.stage)}: {item.verdict}"
            standing.setdefault(item.stack, []).append(name)
    for finding in answer.diagnoses:
        stack = finding.evidence.get("stack")
        if isinstance(stack, tuple) and stack:
            standing.setdefault(stack, [finding.text])
    lines = []
    for stack, names in standing.items():
        lines += names[:_MOST_NAMED]
        if more := len(names[_MOST_NAMED:]):
            lines.append(f"and {more:,} more")
        lines += [f"    {frame}" for frame in stack]
        lines.append("")
    return "\n".join(map(printable, lines)) or "Nothing that is open has had its stack recorded.\n"
