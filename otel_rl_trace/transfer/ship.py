"""Sends the files' spans over OTLP, each once."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from otel_rl_exporters.otlp import Answer, Destination, OtlpClient
from otel_rl_exporters.otlp.client import LONGEST_PAUSE_S
from otel_rl_trace.analysis.ingest.database import Queries, script
from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.transfer.ledger import Ledger
from otel_rl_trace.transfer.sdk_spans import batches


@dataclass(frozen=True)
class Policy:
    """Which spans to send, and how."""

    keep_share: float = 1.0  # of the groups that are not failed, slow or stuck
    slow_after_s: float | None = None  # by default, slower than 99% of rollouts
    stuck_after_s: float = 300.0
    run_is_over: bool = False
    shift_to_now: bool = False


class Shipment(Struct):
    """What became of the spans."""

    sent: int = 0
    unfinished: int = 0  # these two are among `sent`, if all was delivered
    markers: int = 0
    already_sent: int = 0
    sampled_out: int = 0
    still_open: int = 0
    undelivered: int = 0
    reason: str | None = None
    rejected: int = 0  # by a collector that took the request; these are not among `undelivered`
    rejection: str | None = None
    rejected_before: int = 0  # among `already_sent`
    headers_changed: bool = False  # since `already_sent` were sent


class Shipper:
    """Sends to one destination what its ledger does not have. `on_retry` hears of each wait for it."""

    def __init__(
        self,
        destination: Destination,
        ledger: Path,
        policy: Policy,
        on_retry: Callable[[Answer, float], None] = lambda answer, wait_s: None,
    ) -> None:
        self._client = OtlpClient(destination, longest_pause_s=LONGEST_PAUSE_S, on_retry=on_retry)
        self._policy = policy
        self._ledger = Ledger(ledger, destination)

    def ship(self, model: TraceModel) -> Shipment:
        """Send what is ready and was not sent before. It stops at the first batch that fails."""
        db = model.need("stuck")
        shift_s = self._ledger.begin(self._wanted_shift_s(model))
        db.execute(script(__package__, "exportable"))
        self._load_ledger(db)
        policy = self._policy
        db.execute(
            script(__package__, "shipment"),
            share=policy.keep_share,
            slow_s=policy.slow_after_s,
            stuck_s=policy.stuck_after_s,
            over=policy.run_is_over or model.liveness.over,
        )
        db.execute("CREATE OR REPLACE VIEW due AS FROM shipment WHERE fate = 'due'")
        shipment = db.fetch_one(
            Shipment,
            """SELECT count(*) FILTER (fate = 'due') AS undelivered,
                count(*) FILTER (fate = 'sent') AS already_sent,
                count(*) FILTER (fate = 'sampled out') AS sampled_out,
                count(*) FILTER (fate = 'open') AS still_open,
                count(*) FILTER (fate = 'due' AND outcome = 'unfinished') AS unfinished,
                count(*) FILTER (fate = 'due' AND outcome = 'stuck') AS markers FROM shipment""",
        )
        shipment.rejected_before = self._ledger.rejected
        shipment.headers_changed = shipment.already_sent > 0 and self._ledger.had_other_headers
        for ids in self._send_due(model, shift_s, shipment):
            db.execute("INSERT INTO sent SELECT ('0x' || unnest(string_split($ids, ' ')))::UBIGINT", ids=ids)
        return shipment

    def close(self) -> None:
        self._client.close()
        self._ledger.close()

    def _load_ledger(self, db: Queries) -> None:
        """Into a table beside the lines, which outlasts each model of them."""
        if not db.value("SELECT 1 FROM duckdb_tables() WHERE table_name = 'sent'"):
            db.execute(
                """CREATE TABLE main.sent AS SELECT try_cast('0x' || trim(id) AS UBIGINT) AS span
                FROM read_csv($file, skip = 1, header = false, columns = {id: 'VARCHAR'},
                    auto_detect = false, ignore_errors = true, strict_mode = false)""",
                file=str(self._ledger.path),
            )

    def _send_due(self, model: TraceModel, shift_s: float, shipment: Shipment) -> list[str]:
        """Counts into `shipment`, and returns the ids of each batch that the collector answered for."""
        answered = []
        for batch in batches(model, "due", shift_s):
            answer = self._client.deliver(self._client.encode(batch))
            if not answer.accepted:
                shipment.reason = answer.reason
                break
            ids = [f"{span.context.span_id:016x}" for span in batch]
            taken = answer.taken_of(len(batch))
            rejected = len(batch) - taken
            # OTLP does not say which spans were rejected, so only a batch rejected whole can go again.
            if taken:
                self._ledger.record(ids, rejected)
            if rejected:
                shipment.rejection = answer.message or "no reason given"
            shipment.sent += taken
            shipment.rejected += rejected
            shipment.undelivered -= len(batch)
            answered.append(" ".join(ids))
        return answered

    def _wanted_shift_s(self, model: TraceModel) -> float:
        if not self._policy.shift_to_now:
            return 0
        return max(round(time.time() - model.liveness.now_s), 0)
