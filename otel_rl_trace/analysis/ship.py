"""Sends the files' spans over OTLP, each once."""

import fcntl
import os
import time
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

from otel_rl_exporters.otlp import Destination, OtlpClient
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.database import script
from otel_rl_trace.analysis.model.trace_model import TraceModel as Frame
from otel_rl_trace.analysis.outgoing import batches


@dataclass(frozen=True)
class Policy:
    keep_share: float = 1.0  # of the groups that are not failed, slow or stuck
    slow_after_s: float | None = None  # by default, slower than 99% of rollouts
    stuck_after_s: float = 300.0
    run_is_over: bool = False
    shift_to_now: bool = False


@dataclass
class Shipment:
    sent: int = 0
    unfinished: int = 0  # these two are among `sent`, if all was delivered
    markers: int = 0
    already_sent: int = 0
    sampled_out: int = 0
    still_open: int = 0
    undelivered: int = 0
    reason: str | None = None


def ledger_path(trace_path: Path, destination: Destination, policy: Policy) -> Path:
    """Beside the files if we may write there, so that it moves with them."""
    folder = trace_path if trace_path.is_dir() else trace_path.parent
    key = f"{destination} {policy.shift_to_now}"
    if not os.access(folder, os.W_OK):
        state = Path(os.getenv("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
        folder, key = state / "otel-rl-trace", f"{key} {os.path.realpath(folder)}"
    return folder / f".shipped-{blake2b(os.fsencode(key), digest_size=6).hexdigest()}"


class Shipper:
    """The ledger is a line with the time shift, then the id of each span that was delivered."""

    def __init__(self, destination: Destination, ledger: Path, policy: Policy) -> None:
        self._client, self._policy, self._ledger_path = OtlpClient(destination), policy, ledger
        try:
            ledger.parent.mkdir(parents=True, exist_ok=True)
            self._ledger = ledger.open("a+", encoding="ascii", errors="replace")
            fcntl.flock(self._ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another `ship` is sending these files (it holds {ledger})") from None
        except OSError as error:
            raise InputError(
                f"cannot keep what was sent in {ledger}: {error.strerror}; use --state"
            ) from None

    def ship(self, frame: Frame) -> Shipment:
        """Send what is ready and was not sent before. It stops at the first batch that fails."""
        db, shift_s = frame.need("stuck", "rollouts"), self._shift_s(frame)
        db.execute(script(__package__, "outgoing"))
        if not db.value("SELECT 1 FROM duckdb_tables() WHERE table_name = 'sent'"):
            db.execute(
                """CREATE TABLE main.sent AS SELECT try_cast('0x' || id AS UBIGINT) AS span
                FROM read_csv($file, skip = 1, header = false, columns = {id: 'VARCHAR'},
                    auto_detect = false, ignore_errors = true)""",
                file=str(self._ledger_path),
            )
        policy = self._policy
        db.execute(
            script(__package__, "shipment"),
            share=policy.keep_share,
            slow_s=policy.slow_after_s,
            stuck_s=policy.stuck_after_s,
            over=policy.run_is_over or frame.liveness.over,
        )
        db.execute("CREATE OR REPLACE VIEW due AS FROM shipment WHERE fate = 'due'")
        (counts,) = db.dicts(
            """SELECT count(*) FILTER (fate = 'due') AS undelivered,
                count(*) FILTER (fate = 'sent') AS already_sent,
                count(*) FILTER (fate = 'sampled out') AS sampled_out,
                count(*) FILTER (fate = 'open') AS still_open,
                count(*) FILTER (fate = 'due' AND outcome = 'unfinished') AS unfinished,
                count(*) FILTER (fate = 'due' AND outcome = 'stuck') AS markers FROM shipment""",
        )
        shipment, delivered = Shipment(**counts), []
        for batch in batches(frame, "due", shift_s):
            if (failure := self._client.send(batch)) is not None:
                shipment.reason = failure
                break
            ids = [f"{span.context.span_id:016x}" for span in batch]
            # The line break comes first, in case a kill cut the last id short.
            print("", *ids, sep="\n", end="", file=self._ledger, flush=True)
            delivered.append(" ".join(ids))
            shipment.sent += len(batch)
            shipment.undelivered -= len(batch)
        for text in delivered:
            db.execute("INSERT INTO sent SELECT ('0x' || unnest(string_split($ids, ' ')))::UBIGINT", ids=text)
        return shipment

    def close(self) -> None:
        self._ledger.close()
        self._client.close()

    def _shift_s(self, frame: Frame) -> float:
        """Fixed at the first shipment, or a resumed one would tear traces apart."""
        self._ledger.seek(0)
        if first := self._ledger.readline():
            try:
                return float(first.removeprefix("shift_s="))
            except ValueError:
                raise InputError(f"{self._ledger_path} is not a record of what `ship` sent") from None
        shift_s = max(round(time.time() - frame.liveness.now_s), 0) if self._policy.shift_to_now else 0
        print(f"shift_s={shift_s}", end="", file=self._ledger, flush=True)
        return shift_s
