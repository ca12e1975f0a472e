"""Keeps a driver from ending its job while workers still have spans to send.

Ray kills a job's actors without running `atexit`. So a worker holds a lease while it has a backlog, and
the driver waits for the leases.
"""

import itertools
import os
import time

from otel_rl_exporters.guard import Guard
from otel_rl_exporters.sender import LONGEST_WAIT_S, PATIENCE_S, Backlog
from otel_rl_trace.integrations.ray import job
from otel_rl_trace.tracing.pipeline import Pipeline

_PREFIX = b"otlp/"
_GRACE_S = 0.25  # for a worker whose last span has only just ended to take its lease
_POLL_S = 0.02

_guard = Guard("waiting for workers to send their spans")


class Lease(Backlog):
    def __init__(self) -> None:
        worker = job.connected_worker()
        self._board = None if worker is None or job.is_driver(worker) else job.Board(worker)
        self._key = _PREFIX + os.urandom(8).hex().encode()
        self._renewals = itertools.count()

    def waiting(self) -> None:
        if self._board is not None:
            self._board.put(self._key, b"%d" % next(self._renewals))

    def cleared(self) -> None:
        if self._board is not None:
            self._board.delete(self._key)


def wait_for_workers(pipeline: Pipeline | None) -> None:
    """Wait until no lease is left, or none is being renewed, as when the collector is down."""
    with _guard:
        worker = job.connected_worker()
        sender = pipeline and pipeline.sender
        if (
            worker is None
            or not job.is_driver(worker)
            or (pipeline and not sender)
            or (sender and sender.gave_up)
        ):
            return
        board = job.Board(worker)
        began = last_change = time.monotonic()
        seen = board.under(_PREFIX)
        while (now := time.monotonic()) - last_change < PATIENCE_S and now - began < LONGEST_WAIT_S:
            if not seen and now - began >= _GRACE_S:
                return
            time.sleep(_POLL_S)
            leases = board.under(_PREFIX)
            # A new lease is no sign that the collector answers; a renewed one is.
            if any(seen.get(key, b"0") != renewal for key, renewal in leases.items()):
                last_change = time.monotonic()
            seen = leases
