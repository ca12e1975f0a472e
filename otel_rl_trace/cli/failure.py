"""When `run`'s command fails: records how it ended, and finds the first cause for the job's log."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from otel_rl_exporters import cgroup
from otel_rl_exporters.format.evidence import Exit
from otel_rl_exporters.format.schema import BAD_JSON, FORMAT_VERSION, Otel, OtherLine, encode_lines
from otel_rl_exporters.format.shard_names import OTHER_PREFIX, shard_name
from otel_rl_exporters.jsonl import faults
from otel_rl_trace.analysis.results.finding import Diagnosed
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.config import environment

_LONGEST_ANSWER_S = 20.0
# A job that is asked to end has not failed, and its scheduler will not wait for an answer.
_REQUESTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Failure:
    def __init__(self, folder: Path, run: str, launch: str, program: str) -> None:
        self._folder = folder
        self._run = run
        self._launch = launch
        self._program = os.path.basename(program)
        self._began_s = time.time()
        self._oom_kills = [(time.monotonic(), cgroup.oom_kills() or 0)]  # of the last minute
        self._has_failed = False

    def join(self, run: str, launch: str) -> None:
        self._run, self._launch = run, launch

    def look(self) -> None:
        """An out-of-memory kill long before the end is not its cause."""
        now = time.monotonic()
        recent = [each for each in self._oom_kills[:-1] if now - each[0] < thresholds.CASCADE_S]
        self._oom_kills = [*recent, self._oom_kills[-1], (now, cgroup.oom_kills() or 0)]

    def record(self, pid: int, status: int) -> None:
        """`status` is as `subprocess` gives it. The file has no resource, since we are not of the job."""
        self._has_failed = -status not in _REQUESTS and status - 128 not in _REQUESTS
        host = socket.gethostname()
        self.look()
        command = Exit(pid, self._program, is_command=True, limit_bytes=cgroup.memory_limit_bytes())
        command.code, command.signal = (status, None) if status > 0 else (None, -status)
        command.oom_kills = self._oom_kills[-1][1] - self._oom_kills[0][1]
        ended = {pid: (time.time(), command)}
        for other, fault in self._faults():
            _, each = ended.setdefault(
                other, (min(fault.at_s, time.time()), Exit(other, signal=fault.signal))
            )
            each.frames = fault.frames
        writer = f"run-{os.urandom(6).hex()}"
        lines = []
        for number, (at_s, each) in enumerate(ended.values(), 1):
            each.run, each.launch, each.host = self._run, self._launch, host
            otel = Otel(FORMAT_VERSION, "command", writer, number, data=msgspec.to_builtins(each))
            lines.append(OtherLine(timestamp_s=round(at_s, 6), otel=otel))
        with suppress(OSError):
            (self._folder / shard_name(OTHER_PREFIX, writer, 0)).write_bytes(encode_lines(lines))

    def _faults(self) -> Iterator[tuple[int, faults.Fault]]:
        for pid in faults.pids_in(self._folder):
            fault = faults.fault_of(self._folder, socket.gethostname(), pid)
            if fault is not None and fault.at_s >= self._began_s - thresholds.NOTICEABLE_S:
                yield pid, fault

    def cause_before_any_span(self) -> list[str]:
        """There is no trace to ask, and a fatal signal leaves no traceback in the log."""
        for pid, fault in sorted(self._faults(), key=lambda pair: pair[1].at_s)[:1]:
            place = Stack(tuple(fault.frames)).place
            how = f"crashed with {signal.Signals(fault.signal).name}{f', at {place}' if place else ''}"
            return [f"The job failed. The process with pid {pid} {how}."]
        return []

    def cause(self) -> list[str]:
        """The lines to end the log with. Another process finds them, so that no fault costs the exit code."""
        if not self._has_failed:
            return []
        command = [
            sys.executable,
            "-m",
            "otel_rl_trace",
            "stuck",
            str(self._folder),
            f"--run={self._run}",
            "--json",
        ]
        with suppress(OSError, subprocess.TimeoutExpired, *BAD_JSON):
            answer = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=os.environ | environment.OFF,
                timeout=_LONGEST_ANSWER_S,
            )
            for finding in msgspec.json.decode(answer.stdout, type=Diagnosed).diagnoses[:1]:
                if finding.severity != "info":
                    return [f"The job failed. {finding.text}", finding.advice]
        return []
