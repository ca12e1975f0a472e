"""The way into a folder of trace files."""

import os
from pathlib import Path

import duckdb

from otel_rl_trace.analysis import compare, refits, report, rollout, stages, steps, stuck
from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.selection import Selection, Steps, parse_steps
from otel_rl_trace.analysis.source import Progress, Source


class Run:
    """The spans under a path, paired and ready for questions. Answers are plain data, in seconds."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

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
    ) -> "Run":
        """Read a trace file, a folder of them, or an experiment folder above that.

        `run`, `steps` and `task` filter it. With `recent`, all but the latest steps and what is still open
        may be skipped, which is enough for `stuck`.
        """
        selection = Selection(run, parse_steps(steps), task)
        only = selection if recent or selection.steps is not None else None
        source = Source(Path(os.path.abspath(os.path.expanduser(path))), progress, only=only)
        try:
            source.read_new()
            source.require_lines()
            if only is not None:
                source.save_summary()
            frame = Frame(source, selection)
            frame.require_match()
        except BaseException:
            source.db.close()
            raise
        return cls(frame)

    def refresh(self, *, forget: bool = False) -> bool:
        """Read what has been added to the files. False if nothing was; ages move on either way.

        With `forget`, old steps may be let go of, so that following a long run takes bounded memory.
        """
        source = self.frame.source
        if forget and source.has_outgrown:
            source.save_summary(at_least_bytes=0)
            source = source.reopened()
            self.close()
        source.following = True
        changed = source.read_new()
        self.frame = Frame(source, self.frame.selection)
        return changed

    def close(self) -> None:
        self.frame.db.close()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stages(self) -> list[Row]:
        """For each span name: how many ended, their times, and how many failed or are open."""
        return stages.stage_table(self.frame)

    def report(self) -> Row:
        return report.report(self.frame)

    def stuck(self, *, fail_after_s: float | None = None, limit: int | None = None) -> Row:
        """What is open, culprits first. `failures` says what a watchdog with `fail_after_s` should raise."""
        result = stuck.stuck(self.frame, fail_after_s=fail_after_s, limit=limit)
        return {"findings": stuck.stuck_findings(result)} | result

    def steps(self) -> Row:
        return steps.steps(self.frame)

    def refits(self) -> Row:
        return refits.refit_report(self.frame)

    def show(self, wanted: str | int) -> Row:
        """One rollout, by its id, its uid, the start of either, or its OpenTelemetry trace id."""
        return rollout.show(self.frame, str(wanted))

    def compare(self, other: "Run") -> Row:
        """Which stages changed from this run to `other`."""
        return compare.compare(compare.profile(self.frame), compare.profile(other.frame))

    def sql(self, query: str) -> list[Row]:
        """Query the views `events`, `spans` and `refits`."""
        try:
            return self.frame.db.rows(query)
        except duckdb.Error as error:
            raise InputError(" ".join(str(error).partition("\n\n")[0].split())) from None
