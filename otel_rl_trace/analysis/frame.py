"""The tables that every question starts from: one selection of a source, at one moment."""

import time
from collections.abc import Callable
from functools import cached_property

from otel_rl_trace.analysis.database import Database, Row, script
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.liveness import Liveness, judge
from otel_rl_trace.analysis.selection import Selection
from otel_rl_trace.analysis.source import Source


class Frame:
    """A database has one frame at a time: making another replaces this one's views."""

    def __init__(self, source: Source, selection: Selection, now_s: float | None = None) -> None:
        self.source, self.selection, self.db = source, selection, source.db
        self._wall_s = now_s or source.read_at_s or time.time()
        self._remembered: dict[str, list[Row]] = {}
        self._built: set[str] = set()
        steps, rest = selection.in_steps(), f"{selection.in_run()} AND {selection.in_task()}"
        first_s = last_s = None
        if selection.steps is not None:
            first_s, last_s = self.db.execute(
                f"SELECT min(at_s), max(at_s) FROM all_events WHERE {steps}"
            ).fetchall()[0]
        for view, base, start in (
            ("chosen", "all_spans", "start_s"),
            ("chosen_events", "all_events", "at_s"),
        ):
            # A refit that does not know its step belongs to the steps that were going on.
            during = "false" if first_s is None else f"{start} BETWEEN {first_s!r} AND {last_s!r}"
            self.db.execute(
                f"""CREATE OR REPLACE VIEW {view} AS FROM {base}
                WHERE {rest} AND ({steps} OR (train_step IS NULL AND subject = 'refit' AND {during}))"""
            )
        if not source.has_views:  # they follow `chosen` when it is replaced
            self.db.execute(script("views"))
            source.has_views = True

    @cached_property
    def liveness(self) -> Liveness:
        return judge(self.db, self.selection, self._wall_s)

    def need(self, *names: str) -> Database:
        """Run the scripts of these names, each once."""
        for name in names:
            if name not in self._built:
                if name == "stuck":
                    _ = self.liveness
                self.db.execute(script(name))
                self._built.add(name)
        return self.db

    def remember(self, name: str, compute: "Callable[[Frame], list[Row]]") -> list[Row]:
        if name not in self._remembered:
            self._remembered[name] = compute(self)
        return self._remembered[name]

    def stage_names(self) -> list[str]:
        """Those that take most time first."""
        query = """SELECT name FROM chosen_events WHERE edge <> ''
            GROUP BY name ORDER BY count(rollout) = 0, sum(elapsed_s) DESC, name"""
        return [name for (name,) in self.db.execute(query).fetchall()]

    def require_match(self) -> None:
        selection, db = self.selection, self.db
        if selection == Selection() or db.value("SELECT 1 FROM chosen_events LIMIT 1"):
            return
        for what, wanted in (("run", selection.run), ("task", selection.task)):
            known = [
                row[what]
                for row in db.rows(f"SELECT DISTINCT {what} FROM all_events WHERE {what} NOT NULL ORDER BY 1")
            ]
            if wanted is not None and wanted not in known:
                raise InputError(
                    f"there is no {what} {wanted!r}; the files have {', '.join(known[:10]) or 'none'}"
                )
        first, last = self.source.step_range()
        have = "no steps" if first is None else f"steps {first} to {last}"
        raise InputError(f"nothing matches the filters; the files have {have}")
