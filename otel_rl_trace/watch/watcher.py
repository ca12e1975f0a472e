"""One look after another at a folder: what is new, what is wrong, and who is to be told."""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from otel_rl_trace.analysis.diagnoses import ongoing
from otel_rl_trace.analysis.diagnoses.hangs.wording import capitalised
from otel_rl_trace.analysis.graph.budget import finished_steps
from otel_rl_trace.analysis.ingest.following import Follower
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.ingest.storage import storage_at
from otel_rl_trace.analysis.questions.stuck import stuck
from otel_rl_trace.analysis.results import Data
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import seconds, stage_name
from otel_rl_trace.analysis.results.stuck import Stuck
from otel_rl_trace.analysis.tables.runs import runs_in, whole_steps
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.watch.alerts import Alerts, Pace
from otel_rl_trace.watch.announcer import Announcer
from otel_rl_trace.watch.evidence import Evidence
from otel_rl_trace.watch.metrics import Figures, Meter
from otel_rl_trace.watch.notices import notice_of
from otel_rl_trace.watch.options import Options
from otel_rl_trace.watch.otlp import MetricsSender, metrics_sender
from otel_rl_trace.watch.prometheus import Endpoint
from otel_rl_trace.watch.readings import Readings
from otel_rl_trace.watch.state import own_folder
from otel_rl_trace.watch.tally import Tally
from otel_rl_trace.watch.watchdog import JOB_STUCK, Uptime, Verdict, judge

_THREADS = 1  # of DuckDB's, which would otherwise take every core of a training node
_MOST_RUNS = 8
_MOST_IN_EVIDENCE = 2000
_LEAST_SELDOM_S = 5.0
_SELDOM_REST = 20  # times as long as the costly diagnoses took
_DELIVERY_AT_EXIT_S = 5.0
_PAGE_AT_EXIT_S = 30.0

_Models = dict[str | None, TraceModel]


