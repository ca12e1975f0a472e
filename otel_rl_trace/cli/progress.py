"""What `run` says while its job goes on: what has attached, and whether anything is being recorded."""

import re
import shlex
import time
from contextlib import suppress
from pathlib import Path

from otel_rl_trace.cli.output import say
from otel_rl_trace.config import notices

UNATTACHED_AFTER_S = 30.0  # importing torch and a framework can take nearly as long
UNCALLED_AFTER_S = 90.0  # a framework loads its model before its first step
_LOOKING_FOR_S = 300.0
_LOOKED_AT_BYTES = 2**16


class Progress:
    """It says each thing once."""

    def __init__(self, folder: Path, run_id: str | None, token: str) -> None:
        self._folder = folder
        self._run_id = run_id
        self._token = token
        self._files_before = set(folder.glob("*.jsonl"))
        self._began = time.monotonic()
        self._attached: set[str] = set()
        self._told: set[str] = set()
        self._is_recording = False
        self._untraced: str | None = None

    def begin(self) -> None:
        self.tell(f"Tracing run {self._run_id} into {self._folder}")

    def join(self, run_id: str) -> None:
        if run_id != self._run_id:
            self._run_id = run_id
            self.tell(f"The nodes of this job are one run, {run_id}")

    def look(self) -> None:
        """Say what is new. A long job's folder is large, and may be on a network disk, so we soon stop."""
        if self._is_recording and time.monotonic() - self._began > _LOOKING_FOR_S:
            return
        with suppress(OSError):
            self._tell_of_attached()
            self._is_recording = self._is_recording or any(map(_has_a_span, self._new_files()))
            if not self._is_recording:
                self._tell_of_silence(time.monotonic() - self._began)

    def end(self, command: str) -> None:
        """`command` is the one to read the traces with."""
        with suppress(OSError):
            self._tell_of_attached()
            for warning in notices.end_job(self._folder, self._token):
                self.tell(f"otel-rl-trace: {warning}")
            if self._new_files():
                self.tell(f"Traces of run {self._run_id} are in {self._folder}")
                reading = f"otel-rl-trace {command} {shlex.quote(str(self._folder))}"
                self.tell(f"Read them with: {reading}", keep=reading)
            else:
                self.tell(f"No traces were written to {self._folder}. {self._why_silent()}")

    def _tell_of_attached(self) -> None:
        self._untraced = notices.untraced(self._folder, self._token) or self._untraced
        new = notices.attached(self._folder, self._token) - self._attached
        self._attached |= new
        # Such as `trl[vllm]` beside `trl`.
        new = {each for each in new if "[" not in each or re.sub(r"\[.*]", "", each) not in self._attached}
        if new:
            self.tell(f"Attached to {', '.join(sorted(new))}")

    def _tell_of_silence(self, waited_s: float) -> None:
        if waited_s >= (UNCALLED_AFTER_S if self._attached else UNATTACHED_AFTER_S):
            self.tell(f"Nothing is being recorded in {self._folder} so far. {self._why_silent()}")

    def _why_silent(self) -> str:
        if self._untraced:
            return f"{self._untraced} --functions names other code."
        if self._attached:
            return "No function that we attached to has been called."
        return (
            "The job has imported no framework that we trace and no named function, or otel-rl-trace is not "
            "installed in its Python. `otel-rl-trace doctor` lists the frameworks, and --functions "
            "names other code."
        )

    def has_traces(self) -> bool:
        return bool(self._new_files())

    def _new_files(self) -> set[Path]:
        return set(self._folder.glob("*.jsonl")) - self._files_before

    def tell(self, message: str, keep: str = "") -> None:
        if message not in self._told:
            self._told.add(message)
            # A standard error that is closed, full or has lost its reader costs only the message.
            with suppress(Exception, SystemExit):
                say(message, stderr=True, keep=[self._folder, keep])


def _has_a_span(shard: Path) -> bool:
    """A Ray driver writes heartbeats even if it has none. Only the lines of spans have a stage."""
    with shard.open("rb") as stream:
        return b'"stage":' in stream.read(_LOOKED_AT_BYTES)
