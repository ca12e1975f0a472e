"""The databases behind a live page: one that follows the run's latest steps, and one for a look back."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.frame import Frame
from otel_rl_trace.analysis.selection import Selection, Steps
from otel_rl_trace.analysis.source import Source, bytes_under
from otel_rl_trace.analysis.timeline import latest_step

_LARGE_BYTES = 200 * 2**20  # a smaller folder is simply read whole
_FRESH_S = 0.2


class Sources:
    def __init__(self, path: Path, run: str | None) -> None:
        self._path, self._wanted_run = path, run
        self._live: Source | None = None
        self._back: tuple[Selection, Source] | None = None
        self._lighter: Future[Source] | None = None
        self._frames: dict[Source, Frame] = {}
        self._heading: Row | None = None
        self._stages: dict[str, None] = {}  # in the order first seen, which gives each its colour

    @property
    def live(self) -> Source:
        if self._live is None:
            only = Selection() if bytes_under(self._path) > _LARGE_BYTES else None
            self._live = Source(self._path, only=only, following=True)
            self._live.read_new()
        return self._live

    def refresh(self) -> None:
        if self._live is None or time.time() - self._live.read_at_s < _FRESH_S:
            return
        if self._lighter is not None and self._lighter.done():
            lighter, self._lighter = self._lighter.result(), None
            self._live.db.close()
            self._live = lighter
        elif self._lighter is None and self._live.has_outgrown:
            self._live.save_summary(at_least_bytes=0)
            self._lighter = ThreadPoolExecutor(1).submit(self._live.reopened)
        self._live.read_new()
        self._frames.clear()
        self._heading = None

    def emptiness(self) -> str | None:
        try:
            self.live.require_lines()
        except InputError as error:
            return str(error)
        return None

    def heading(self) -> Row:
        """What every view shows at its top."""
        if self._heading is None:
            source = self.live
            runs = [
                row["run"]
                for row in source.db.rows(
                    "SELECT run FROM writers WHERE run NOT NULL GROUP BY run ORDER BY max(last_s)"
                )
            ]
            # Of several runs in one folder, the one that was last heard from.
            self._run = self._wanted_run or (runs[-1] if len(runs) > 1 else None)
            frame = self.frame_of(source, None)
            self._stages |= dict.fromkeys(frame.stage_names())
            self._heading = {
                "run": self._run or next(iter(runs), None),
                "runs": len(runs),
                "latest_step": latest_step(frame),
                "step_range": source.step_range(),
                "liveness": asdict(frame.liveness) | {"description": frame.liveness.describe()},
                "skips_history": source.summary.skips_history,
                "stage_order": list(self._stages)[:200],
            }
        return self._heading

    def has_stage(self, *names: str) -> bool:
        return any(name in self._stages for name in names)

    def holding(self, selection: Selection | None) -> Source:
        """A source that has all of `selection`. None asks for no more than the latest steps."""
        live = self.live
        if selection is None or not live.summary.skips_history:
            return live
        if selection.steps is not None and selection.steps[0] not in {
            row["step"] for row in live.summary.skipped_steps()
        }:
            return live
        if self._back is None or self._back[0] != selection:
            self._close_back()
            self._back = (
                selection,
                Source(self._path, only=selection if selection.steps else None, following=True),
            )
        source = self._back[1]
        if source not in self._frames and (selection.steps is None or not source.read_at_s):
            source.read_new()
        return source

    def frame(self, step: int | None, *, whole: bool = False) -> Frame:
        self.heading()
        steps = None if step is None else (step, step)
        return self.frame_of(self.holding(Selection(steps=steps) if whole or steps else None), steps)

    def frame_of(self, source: Source, steps: Steps | None) -> Frame:
        selection, frame = Selection(self._run, steps), self._frames.get(source)
        if frame is None or frame.selection != selection:
            frame = self._frames[source] = Frame(source, selection)
        return frame

    def steps_in(self, source: Source) -> list[int]:
        found = "SELECT DISTINCT train_step FROM all_events WHERE train_step NOT NULL AND "
        return [step for (step,) in source.db.execute(found + Selection(self._run).in_run()).fetchall()]

    def close(self) -> None:
        self._close_back()
        if self._live is not None:
            self._live.db.close()

    def _close_back(self) -> None:
        if self._back is not None:
            self._back[1].db.close()
            self._back = None
