"""Sends the files' spans over OTLP, each once."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from otel_rl_exporters.otlp.client import MAX_PAUSE_S, Delivery, OtlpClient
from otel_rl_exporters.otlp.destination import Destination
from otel_rl_exporters.otlp.result import ExportResult
from otel_rl_trace.analysis.ingest.database import Queries, script
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.transfer.batches import batches
from otel_rl_trace.transfer.ledger import Ledger, find_pace_record
from otel_rl_trace.transfer.pacing import MAX_LIVE_TRACES, MAX_MB_PER_S, Pacer

# Beside the lines, so that it outlasts each model of them.
_SENT = "CREATE TABLE IF NOT EXISTS main.sent (span UBIGINT)"
_PRESENT = """SELECT span FROM good_lines UNION ALL SELECT span FROM named_spans
    UNION ALL SELECT span FROM derived_points
    UNION ALL SELECT md5_number_lower('stuck ' || span) FROM paired WHERE duration_s IS NULL"""


@dataclass(frozen=True)
class Policy:
    """Which spans to send, and how."""

    keep_share: float = 1.0  # of the groups that are not failed, slow or stuck
    slow_after_s: float | None = None  # by default, slower than 99% of rollouts
    stuck_after_s: float = 300.0
    run_is_over: bool = False
    shift_to_now: bool = False
    max_live_traces: int = MAX_LIVE_TRACES  # these two are the backend's limits, or 0
    max_mb_per_s: float = MAX_MB_PER_S


class Shipment(Struct):
    """What became of the spans."""

    sent: int = 0  # how many spans the collector accepted
    unfinished: int = 0  # spans that never ended, and are marked so; among `sent`, if all was delivered
    markers: int = 0  # marker spans for stuck rollouts; among `sent`, if all was delivered
    already_sent: int = 0  # spans that were sent before, and are left out
    sampled_out: int = 0  # spans that `--keep-share` left out
    still_open: int = 0  # spans that may still end, and are held back
    undelivered: int = 0  # spans that did not reach the collector; the next `ship` tries them again
    reason: str | None = None  # why those did not
    rejected: int = 0  # spans that the collector refused, or that were too large; not among `undelivered`
    rejection: str | None = None  # the collector's reason for that
    rejected_before: int = 0  # how many of `already_sent` were rejected then
    # whether `already_sent` may have gone out with other headers or credentials
    headers_changed: bool = False


class Shipper:
    """Sends to one destination what its ledger does not have.

    `on_retry` hears of each wait for the collector. `on_pacing` hears, before a shipment that must be spread
    out, how many traces it has and how many seconds that takes.
    """

    def __init__(
        self,
        destination: Destination,
        ledger: Path,
        policy: Policy,
        on_retry: Callable[[ExportResult, float], None] = lambda result, wait_s: None,
        on_pacing: Callable[[int, float], None] = lambda traces, wait_s: None,
    ) -> None:
        self._client = OtlpClient(destination, max_pause_s=MAX_PAUSE_S, on_retry=on_retry)
        self._policy = policy
        self._on_pacing = on_pacing
        self._pacer = Pacer(find_pace_record(destination), policy.max_live_traces, policy.max_mb_per_s)
        self._ledger = Ledger(ledger, destination)
        self.forget_source()

    def ship(self, model: TraceModel) -> Shipment:
        """Send what is ready and was not sent before. It stops at the first batch that fails."""
        db = model.need("stuck")
        if model.source.unlisted is not None and not self._ledger.path.exists():
            return Shipment()  # the folder is gone, and a ledger would bring it back
        self._ledger.restore()
        shift_s = self._ledger.begin(self._wanted_shift_s(model))
        db.execute(script(__package__, "exportable"))
        self._load_ledger(db, model.source.loader.rows)
        policy = self._policy
        db.execute(
            script(__package__, "shipment"),
            share=policy.keep_share,
            slow_s=policy.slow_after_s,
            stuck_s=policy.stuck_after_s,
            over=policy.run_is_over or model.liveness.over,
        )
        db.execute("CREATE OR REPLACE VIEW due AS FROM shipment WHERE decision = 'due'")
        shipment = db.fetch_one(
            Shipment,
            """SELECT count(*) FILTER (decision = 'due') AS undelivered,
                count(*) FILTER (decision = 'sent') AS already_sent,
                count(*) FILTER (decision = 'sampled out') AS sampled_out,
                count(*) FILTER (decision = 'open') AS still_open,
                count(*) FILTER (decision = 'due' AND outcome = 'unfinished') AS unfinished,
                count(*) FILTER (decision = 'due' AND outcome = 'stuck') AS markers FROM shipment""",
        )
        shipment.rejected_before = self._ledger.rejected
        shipment.headers_changed = shipment.already_sent > 0 and self._ledger.had_other_headers
        traces = db.value("SELECT count(DISTINCT trace) FROM due")
        if traces and (wait_s := self._pacer.wait_s(traces)):
            self._on_pacing(traces, wait_s)
        for ids in self._send_due(model, shift_s, shipment):
            db.execute("INSERT INTO sent SELECT ('0x' || unnest(string_split($ids, ' ')))::UBIGINT", ids=ids)
        return shipment

    def close(self) -> None:
        self._client.close()
        self._ledger.close()

    def forget_source(self) -> None:
        """The next model is of files that are read from their start."""
        self._next_row = 0
        self._unknown_until_s = math.inf  # a span that ended by then may be in the ledger, and not in `sent`

    def move_to(self, before: Source, lighter: Source) -> None:
        """Carry over the ids of what `lighter` has, so that the ledger need not be read again."""
        carried = str(before.db.folder / "sent.parquet")
        before.db.execute(_SENT)
        before.db.connection.table("sent").write_parquet(carried)
        db = TraceModel(lighter, Selection()).need("open_spans")
        db.execute(script(__package__, "exportable"))
        db.execute(_SENT)
        db.execute(f"INSERT INTO sent FROM read_parquet($file) WHERE span IN ({_PRESENT})", file=carried)
        forgotten_s = before.db.value(
            "SELECT max(at_s) FROM all_events WHERE at_s < $kept_s", kept_s=lighter.summary.recent_from_s
        )
        self._unknown_until_s = max(self._unknown_until_s, forgotten_s or 0)
        self._next_row = lighter.rows_of_history

    def _load_ledger(self, db: Queries, rows: int) -> None:
        """Only the ids of spans that are at hand, and only when a new line is old enough to be there."""
        db.execute(_SENT)
        oldest_s, newest_s = db.tuples(
            "SELECT min(at_s), max(at_s) FROM all_events WHERE row_id >= $row", row=self._next_row
        )[0]
        self._next_row = rows
        if oldest_s is None or oldest_s > self._unknown_until_s:
            return
        db.execute(
            f"""INSERT INTO sent SELECT try_cast('0x' || trim(id) AS UBIGINT) AS span
            FROM read_csv($file, skip = 1, header = false, columns = {{id: 'VARCHAR'}},
                auto_detect = false, ignore_errors = true, strict_mode = false)
            WHERE span IN ({_PRESENT})""",
            file=str(self._ledger.path),
        )
        if self._unknown_until_s == math.inf:
            self._unknown_until_s = max(newest_s, time.time())

    def _send_due(self, model: TraceModel, shift_s: float, shipment: Shipment) -> list[str]:
        """Counts into `shipment`, and returns the ids of each batch that the collector answered for."""
        answered = []
        for batch, _, result in self._deliveries(model, shift_s):
            if not result.accepted and not result.too_large:
                shipment.reason = result.reason
                break
            ids = [span.message.span_id.hex() for span in batch]
            taken = result.taken_of(len(batch))
            rejected = len(batch) - taken
            # OTLP does not say which spans were rejected, so only a batch rejected whole can go again.
            if taken:
                self._ledger.record(ids, rejected)
            if result.too_large:
                shipment.rejection = result.reason
            elif rejected:
                shipment.rejection = result.message or "no reason given"
            shipment.sent += taken
            shipment.rejected += rejected
            shipment.undelivered -= len(batch)
            answered.append(" ".join(ids))
        return answered

    def _deliveries(self, model: TraceModel, shift_s: float) -> Iterator[Delivery]:
        for batch in batches(model, "due", shift_s):
            step = self._pacer.traces_at_once or len(batch)
            for first in range(0, len(batch), step):
                spans = batch[first : first + step]
                self._pacer.admit(len({span.message.trace_id for span in spans}))
                for delivery in self._client.deliver_spans(spans):
                    yield delivery
                    self._pacer.throttle(delivery.size)

    def _wanted_shift_s(self, model: TraceModel) -> float:
        if not self._policy.shift_to_now:
            return 0
        return max(round(time.time() - model.liveness.now_s), 0)
