"""The databases behind a live page: one that follows the run's latest steps, and one for a look back."""

import time
from contextlib import suppress

from msgspec import Struct

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.following import Follower
from otel_rl_trace.analysis.ingest.selection import Selection, Steps
from otel_rl_trace.analysis.ingest.shards import expected_bytes
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.ingest.storage import Storage
from otel_rl_trace.analysis.model.stages import stage_names
from otel_rl_trace.analysis.model.steps import latest_step
from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.analysis.results.health import Liveness
from otel_rl_trace.viewer.cache import Cache

_LARGE_BYTES = 200 * 2**20  # a smaller folder is simply read whole
_FRESH_S = 0.2
_MOST_COLOURED = 200


class Heading(Struct):
    """What every view shows at its top."""

    run: str | None
    runs: int
    latest_step: int | None
    step_range: tuple[int | None, int | None]
    liveness: Liveness
    skips_history: bool
    stage_order: list[str]  # as first seen, which gives each its colour


class Sources:
    """Gives a model of any part of the run, reading no more of the history than that needs."""

    def __init__(self, storage: Storage, run: str | None, cache: Cache) -> None:
        self.cache = cache
        self._storage = storage
        self._wanted_run = run
        self._follower: Follower | None = None
        self._back: Source | None = None
        self._back_steps: Steps | None = None

    @property
    def live(self) -> Source:
        """The source that follows the run. It has at least the latest steps and what is open."""
        if self._follower is None:
            size = 0
            with suppress(InputError):  # the folder may be yet to come
                size = sum(map(expected_bytes, self._storage.shards()))
            self._follower = Follower.of(self._storage, self._wanted_run, history=size <= _LARGE_BYTES)
            self._follower.refresh(forget=False)
        return self._follower.source

    def refresh(self) -> None:
        """Read what is new."""
        if self._follower is not None and time.time() - self.live.read_at_s >= _FRESH_S:
            self.cache.files_were_read()
            self._follower.refresh()

    def heading(self) -> Heading:
        return self.cache.get("heading", self._make_heading)

    def holding(self, steps: Steps | None) -> Source:
        """A source that has all of one step, or with None the whole run."""
        summary = self.live.summary
        if not summary.skips_history or (steps is not None and steps[0] not in summary.skipped_steps):
            return self.live
        if self._back is None or self._back_steps != steps:
            self._close_back()
            only = Selection(steps=steps) if steps else None
            self._back = Source(self._storage, only=only, following=True)
            self._back_steps = steps
        if steps is None or not self._back.read_at_s:
            self.cache.get(("read", self._back), self._back.read_new)
        return self._back

    def recent(self) -> TraceModel:
        """A model of all that the live source has."""
        return self.model(self.live, None)

    def of_step(self, step: int | None) -> TraceModel:
        """A model of one step, or with None of the whole run."""
        steps = None if step is None else (step, step)
        return self.model(self.holding(steps), steps)

    def model(self, source: Source, steps: Steps | None) -> TraceModel:
        selection = Selection(self._run(), steps)
        return self.cache.get((source, selection), lambda: TraceModel(source, selection))

    def close(self) -> None:
        self._close_back()
        if self._follower is not None:
            self._follower.close()

    def _runs(self) -> list[str]:
        query = "SELECT run FROM writers WHERE run NOT NULL GROUP BY run ORDER BY max(last_s)"
        return self.cache.get("runs", lambda: self.live.db.column(query))

    def _run(self) -> str | None:
        """The run to filter by. Of several in one folder, the one that was last heard from."""
        if self._wanted_run is None and len(self._runs()) > 1:
            return self._runs()[-1]
        return self._wanted_run

    def _make_heading(self) -> Heading:
        model = self.recent()
        stages: dict[str, None] = self.cache.get("stage order", dict, "viewer")
        stages.update(dict.fromkeys(stage_names(model)))
        return Heading(
            run=self._run() or next(iter(self._runs()), None),
            runs=len(self._runs()),
            latest_step=latest_step(model),
            step_range=self.live.step_range(model.selection),
            liveness=model.liveness,
            skips_history=self.live.summary.skips_history,
            stage_order=list(stages)[:_MOST_COLOURED],
        )

    def _close_back(self) -> None:
        if self._back is not None:
            self._back.close()
            self._back = None
