"""The tables that every question starts from: one selection of a source, at one moment."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from otel_rl_exporters.format import roles
from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.ingest.database import Queries, script
from otel_rl_trace.analysis.ingest.selection import Selection
from otel_rl_trace.analysis.ingest.source import Source
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.liveness import judge_processes

P = ParamSpec("P")
T = TypeVar("T")

_NEEDS = re.compile(r"-- Needs: (.*)")
_THRESHOLD = re.compile(r"\$\{(\w+)}")
_NAMES = {"tool": f"regexp_replace(name, '(?i){roles.NO_TOOL}', '')"}
_ROLES_BY_NAME = " ".join(
    f"WHEN regexp_matches({_NAMES.get(role, 'name')}, '(?i){pattern}') THEN '{role}'"
    for role, pattern in roles.PATTERNS.items()
)


class TraceModel:
    """What a source says of one selection. It holds until the source reads more.

    Its tables are in a schema of its own, so that any number of models can share a source.
    """

    def __init__(self, source: Source, selection: Selection) -> None:
        self.source = source
        self.selection = selection
        self.db = source.db.in_new_schema()
        self.answers: dict[object, Any] = {}  # of the functions marked `once`
        self._built: set[str] = set()
        self._select()
        self.need("spans")
        self.liveness = judge_processes(self.db, source, self.need)

    def need(self, *names: str) -> Queries:
        """Make the tables of these scripts in `sql/`, and of those that their first lines name, each once."""
        for name in names:
            if name in self._built:
                continue
            text = sql(name)
            if needs := _NEEDS.match(text):
                self.need(*needs[1].split(", "))
            self.db.execute(text)
            self._built.add(name)
        return self.db

    def of_any_step(self) -> "TraceModel":
        """The same without its filter on steps."""
        if self.selection.steps is None:
            return self
        return TraceModel(self.source, replace(self.selection, steps=None))

    def require_match(self) -> None:
        """Raise if the filters let nothing through, saying what the files have instead."""
        if self.selection == Selection() or self.db.value("SELECT 1 FROM selected_events LIMIT 1"):
            return
        runs = "SELECT run FROM all_events UNION SELECT run FROM writers"
        for what, wanted, query in (
            ("run", self.selection.run, runs),
            ("task", self.selection.task, "SELECT task FROM all_events"),
        ):
            known = self.db.column(f"SELECT DISTINCT {what} FROM ({query}) WHERE {what} NOT NULL ORDER BY 1")
            if wanted is not None and wanted not in known:
                choices = ", ".join(known[:10]) or "none"
                raise InputError(f"there is no {what} {wanted!r}; the files have {choices}")
        first, last = self.source.step_range(self.selection)
        have = "no steps" if first is None else f"steps {first} to {last}"
        raise InputError(f"nothing matches the filters; the files have {have}")

    def _select(self) -> None:
        selection = self.selection
        in_steps = selection.in_steps()
        in_run_and_task = f"{selection.in_run()} AND {selection.in_task()}"
        self.db.execute(
            f"""CREATE MACRO is_selected_step(train_step) AS {in_steps};
            CREATE VIEW selected_writers AS FROM writers WHERE {selection.writes_run()};
            CREATE VIEW spans_of_any_step AS FROM all_spans WHERE {in_run_and_task}"""
        )
        during = "IS NULL"
        if selection.steps is not None:
            ((first_s, last_s),) = self.db.tuples(
                f"SELECT min(at_s), max(at_s) FROM all_events WHERE {in_steps}"
            )
            if first_s is not None:
                during = f"BETWEEN {first_s!r} AND {last_s!r}"
        for kind, start in (("spans", "start_s"), ("events", "at_s")):
            # A refit that does not know its step belongs to the steps that were going on.
            self.db.execute(
                f"""CREATE VIEW selected_{kind} AS FROM all_{kind} WHERE {in_run_and_task}
                AND ({in_steps} OR (train_step IS NULL AND subject = 'refit' AND {start} {during}))"""
            )


def sql(name: str) -> str:
    """The text of `sql/<name>.sql`, with its thresholds filled in."""
    text = script(__package__, name).replace("${ROLES_BY_NAME}", _ROLES_BY_NAME)
    return _THRESHOLD.sub(lambda match: repr(getattr(thresholds, match[1])), text)


def once(compute: Callable[Concatenate[TraceModel, P], T]) -> Callable[Concatenate[TraceModel, P], T]:
    """Work an answer out once for each model and its arguments. Callers share it, so none may change it."""

    @wraps(compute)
    def remembered(model: TraceModel, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = compute, args, *kwargs.items()
        if key not in model.answers:
            model.answers[key] = compute(model, *args, **kwargs)
        answer: T = model.answers[key]
        return answer

    return remembered


@once
def subjects(model: TraceModel) -> list[str]:
    """What the selected spans belong to, other than rollouts. It spares queries that would find nothing."""
    return model.db.column("SELECT DISTINCT subject FROM selected_events WHERE subject IS NOT NULL")