class Watcher:
    """`show` puts a notice on the terminal, `tell` a remark, and `describe` words `stuck`'s answer."""

    def __init__(
        self,
        options: Options,
        show: Callable[[Data], None],
        tell: Callable[[str], None],
        describe: Callable[[Stuck], str],
        uptime: Uptime | None = None,
    ) -> None:
        self._options = options
        self._uptime = uptime
        self._tell = tell
        storage = storage_at(options.location)
        self.location = storage.location
        self._announcer = Announcer(storage, options, show, tell)
        folder = Path(options.evidence_dir or own_folder(storage) / "evidence").absolute()
        self._evidence = Evidence(folder, self.location, describe, tell)
        self._outlets = _outlets(options, tell)
        self._meter = Meter(Figures(Tally())) if self._outlets else None
        # Counters need the whole run, once. Alerts need only its latest steps.
        self._follower = Follower.of(storage, options.run, history=bool(self._outlets), threads=_THREADS)
        self._follower.on_forget = self._count_the_rest
        self._follower.on_restart = self._count_anew
        self._next_seldom = 0.0
        self._rows_diagnosed: tuple[Source, int] | None = None
        self._seldom_findings: dict[str | None, list[Finding]] = {}
        self._was_stuck = False
        self._had_crashed = False
        self._told_of: str | None = None

    def look(self, *, is_last: bool = False) -> Verdict | None:
        """Read, announce and publish. Returns a verdict once the job has been stuck for `fail_after_s`."""
        self._follower.refresh()
        source = self._follower.source
        self._tell_of_the_folder(source)
        whole = TraceModel(source, Selection(self._options.run))
        models = self._current_runs(whole)
        after_s = self._options.fail_after_s
        answers = {run: stuck(model, fail_after_s=after_s, limit=0) for run, model in models.items()}
        # With nothing to read, as when the folder cannot be reached, nothing has cleared.
        if models:
            self._announce("often", {run: each.diagnoses for run, each in answers.items()}, models, is_last)
        # Whoever is told of a crash does not need to hear that the job was slow, too.
        found = [finding for each in answers.values() for finding in each.diagnoses]
        has_crashed = any((each.code, each.severity) == ("process_dead", "critical") for each in found)
        if models and not has_crashed and (is_last or time.monotonic() >= self._next_seldom):
            self._look_closely(models, is_last)
        elif has_crashed and not self._had_crashed:
            for model in reversed(models.values()):
                self._measure_the_latest_step(model)
        self._had_crashed = has_crashed
        self._announcer.save()
        self._evidence.tend()
        self._publish(whole, models, is_last)
        return self._judge(models, answers, is_last)

    def close(self) -> None:
        deadline = time.monotonic() + _DELIVERY_AT_EXIT_S
        self._announcer.close(_DELIVERY_AT_EXIT_S)
        for outlet in self._outlets:
            outlet.close(deadline + 1)
        self._evidence.tend(_PAGE_AT_EXIT_S)
        self._follower.close()
        if self._meter is not None:
            self._meter.close()

    def _tell_of_the_folder(self, source: Source) -> None:
        state = source.unlisted or (None if source.shards else f"there are no trace files in {self.location}")
        if state is not None and state != self._told_of and self._options.launch is None:
            self._tell(f"Waiting: {state}.")
        self._told_of = state

    def _current_runs(self, whole: TraceModel) -> _Models:
        """A run that ended before another began is no longer anyone's concern."""
        if not whole.db.value("SELECT 1 FROM selected_writers LIMIT 1"):
            return {}
        runs = runs_in(whole.source)
        if self._options.run is not None or len(runs) < 2:
            return {self._options.run or next((each.run for each in runs), None): whole}
        current = [each.run for each in runs if each.is_current][:_MOST_RUNS]
        return {run: TraceModel(whole.source, Selection(run)) for run in current}

    def _look_closely(self, models: _Models, is_last: bool) -> None:
        """The diagnoses of `report`, over the steps that are at hand."""
        began = time.monotonic()
        source = self._follower.source
        goes_on = not all(model.liveness.over for model in models.values())
        if self._rows_diagnosed != (source, source.loader.rows) or goes_on:
            self._rows_diagnosed = (source, source.loader.rows)
            self._seldom_findings = {run: self._diagnose(model) for run, model in reversed(models.items())}
        self._announce("seldom", self._seldom_findings, models, is_last)
        self._next_seldom = time.monotonic() + max(_LEAST_SELDOM_S, _SELDOM_REST * (time.monotonic() - began))

    def _diagnose(self, model: TraceModel) -> list[Finding]:
        return ongoing(self._measure_the_latest_step(model))

    def _measure_the_latest_step(self, model: TraceModel) -> TraceModel:
        """Returns the model of the steps that are at hand whole."""
        if (selection := whole_steps(model)) != model.selection:
            model = TraceModel(model.source, selection)
        if self._meter is not None:
            for stretch in finished_steps(model)[-1:]:
                self._meter.figures.step = stretch.step
                self._meter.figures.budget = stretch.budget
        return model

    def _announce(
        self, pace: Pace, found: dict[str | None, list[Finding]], models: _Models, is_last: bool
    ) -> None:
        now_s = time.time()
        for alert in self._announcer.alerts.update(pace, found, now_s, is_last=is_last):
            folder = None
            if alert.state == "firing" and alert.severity == "critical":
                folder = self._evidence.lately_saved(alert.run) or self._evidence.save(
                    alert.run, alert.code, self._in_detail(models[alert.run])
                )
            self._announcer.announce(notice_of(alert, self.location, now_s, folder))

    def _in_detail(self, model: TraceModel) -> Stuck:
        return stuck(model, fail_after_s=self._options.fail_after_s, limit=_MOST_IN_EVIDENCE)

    def _publish(self, whole: TraceModel, models: _Models, is_last: bool) -> None:
        if self._meter is None:
            return
        figures = self._meter.figures
        figures.tally.add(whole, settle=is_last)
        figures.now = Readings()
        for model in models.values():
            figures.now.add(model)
        # One that has cleared stays as a 0, or its graph would only break off.
        figures.diagnoses = Counter(dict.fromkeys(figures.diagnoses, 0))
        figures.diagnoses.update((alert.code, alert.severity) for alert in self._announcer.alerts.firing())
        figures.alerts_lost = self._announcer.lost()
        if data := self._meter.collect():
            for outlet in self._outlets:
                outlet.publish(data)

    def _judge(self, models: _Models, answers: dict[str | None, Stuck], is_last: bool) -> Verdict | None:
        """It takes two looks in a row, since one may catch files halfway through a write."""
        was_stuck = self._was_stuck
        self._was_stuck = False
        for run, model in models.items():
            verdict = judge(model, answers[run], self._options, self._uptime)
            if verdict is None:
                continue
            self._was_stuck = True
            # Under `run`, the last look comes when the job has ended by itself.
            is_confirmed = self._options.launch is None if is_last else was_stuck
            if is_confirmed:
                self._declare_stuck(run, self._in_detail(model))
                return verdict
        return None

    def _declare_stuck(self, run: str | None, answer: Stuck) -> None:
        first = next(iter(answer.diagnoses), None)
        cause = first.text if first else _longest_open(answer)
        verdict = f"The job has made no progress for {seconds(self._options.fail_after_s or 0)} or more."
        finding = Finding(
            code=JOB_STUCK.name,
            severity="critical",
            text=f"{cause} {verdict}".lstrip(),
            advice=first.advice if first else "`stuck.txt` in the evidence lists what was open.",
            evidence={"fail_after_s": self._options.fail_after_s, "cause": first},
            culprits=first.culprits if first else [],
            since_s=first.since_s if first else None,
        )
        now_s = time.time()
        folder = self._evidence.save(run, finding.code, answer)
        for alert in Alerts([]).update("often", {run: [finding]}, now_s):
            self._announcer.announce(notice_of(alert, self.location, now_s, folder))

    def _count_the_rest(self, before: Source, lighter: Source) -> None:
        if self._meter is not None:
            tally = self._meter.figures.tally
            tally.add(TraceModel(before, Selection(self._options.run)), settle=True)
            tally.go_on_from(lighter.rows_of_history)

    def _count_anew(self) -> None:
        if self._meter is not None:
            self._meter.close()
            self._meter = Meter(Figures(Tally()))


def _longest_open(answer: Stuck) -> str:
    """For work that nothing says is overdue yet, such as start-up."""
    for item in answer.stuck:
        place = f", at {item.at}" if item.at else ""
        return f"{capitalised(item.what)} has spent {seconds(item.age_s)} in {stage_name(item.stage)}{place}."
    return ""


def _outlets(options: Options, tell: Callable[[str], None]) -> list[Endpoint | MetricsSender]:
    outlets: list[Endpoint | MetricsSender] = []
    if options.metrics_port is not None:
        endpoint = Endpoint(options.metrics_host, options.metrics_port)
        tell(f"Metrics are at {endpoint.url}")
        outlets.append(endpoint)
    if sender := metrics_sender(options.otlp_endpoint, tell):
        tell(f"Metrics go to {sender.destination}")
        outlets.append(sender)
    return outlets
