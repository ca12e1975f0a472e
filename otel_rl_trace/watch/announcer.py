"""Tells every receiver of the alerts that start and clear, and remembers having done so."""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from otel_rl_trace.analysis.ingest.storage import Storage
from otel_rl_trace.analysis.results import Data
from otel_rl_trace.analysis.results.phrases import count_of, listed
from otel_rl_trace.watch.alerts import Alerts
from otel_rl_trace.watch.options import Options
from otel_rl_trace.watch.receivers import Backlog, Command, Outbox, Receiver, Webhook, digest
from otel_rl_trace.watch.state import State, StateFile, own_folder


class Announcer:
    """`show` puts a notice on the terminal, and `tell` a remark."""

    def __init__(
        self, storage: Storage, options: Options, show: Callable[[Data], None], tell: Callable[[str], None]
    ) -> None:
        self._show = show
        receivers: list[Receiver] = [*map(Webhook, dict.fromkeys(options.webhooks))]
        receivers += map(Command, dict.fromkeys(options.commands))
        if options.state_file is None:
            # Other receivers have not been told, so they get a file of their own.
            whose = digest(repr([options.run, *sorted(receiver.key for receiver in receivers)]))
            self._file = StateFile(own_folder(storage) / f".alerts-{whose}.json", tell, own=True)
        else:
            self._file = StateFile(Path(options.state_file), tell, own=False)
        state = self._file.load()
        self.alerts = Alerts(state.alerts)
        self._backlogs = state.backlogs
        self._outboxes = [
            Outbox(receiver, self._backlogs.setdefault(receiver.key, Backlog()), tell, self.save)
            for receiver in receivers
        ]
        if firing := self.alerts.firing():
            codes = listed(sorted({alert.code for alert in firing}))
            tell(f"Announced before, and not yet cleared: {count_of(len(firing), 'alert')} ({codes}).")
        for outbox in self._outboxes:
            outbox.start()

    def announce(self, notice: Data) -> None:
        for outbox in self._outboxes:
            outbox.put(notice)
        self._show(notice)

    def lost(self) -> Counter[str]:
        """By the kind of receiver."""
        counts = Counter({Webhook.kind: 0, Command.kind: 0})
        for outbox in self._outboxes:
            counts[outbox.receiver.kind] += outbox.backlog.lost
        return counts

    def save(self) -> None:
        self._file.save(State(self.alerts.known, self._backlogs))

    def close(self, wait_s: float) -> None:
        deadline = time.monotonic() + wait_s
        for outbox in self._outboxes:
            outbox.close(deadline)
        self.save()
