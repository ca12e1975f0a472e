"""The watcher beside `run`'s job. It is a process of its own, so that nothing it does can end the job."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import msgspec

from otel_rl_trace.analysis import InputError
from otel_rl_trace.cli.output import say
from otel_rl_trace.cli.watch import keep_watch
from otel_rl_trace.config import environment
from otel_rl_trace.watch.options import STUCK, Options

_LAST_LOOK_S = 60.0
_MOST_STARTS = 4
_CODE = "import sys; from otel_rl_trace.cli.beside import main; sys.exit(main())"


class Beside:
    """`run`'s end of it."""

    def __init__(self, options: Options) -> None:
        if options.metrics_port:
            _require_free(options.metrics_host, options.metrics_port)
        self._options = options
        self._starts = 0
        self._process = self._start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def finds_it_stuck(self) -> bool:
        """Whether the watcher has saved the evidence, and wants the job ended. One that died is replaced."""
        code = self._process.poll()
        if code is None or code == STUCK or self._starts > _MOST_STARTS:
            return code == STUCK
        self._hang_up()
        if self._starts < _MOST_STARTS:
            _tell(f"the watcher ended with code {code}, and is started again.")
            self._process = self._start()
        else:
            _tell(f"the watcher ended with code {code} again. The job goes on, unwatched.")
            self._starts += 1
        return False

    def close(self) -> None:
        """Let it take its last look."""
        self._hang_up()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_LAST_LOOK_S)
        finally:
            self._process.kill()
            self._process.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        """The options go by pipe, so that a webhook's URL is not in its arguments."""
        self._starts += 1
        process = subprocess.Popen(
            [sys.executable, "-c", _CODE],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=os.environ | environment.OFF,
            start_new_session=True,
            bufsize=0,
        )
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(self._options) + b"\n")
        return process

    def _hang_up(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()


def main() -> int:
    """The watcher's end. The end of its standard input says that the job has ended."""
    options = msgspec.json.decode(sys.stdin.buffer.readline(), type=Options)
    ending = threading.Event()

    def wait_for_the_end() -> None:
        os.read(0, 1)
        ending.set()

    threading.Thread(target=wait_for_the_end, daemon=True).start()
    try:
        return keep_watch(options, ending)
    except InputError as error:
        _tell(str(error))
        return 2


def _require_free(host: str, port: int) -> None:
    """Before the job starts, while a mistake still costs nothing."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _tell(message: str) -> None:
    with suppress(OSError):
        say(f"otel-rl-trace: {message}", stderr=True)
