"""What each view of the page shows. The figures come from the analysis package."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from otel_rl_trace.analysis import jobs, refits, report, rollout, stages, steps, stuck, timeline
from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.health import health
from otel_rl_trace.analysis.selection import Selection
from otel_rl_trace.analysis.xtuner import viewer_payload
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.sources import Sources

BAR_ROWS = 120
_LISTED = 40
_MOST_STEPS, _MOST_VERSIONS, _MOST_RANKS, _MOST_STAGES = 400, 100, 128, 100


class Views:
    """Each view takes a scope ("latest", "all" or a step's number) and one more argument, as text."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._sources = Sources(Path(settings.path), settings.run)
        self._lock = threading.Lock()
        self._step_cache: dict[tuple[Any, int], Row] = {}
        self._views: dict[str, Callable[[str, str], Row]] = {
            "now": self._now,
            "steps": self._steps,
            "bars": self._bars,
            "hotspots": self._hotspots,
            "rollout": self._rollout,
            "refit": self._refit,
        }

    def get(self, name: str, scope: str = "latest", argument: str = "", *, refresh: bool = True) -> Row:
        if name not in self._views:
            raise InputError(f"there is no view {name!r}")
        if scope not in ("latest", "all") and not (
            scope.removeprefix("-").isascii() and scope.removeprefix("-").isdigit() and len(scope) < 19
        ):
            raise InputError("the scope must be latest, all or a step's number")
        with self._lock:
            if refresh:
                self._sources.refresh()
            if (empty := self._sources.emptiness()) is not None:
                return {"empty": empty}
            return self._sources.heading() | {"view": self._views[name](scope, argument)}

    def load(self) -> None:
        with self._lock:
            self._sources.emptiness()

    def xtuner(self) -> Row:
        with self._lock:
            self._sources.refresh()
            source = self._sources.holding(Selection() if self.settings.scope == "all" else None)
            return viewer_payload(source.db, self.settings.path, self.settings.scope)

    def close(self) -> None:
        with self._lock:
            self._sources.close()

    def _step(self, scope: str) -> int | None:
        if scope == "all":
            return None
        step: int | None = self._sources.heading()["latest_step"] if scope == "latest" else int(scope)
        return step

    def _frame(self, scope: str) -> Frame:
        return self._sources.frame(self._step(scope), whole=scope == "all")

    def _now(self, scope: str, argument: str) -> Row:
        # What is open is shown whatever the scope: the culprit may be an old step's.
        frame = self._sources.frame(None)
        found, trace_health = stuck.stuck(frame, limit=200), health(frame, clocks=False)
        by_stage, step = stuck.open_by_stage(frame), self._step(scope)
        refit_findings = (
            refits.refit_findings(refits.versions(frame)) if self._sources.has_stage("refit.cycle") else []
        )
        totals = report.totals(frame if scope == "latest" else self._frame(scope), step)
        return {
            "findings": stuck.stuck_findings(found),
            "remarks": refit_findings + trace_health["notes"],
            "totals": totals,
            "step": step,
            "counts": found["counts"],
            **(jobs.overview(frame, _LISTED) if self._sources.has_stage("tune.trial", "train.run") else {}),
            "stages": by_stage,
            "open": found["stuck"][:_LISTED],
        }

    def _steps(self, scope: str, argument: str) -> Row:
        number = self._step("latest" if scope == "all" else scope)
        across = self._steps_across_the_run(whole=scope == "all")
        frame, step = self._one_step(number)
        ended = [row for row in across if "path_totals" in row]
        return {
            "findings": steps.step_findings(ended, []),
            "steps": [
                {key: row.get(key) for key in ("step", "duration_s", "open", "path_totals")} for row in across
            ],
            "step": step and step | {"critical_path": step["critical_path"][:500]},
            "timeline": step and timeline.timeline(frame, step),
        }

    def _steps_across_the_run(self, *, whole: bool) -> list[Row]:
        """A step that has ended is worked out once. One that was never read has only its length."""
        source = self._sources.holding(Selection() if whole else None)
        skipped = {row["step"]: row for row in source.summary.skipped_steps()}
        run, latest = self._sources.heading()["run"], self._step("latest")
        done = {
            step
            for (of_run, step), row in self._step_cache.items()
            if of_run == run and not (row["open"] or "provisional" in row)
        }
        missing = {step for step in self._sources.steps_in(source) if step not in skipped} - done - {latest}
        if missing:
            # From one earlier, since an async step is measured against the one before.
            for row in steps.step_rows(self._sources.frame_of(source, (min(missing) - 1, max(missing)))):
                if row["step"] in missing:
                    self._step_cache[run, row["step"]] = row | {"critical_path": None}
        if (row_of_latest := self._one_step(latest)[1]) is not None:
            # With no trace_step, more of its rollouts may yet come.
            self._step_cache[run, row_of_latest["step"]] = row_of_latest | {"provisional": True}
        known = {step: row for (of_run, step), row in self._step_cache.items() if of_run == run}
        return [row for _, row in sorted((skipped | known).items())][-_MOST_STEPS:]

    def _one_step(self, number: int | None) -> tuple[Frame, Row | None]:
        frame = self._sources.frame(number)
        rows = [] if number is None else frame.remember("step_rows", steps.step_rows)
        return frame, next((row for row in reversed(rows) if row["step"] == number), None)

    def _bars(self, scope: str, argument: str) -> Row:
        frame, step = self._one_step(self._step("latest" if scope == "all" else scope))
        first = int(argument) if argument.isascii() and argument.isdigit() and len(argument) < 10 else 0
        return {"bars": [] if step is None else timeline.bar_details(frame, step, first, BAR_ROWS)}

    def _hotspots(self, scope: str, argument: str) -> Row:
        frame = self._frame(scope)
        table, bins = stages.stage_table(frame)[:_MOST_STAGES], stages.distributions(frame)
        result = {
            "stages": [row | {"bins": sorted(bins.get(row["stage"], {}).items())} for row in table],
            "errors": stages.errors(frame),
            "workers": stages.worker_skew(frame)[:10],
            "slowest": timeline.slowest_rollouts(frame, 10),
        }
        return result | {"findings": report.work_findings(result)}

    def _rollout(self, scope: str, argument: str) -> Row:
        if not argument:
            return {"suggestions": timeline.slowest_rollouts(self._frame(scope), 10)}
        frame = self._sources.frame(None)
        if not (matches := rollout.find(frame, argument)) and scope != "latest":
            frame = self._frame(scope)
            matches = rollout.find(frame, argument)
        if len(matches) != 1:
            return {"matches": [{key: row[key] for key in ("rollout", "train_step")} for row in matches]}
        found = rollout.details(frame, matches[0]["rollout_key"], limit=300)
        return {"rollout": found, "link": self._link(found["trace_id"])}

    def _refit(self, scope: str, argument: str) -> Row:
        # The latest step has not had its refit yet, so show all that is at hand.
        frame = self._sources.frame(None) if scope == "latest" else self._frame(scope)
        result = refits.refit_report(frame)
        versions = [
            row | {"key": f"{row['trace_id'][:12]}-{row['backend']}"}
            for row in result["versions"][-_MOST_VERSIONS:]
        ]
        chosen = next((row for row in versions if row["key"] == argument), versions[-1] if versions else None)
        ranks = [] if chosen is None else refits.ranks(frame, chosen, _MOST_RANKS)
        link = chosen and self._link(chosen["trace_id"])
        return result | {"versions": versions, "chosen": chosen, "ranks": ranks, "link": link}

    def _link(self, trace_id: str | None) -> str | None:
        url = self.settings.trace_url
        if url is None or trace_id is None:
            return None
        return (
            url.replace("{trace_id}", trace_id)
            if "{trace_id}" in url
            else f"{url.rstrip('/')}/trace/{trace_id}"
        )
