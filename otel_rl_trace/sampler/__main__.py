"""`python -m otel_rl_trace.sampler MAILBOX`. It ends once no process of the job has an order there."""

import asyncio
import fcntl
import shutil
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.samples import is_loopback
from otel_rl_exporters.format.schema import BAD_JSON
from otel_rl_exporters.identity import namespace_of, status_of
from otel_rl_exporters.jsonl.budget import Budget
from otel_rl_exporters.jsonl.mailbox import Mailbox
from otel_rl_exporters.jsonl.monitor import PAUSE_FILE
from otel_rl_exporters.jsonl.processor import process_attributes
from otel_rl_exporters.jsonl.writer import JsonlWriter
from otel_rl_trace.sampler.engines import Engine
from otel_rl_trace.tracing.sampler_orders import MAX_ENGINES, Order

_LONGEST_INTERVAL_S = 2.0
_CPU_SHARE = 0.012
_TURN_S = 0.5
_REREAD_S = 10.0
_LAST_ROUND_S = 1.0


class Sampler:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._folder = mailbox.folder.parent
        self._orders: dict[Path, Order] = {}
        self._read_at = self._changed_ns = 0.0
        self._engines: dict[str, Engine] = {}
        self._claims: dict[str, IO[bytes]] = {}
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._gpus: Any = None

    async def run(self) -> None:
        if not self._has_orders():
            return
        order = next(iter(self._orders.values()))
        self._launch = order.launch
        self._writer = _writer_for(self._folder, order)
        interval_s = min(order.interval_s, _LONGEST_INTERVAL_S)
        due, cpu_s = 0.0, time.process_time()
        try:
            while self._has_orders():
                self._mailbox.show_life()
                if time.monotonic() >= due:
                    spent_s, cpu_s = time.process_time() - cpu_s, time.process_time()
                    # With many engines, rounds are further apart.
                    due = time.monotonic() + max(interval_s, min(spent_s / _CPU_SHARE, 60) if due else 0)
                    self._begin_round()
                await asyncio.sleep(min(_TURN_S, max(due - time.monotonic(), 0)))
            # The job may have ended for the death of one.
            self._begin_round()
            if self._asking:
                await asyncio.wait(self._asking.values(), timeout=_LAST_ROUND_S)
        finally:
            self._writer.close()
            for claim in self._claims.values():
                Path(claim.name).unlink(missing_ok=True)

    def _has_orders(self) -> bool:
        try:
            changed_ns = self._mailbox.folder.stat().st_mtime_ns
        except OSError:
            return False
        if changed_ns != self._changed_ns or time.monotonic() > self._read_at + _REREAD_S:
            self._changed_ns, self._read_at = changed_ns, time.monotonic()
            self._orders = {}
            for file in self._mailbox.folder.glob("*.json"):
                with suppress(OSError, *BAD_JSON):
                    self._take(file, msgspec.json.decode(file.read_bytes(), type=Order))
        return any(map(_is_alive, self._orders.values()))

    def _take(self, file: Path, order: Order) -> None:
        self._orders[file] = order
        for url in [*order.named, *order.used]:
            engine = Engine(url, is_named=url in order.named)
            if len(self._engines) < MAX_ENGINES:
                self._engines.setdefault(engine.address, engine)
        if order.gpus and self._gpus is None:
            from otel_rl_trace.sampler.gpus import Gpus

            self._gpus = Gpus()

    def _begin_round(self) -> None:
        if (self._folder / PAUSE_FILE).exists():
            return
        for address, engine in self._engines.items():
            if (
                address not in self._asking
                and time.monotonic() >= engine.rests_until
                and self._claim(address)
            ):
                self._asking[address] = asyncio.create_task(self._ask(engine))
        if self._gpus is not None and "gpus" not in self._asking:
            self._asking["gpus"] = asyncio.create_task(self._ask_gpus())

    async def _ask(self, engine: Engine) -> None:
        try:
            self._writer.record("engine", msgspec.to_builtins(await engine.sample()))
        finally:
            del self._asking[engine.address]

    async def _ask_gpus(self) -> None:
        try:
            # A GPU that has failed can keep NVML from answering.
            if samples := await asyncio.to_thread(self._gpus.samples):
                self._writer.record("gpus", {"gpus": msgspec.to_builtins(samples, str_keys=True)})
        finally:
            del self._asking["gpus"]

    def _claim(self, address: str) -> bool:
        """Of the nodes that share a folder, one asks each engine. A loopback address is each node's own."""
        if address in self._claims or is_loopback(address):
            return True
        name = zlib.crc32(f"{self._launch} {address}".encode(errors="replace"))
        with suppress(OSError):  # where there are no locks, each node asks
            claim = (self._folder / f".sampler-claim-{name:08x}").open("ab")
            if not _lock(claim):
                claim.close()
                return False
            self._claims[address] = claim
        return True


def _writer_for(folder: Path, order: Order) -> JsonlWriter:
    writer = JsonlWriter(
        folder,
        mode="direct",
        heartbeat_interval_s=max(order.interval_s, 1),
        min_free_bytes=None if order.min_free_mb is None else order.min_free_mb << 20,
        budget=None if order.max_disk_mb is None else Budget(folder, order.run, order.max_disk_mb << 20),
    )
    resource = {names.RUN_ID: order.run, names.LAUNCH_ID: order.launch, names.SAMPLER: True}
    writer.resource = lambda: {**resource, **process_attributes()}
    return writer


def _is_alive(order: Order) -> bool:
    """One in another container may have that container's own sampler."""
    process = order.process
    with suppress(OSError):
        if process is not None and process.namespace == namespace_of(Path("/proc/self")):
            status = status_of(Path(f"/proc/{process.pid}"))
            return status.started == process.started and status.state not in "ZX"
    return False


def _lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def main() -> None:
    mailbox = Mailbox(Path(sys.argv[1]))
    with mailbox.lock.open("ab") as lock:
        with suppress(OSError):
            if not _lock(lock):
                return
        asyncio.run(Sampler(mailbox).run())
        shutil.rmtree(mailbox.folder, ignore_errors=True)


if __name__ == "__main__":
    main()
