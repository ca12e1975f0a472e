"""The way into a folder of trace files from Python."""

import os
from contextlib import suppress
from typing import Any

import duckdb

from otel_rl_exporters.guard import Guard
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.following import Follower
from otel_rl_trace.analysis.ingest.selection import Selection, Steps, parse_steps
from otel_rl_trace.analysis.ingest.source import Progress, Source
from otel_rl_trace.analysis.ingest.storage import storage_at
from otel_rl_trace.analysis.questions.compare import compare
from otel_rl_trace.analysis.questions.refits import refit_report
from otel_rl_trace.analysis.questions.report import report
from otel_rl_trace.analysis.questions.rollout import show
from otel_rl_trace.analysis.questions.steps import steps_report
from otel_rl_trace.analysis.questions.stuck import stuck
from otel_rl_trace.analysis.questions.trackers import step_figures
from otel_rl_trace.analysis.questions.whatif import one_change, whatif
from otel_rl_trace.analysis.results import Data, as_data
from otel_rl_trace.analysis.tables.stages import stages
from otel_rl_trace.analysis.tables.trace_model import TraceModel


class Run:
    """The spans under a path, ready for questions. An answer is what `--json --full` prints, as data.

    >>> with Run.open("traces") as run:
    ...     print(run.report()["findings"])
    """

    def __init__(self, frame: TraceModel) -> None:
        self.model = frame
        self._follower: Follower | None = None

    @property
    def frame(self) -> TraceModel:
        """An older name of `model`: the loaded trace, which the other methods ask."""
        return self.model

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        run: str | None = None,
        steps: int | str | Steps | None = None,
        task: str | None = None,
        recent: bool = False,
        progress: Progress | None = None,
        about: str | None = None,
    ) -> "Run":
        """Read a trace file, a folder of them, an experiment folder above that, or an archive's path or URL.

        `run`, `steps` and `task` filter it. With `recent`, all but the latest steps and what is still open
        may be skipped, which is enough for `stuck`. With `about`, all may be skipped that `show(about)`
        does not need.
        """
        selection = Selection(run, parse_steps(steps), task)
        only = selection if recent or selection.steps is not None else None
        if selection != Selection():
            about = None  # the filters are checked against all that the files have
        source = Source(storage_at(path), progress, only=only, about=about)
        try:
            source.read_new()
            source.require_lines()
            if only is not None:
                source.save_summary()
            model = TraceModel(source, selection)
            model.require_match()
        except BaseException:
            source.close()
            raise
        return cls(model)

    def refresh(self, *, forget: bool = False) -> bool:
        """Read what has been added to the files. False if nothing was; ages move on either way.

        With `forget`, old steps may be let go of, so that following a long run takes bounded memory.
        """
        self._follower = self._follower or Follower(self.model.source, self.model.selection.run)
        changed = self._follower.refresh(forget=forget)
        self.model = TraceModel(self._follower.source, self.model.selection)
        return changed

    def close(self) -> None:
        """Free the memory and the temporary files."""
        self.model.source.close()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stages(self) -> list[Data]:
        """For each span name: how many ended, their times, and how many failed or are open."""
        return [as_data(stage) for stage in stages(self.model)]

    def report(self, *, gpus: float | None = None) -> Data:
        """What is worth fixing, the time budget, waste, stage times, errors and the trace's own health.

        `gpus` is the number to count GPU-hours with, in place of the one that the trace has from Ray.
        """
        return as_data(report(self.model, gpus))

    def stuck(self, *, fail_after_s: float | None = None, limit: int | None = None) -> Data:
        """What is open, culprits first. `failures` says what a watchdog with `fail_after_s` should raise."""
        return as_data(stuck(self.model, fail_after_s=fail_after_s, limit=limit))

    def steps(self, *, gpus: float | None = None) -> Data:
        """Where the time went, and what held up each train step."""
        return as_data(steps_report(self.model, gpus))

    def whatif(
        self,
        *,
        faster: tuple[str, float] | None = None,
        time_limit_s: float | None = None,
        drop_slowest: float | None = None,
        concurrency: int | tuple[str, int] | None = None,
        overlap: bool = False,
        gpus: float | None = None,
    ) -> Data:
        """What a step would take under one change, such as `faster=("generate", 2)`."""
        change = one_change(faster, time_limit_s, drop_slowest, concurrency, overlap)
        return as_data(whatif(self.model, change, gpus))

    def refits(self) -> Data:
        """Which rank and which stage cost each weight refit its time."""
        return as_data(refit_report(self.model))

    def show(self, wanted: str | int) -> Data:
        """One rollout, by its id, its uid, the start of either, or its OpenTelemetry trace id."""
        return as_data(show(self.model, str(wanted)))

    def compare(self, other: "Run") -> Data:
        """Which stages changed from this run to `other`."""
        return as_data(compare(self.model, other.model))

    def sql(self, query: str) -> list[dict[str, Any]]:
        """Query the views `events`, `spans` and `refits`."""
        try:
            return self.model.need("user_views").dicts(query)
        except duckdb.Error as error:
            raise InputError(" ".join(str(error).partition("\n\n")[0].split())) from None


def step_metrics(path: str | os.PathLike[str], step: int, *, run: str | None = None) -> dict[str, float]:
    """A finished step's time budget as a flat dict, such as `wandb.log` takes.

    It is empty if the step is not finished, or the files cannot be read, so a training loop can call it.
    Of several runs or launches with that step, it is the latest's, unless `run` names one.

    >>> wandb.log(step_metrics("traces", step), step=step)
    """
    with (
        Guard("working out a step's metrics"),
        suppress(InputError),
        Run.open(path, run=run, steps=(step, step)) as found,
    ):
        return next((each.figures for each in reversed(step_figures(found.model))), {})
    return {}
