"""Runs `run`'s command, and stands in for it towards whoever started us.

The main thread only relays signals and waits. What touches files or the terminal can block or fail, and is
left to another thread.
"""

import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from otel_rl_exporters.format.values import describe_error
from otel_rl_trace.analysis import InputError
from otel_rl_trace.analysis.results.phrases import count_of
from otel_rl_trace.cli import signals, tree
from otel_rl_trace.cli.beside import TURN_S, Beside
from otel_rl_trace.cli.failure import Failure
from otel_rl_trace.cli.progress import Progress
from otel_rl_trace.watch.options import STUCK

_POLL_S = 0.05
_IMPATIENT = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


class Supervisor:
    """`agreed_ids` gives the ids that the job has taken, if any. `finish` is called once it has ended."""

    def __init__(
        self,
        progress: Progress,
        watcher: Beside | None,
        agreed_ids: Callable[[], tuple[str, str] | None],
        finish: Callable[[], None],
        failure: Failure,
    ) -> None:
        self._progress = progress
        self._watcher = watcher
        self._agreed_ids = agreed_ids
        self._finish = finish
        self._failure = failure
        self._code: int | None = None
        self._ids: tuple[str, str] | None = None
        self._is_stuck = False
        self._has_ended = threading.Event()

    def run(self, command: Sequence[str], variables: dict[str, str]) -> int:
        """Returns the exit code for us: the command's, or `STUCK`."""
        with signals.relaying(command) as relay:
            job = _start(command, variables, relay)
            helper = threading.Thread(target=self._accompany, args=(job.pid,), daemon=True)
            helper.start()
            while job.poll() is None and not self._is_stuck:
                relay.pass_on(job.pid)
                watcher_pid = None if self._watcher is None else self._watcher.pid
                tree.reap_orphans(but=(job.pid, *relay.witness_pids, watcher_pid))
                time.sleep(_POLL_S)
            relay.close()
            self._code = None if self._is_stuck else job.poll()
            self._has_ended.set()
            # The signal that ended the job must not cut the last look and upload short. A later one does.
            patient_until_s = time.monotonic() + TURN_S
            while helper.is_alive():
                helper.join(_POLL_S)
                is_impatient = any(
                    each.number in _IMPATIENT and each.at_s > patient_until_s for each in relay.take()
                )
                if is_impatient and not self._is_stuck:
                    break
            code = job.poll()
        if self._is_stuck or code is None:
            return STUCK
        return code if code >= 0 else 128 - code

    def _accompany(self, pid: int) -> None:
        self._progress.begin()
        while not (self._is_stuck or self._has_ended.is_set()):
            with self._going_on():
                self._take_turn(pid)
            self._has_ended.wait(TURN_S)
        self._has_ended.wait()
        with self._going_on():
            self._join_other_nodes()
            if self._code and self._progress.has_traces():
                self._failure.record(pid, self._code)
        with self._going_on():
            self._close_watcher()
        with self._going_on():
            self._end_if_stuck()
        with self._going_on():
            self._finish()
        self._progress.end("stuck" if self._is_stuck else "report")
        with self._going_on():
            cause = (
                self._failure.cause if self._progress.has_traces() else self._failure.cause_before_any_span
            )
            for line in cause() if self._code else []:
                self._progress.tell(line)

    def _take_turn(self, pid: int) -> None:
        self._join_other_nodes()
        if self._watcher is not None:
            self._watcher.take_turn(job_is_running=not tree.is_stopped(pid))
            self._is_stuck = self._watcher.finds_it_stuck
        self._progress.look()
        self._failure.look()

    def _join_other_nodes(self) -> None:
        ids = self._agreed_ids()
        if ids is not None and ids != self._ids:
            self._ids = ids
            self._progress.join(ids[0])
            self._failure.join(*ids)
            if self._watcher is not None:
                self._watcher.join(*ids)

    def _close_watcher(self) -> None:
        if self._watcher is not None:
            self._watcher.close()
            # Our part of the job may have failed because another node has ended its own.
            self._is_stuck |= self._watcher.finds_it_stuck

    def _end_if_stuck(self) -> None:
        if self._is_stuck:
            self._progress.tell("Ending the job, which is stuck.")
            if left := tree.end_descendants():
                self._progress.tell(f"{count_of(left, 'process', 'processes')} of it could not be killed.")

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        """No fault of ours may end the job, or change its exit code."""
        try:
            yield
        except Exception as error:
            self._progress.tell(f"otel-rl-trace: {describe_error(error)}. The job is not affected.")


def _start(
    command: Sequence[str], variables: dict[str, str], relay: signals.Relay
) -> "subprocess.Popen[bytes]":
    share_our_fate = tree.fate_sharing()

    def prepare() -> None:
        share_our_fate()
        relay.restore_in_child()

    try:
        job = subprocess.Popen(command, env=variables, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
    relay.job_began(job.pid)
    return job
