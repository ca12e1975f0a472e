"""One question of the page, and the models that answer it."""

from typing import NamedTuple

from otel_rl_trace.analysis.graph.steps import latest_step
from otel_rl_trace.analysis.tables.runs import RunExtent
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.sources import Sources

EVERY_RUN = "*"
_GOES_ON_S = 120.0  # a run that was heard from this shortly before the latest may be running beside it


class Request(NamedTuple):
    sources: Sources
    settings: Settings
    run: str | None  # to filter by
    scope: str  # "latest", "all" or a step's number
    argument: str

    def step(self) -> int | None:
        """The step in scope, or None for all."""
        return None if self.scope == "all" else self.one_step()

    def one_step(self) -> int | None:
        """The step in scope, or else the latest."""
        if self.scope in ("latest", "all"):
            return self.sources.cache.get(("latest step", self.run), lambda: latest_step(self.recent()))
        return int(self.scope)

    def recent(self) -> TraceModel:
        return self.sources.recent(self.run)

    def model(self) -> TraceModel:
        """What is in scope."""
        step = self.step()
        return self.across() if step is None else self.sources.of_step(self.run, step)

    def across(self) -> TraceModel:
        """As many steps as the scope is worth reading."""
        return self.sources.whole(self.run) if self.scope == "all" else self.sources.at_hand(self.run)

    def diagnosed(self) -> TraceModel:
        """What the diagnoses are of. The latest step alone is too little to tell chance from a cause."""
        return self.across() if self.scope == "latest" else self.model()

    def link(self, trace_id: str | None) -> str | None:
        """Where the user's backend shows a trace."""
        url = self.settings.trace_url
        if url is None or trace_id is None:
            return None
        if "{trace_id}" in url:
            return url.replace("{trace_id}", trace_id)
        return f"{url.rstrip('/')}/trace/{trace_id}"


def usual_run(runs: list[RunExtent]) -> str | None:
    """Of the traced runs that were heard from last, the one that began last, which does not change.

    Workers that outlive their driver do not keep its run on the page.
    """
    traced = [each for each in runs if not each.is_imported] or runs
    heard_s = max((each.driver_s for each in traced), default=0)
    return next((each.run for each in traced if each.driver_s >= heard_s - _GOES_ON_S), None)
