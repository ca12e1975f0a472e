"""What a process asks of its node's sampler, which is a process of its own. The two talk through files."""

import importlib.util
import os
import socket
import time
import zlib
from functools import cache
from pathlib import Path

import msgspec

from otel_rl_exporters.guard import Guard
from otel_rl_exporters.identity import Identity, own_identity
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.jsonl.mailbox import Mailbox
from otel_rl_trace.config.settings import split_urls
from otel_rl_trace.tracing import detached
from otel_rl_trace.tracing.pipeline import Pipeline

DRIVER_FILE = "/dev/nvidiactl"
MAX_ENGINES = 1024
_CHECK_S = 5.0

_guard = Guard("looking after the sampler")


class Order(msgspec.Struct):
    """It holds for as long as its process lives, or until that removes it."""

    process: Identity | None
    run: str
    launch: str
    interval_s: float
    min_free_mb: int | None
    max_disk_mb: int | None
    gpus: bool
    named: list[str]
    used: list[str]


class Orders:
    """One process's part. Only the writer's thread touches the files."""

    def __init__(self, pipeline: Pipeline) -> None:
        assert pipeline.writer is not None
        self.pipeline = pipeline
        self.used: dict[str, None] = {}
        self._folder = pipeline.writer.folder
        node = zlib.crc32(f"{socket.gethostname()} {pipeline.launch_id}".encode(errors="replace"))
        self._mailbox = Mailbox(self._folder / f".sampler-{node:08x}")
        self._written: tuple[int, int] | None = None
        self._next_check = 0.0

    def tend(self) -> None:
        config = self.pipeline.config
        gpus = config.sample_gpus and _has_gpus()
        state = os.getpid(), len(self.used)
        is_due = state != self._written or time.monotonic() >= self._next_check
        if not (is_due and (gpus or self.used or config.engine_urls) and os.path.isdir(self._folder)):
            return
        self._next_check = time.monotonic() + _CHECK_S
        with _guard, ignoring(OSError):  # a full disk is told of elsewhere
            if state != self._written or not self._file().exists():
                self._written = state
                order = Order(
                    own_identity(),
                    self.pipeline.run_id,
                    self.pipeline.launch_id,
                    config.heartbeat_interval_s,
                    config.min_free_mb,
                    config.max_disk_mb,
                    gpus,
                    split_urls(config.engine_urls or ""),
                    list(self.used),
                )
                with ignoring(FileExistsError):
                    os.mkdir(self._mailbox.folder)
                partial = self._file().with_suffix(".part")
                partial.write_bytes(msgspec.json.encode(order))
                partial.replace(self._file())
            if self._mailbox.should_start_one():
                detached.start("otel_rl_trace.sampler", self._mailbox.folder)

    def withdraw(self) -> None:
        if self._written is not None:
            with ignoring(OSError):
                self._file().unlink()

    def _file(self) -> Path:
        return self._mailbox.folder / f"{os.getpid()}.json"


_orders: Orders | None = None


def start(pipeline: Pipeline) -> None:
    global _orders
    _orders = None
    if pipeline.writer is not None:
        _orders = Orders(pipeline)
        pipeline.writer.on_check.append(_orders.tend)
        pipeline.writer.on_close.append(_orders.withdraw)


def add_engine(url: str) -> None:
    """One that has answered a generation call, and has shown what it is."""
    orders = _orders
    if orders is None or url in orders.used or len(orders.used) >= MAX_ENGINES:
        return
    writer = orders.pipeline.writer
    if orders.pipeline.config.sample_engines and writer is not None and not writer.closed:
        orders.used[url] = None
        writer.start()  # a proxy may have no span


@cache
def _has_gpus() -> bool:
    return os.path.exists(DRIVER_FILE) and importlib.util.find_spec("pynvml") is not None
