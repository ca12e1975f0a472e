"""Answers a page's questions, one at a time."""

import re
import threading
from contextlib import suppress

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.following import READING_ERRORS
from otel_rl_trace.analysis.results import Data, as_data
from otel_rl_trace.analysis.results.finding import Diagnosed, Finding
from otel_rl_trace.analysis.xtuner import viewer_payload
from otel_rl_trace.viewer.cache import Cache
from otel_rl_trace.viewer.contents import VIEWS, heading
from otel_rl_trace.viewer.leads import leads_of
from otel_rl_trace.viewer.request import EVERY_RUN, Request, usual_run
from otel_rl_trace.viewer.results import OneRollout
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.sources import Sources


class Views:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache = Cache(settings.refresh_interval_s)
        self._sources = Sources(settings, self.cache)
        self._lock = threading.Lock()

    def get(
        self, name: str, scope: str = "latest", argument: str = "", run: str = "", *, refresh: bool = True
    ) -> Data:
        """The heading, with the view under `view`; or under `empty`, why there is nothing to show."""
        if name not in VIEWS:
            raise InputError(f"there is no view {name!r}")
        if not re.fullmatch(r"latest|all|-?[0-9]{1,18}", scope):
            raise InputError("the scope must be latest, all or a step's number")
        with self._lock:
            if refresh:
                self._sources.refresh()
            source = self._sources.live
            try:
                source.require_lines()
            except InputError as error:
                return {"empty": source.unlisted or str(error)}
            return self._answer(name, scope, argument, run or self.settings.run)

    def xtuner(self) -> Data:
        """XTuner's payload, which takes in every run of the folder."""
        with self._lock:
            self._sources.refresh()
            model = self._sources.whole(None) if self.settings.scope == "all" else self._sources.recent(None)
            return viewer_payload(model, self.settings.path, self.settings.scope)

    def load(self) -> None:
        """Read the files before the first question."""
        with self._lock, suppress(*READING_ERRORS):
            self._sources.live.require_lines()

    def close(self) -> None:
        with self._lock:
            self._sources.close()

    def _answer(self, name: str, scope: str, argument: str, wanted: str | None) -> Data:
        runs = self._sources.runs()
        names = [each.run for each in runs]
        shown = usual_run(runs) if wanted is None else wanted
        is_known = shown is None or any(f"{shown}/".startswith(f"{each}/") for each in names)
        if not is_known and shown != EVERY_RUN:
            problem = f"there is no run {shown!r} in {self._sources.live.location}"
            return {"empty": problem, "missing_run": shown, "run_list": list(map(as_data, runs))}
        # Some lines may name no run, as XTuner's beside an import, and the only run must not hide them.
        run = shown if is_known and names != [shown] else None
        request = Request(self._sources, self.settings, run, scope, argument)
        view = VIEWS[name](request)
        answer = as_data(self.cache.get(("heading", shown), lambda: heading(request, shown)))
        answer["view"] = as_data(view)
        if isinstance(view, Diagnosed):
            answer["view"]["leads"] = _leads(view.diagnoses)
        if isinstance(view, OneRollout) and view.waits is not None:
            answer["view"]["leads"] = _leads(view.waits.findings)
        return answer


def _leads(findings: list[Finding]) -> list[list[Data]]:
    return [list(map(as_data, leads_of(each))) for each in findings]
