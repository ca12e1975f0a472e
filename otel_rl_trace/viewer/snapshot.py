"""Chooses the answers that go inside a static page. The page shows as a link only what is among them."""

import math
import time
from collections.abc import Callable, Iterator

from otel_rl_trace.analysis.results import Data
from otel_rl_trace.analysis.results.phrases import size
from otel_rl_trace.viewer.contents import BAR_ROWS
from otel_rl_trace.viewer.page import in_script
from otel_rl_trace.viewer.views import Views

STATIC_DATA_BYTES = 8 * 2**20
_TABS = ("now", "steps", "hotspots", "rollout", "refit")
_STEPS_OF_EACH_KIND = 6  # those that a diagnosis names, the slowest, and the last
_ROLLOUTS = 400
_LAST_BARS = 3
_VERSIONS = 20
_LAUNCHES = 8

_Question = tuple[str, str, str]  # view, scope and argument


class _Answers:
    """Answers that are kept for as long as there is room and time for them."""

    def __init__(self, views: Views, time_limit_s: float, progress: Callable[[str], None]) -> None:
        self._progress = progress
        self._deadline = time.monotonic() + time_limit_s
        self.kept: dict[str, Data] = {}
        self.rollouts = 0
        self._views = views
        self._room = STATIC_DATA_BYTES

    def get(self, name: str, scope: str, argument: str = "") -> Data:
        return self.kept.get(f"{name}|{scope}|{argument}", {})

    def add(self, *questions: _Question, always: bool = False) -> bool:
        """All of them or none."""
        if (self._room <= 0 or time.monotonic() > self._deadline) and not always:
            return False
        new = {
            "|".join(question): self._views.get(*question, refresh=False)["view"]
            for question in questions
            if "|".join(question) not in self.kept
        }
        self._room -= len(in_script(new))
        self._progress(f"{len(self.kept) + len(new):,} views, {size(STATIC_DATA_BYTES - self._room)} so far")
        if self._room >= 0 or always:
            self.kept |= new
        return self._room >= 0 or always

    def add_scope(self, scope: str, *, always: bool = False) -> None:
        """Its tabs, and then what they link to."""
        if not self.add(*((tab, scope, "") for tab in _TABS), always=always):
            return
        self.add(("timeline", scope, ""))
        for tab in _TABS:
            self.add_linked(self.get(tab, scope), scope)
        self._add_bars(self.get("steps", scope), scope, "")
        step = self.get("steps", scope).get("step") or {}
        launches = [
            row["launch"] for row in self.get("steps", scope)["steps"] if row["step"] == step.get("step")
        ]
        for launch in launches[-_LAUNCHES:] if len(launches) > 1 and scope.lstrip("-").isdigit() else ():
            if launch and self.add(("steps", scope, launch)):
                self.add_linked(self.get("steps", scope, launch), scope)
                self._add_bars(self.get("steps", scope, launch), scope, launch)

    def add_linked(self, view: Data, scope: str) -> None:
        for rollout in _rollouts_in(view):
            self.add_rollout(rollout)
        for lead in _leads_in(view):
            if lead["view"] == "refit" and lead["argument"]:
                self.add(("refit", scope, lead["argument"]))

    def add_rollout(self, wanted: str) -> None:
        if self.get("rollout", "all", wanted) or self.rollouts >= _ROLLOUTS:
            return
        if self.add(("rollout", "all", wanted)):
            found = self.get("rollout", "all", wanted)
            self.rollouts += "rollout" in found
            for link in (found.get("waits") or {}).get("links", []):
                self.add_rollout(link["rollout"] or wanted)
            self.add_linked(found, "all")
            for match in found.get("matches", []):  # one in each trial
                self.add_rollout(match["trace_id"] or wanted)

    def _add_bars(self, view: Data, scope: str, launch: str) -> None:
        count = (view.get("timeline") or {}).get("rollouts", 0)
        for first in range(0, count, BAR_ROWS)[-2:]:
            argument = f"{first} {launch}".strip()
            if self.add(("bars", scope, argument)) and first + BAR_ROWS >= count:
                for bar in self.get("bars", scope, argument)["bars"][-_LAST_BARS:]:
                    self.add_rollout(bar["rollout"])


def snapshot(
    views: Views, time_limit_s: float = math.inf, progress: Callable[[str], None] = lambda _: None
) -> Data:
    """The answers that the page will ask for, the most wanted first, until size or time runs out."""
    heading = views.get("now", refresh=False)
    del heading["view"]
    answers = _Answers(views, time_limit_s, progress)
    for scope in ("all", "latest"):
        answers.add_scope(scope, always=True)
    columns = answers.get("steps", "all")["steps"]
    if views.settings.recent:
        columns = [row for row in columns if row["path_totals"] is not None]
    scopes = _steps_worth_having(answers, columns)
    for scope in scopes:
        answers.add_scope(scope)
    versions = answers.get("refit", "all")["versions"]
    in_detail = sum(answers.add(("refit", "all", version["key"])) for version in versions[::-1][:_VERSIONS])

    steps = sum(bool(answers.get("steps", scope)) for scope in scopes)
    total = sum(answers.get("now", "all")["totals"].values())
    extent = "its latest steps" if views.settings.recent and heading["skips_history"] else "the whole run"
    others = f" The folder's {heading['runs'] - 1:,} other runs are not in it." if heading["runs"] > 1 else ""
    left_out = (
        f"This snapshot has totals for {extent}, {steps} of {len(heading['step_numbers']):,} steps in "
        f"detail, {answers.rollouts} of {total:,} rollouts (the open, failed and slowest), and the ranks of "
        f"{in_detail} of {len(versions):,} refit versions.{others} What it lacks is not a link. For that, "
        "run `otel-rl-trace view` on the trace folder."
    )
    return {"heading": heading, "answers": answers.kept, "left_out": left_out}


def _steps_worth_having(answers: _Answers, columns: list[Data]) -> list[str]:
    leads = [lead for tab in _TABS for lead in _leads_in(answers.get(tab, "all"))]
    slowest = sorted(columns, key=lambda row: -row["duration_s"])
    kinds = (
        [lead["scope"] for lead in leads if lead["scope"] is not None],
        [str(row["step"]) for row in slowest],
        [str(row["step"]) for row in reversed(columns)],
    )
    chosen: list[str] = []
    for scopes in kinds:
        chosen += [scope for scope in dict.fromkeys(scopes) if scope not in chosen][:_STEPS_OF_EACH_KIND]
    return chosen


def _leads_in(view: Data) -> Iterator[Data]:
    for leads in view.get("leads", []):
        yield from leads


def _rollouts_in(view: Data) -> Iterator[str]:
    """Those that a view links to."""
    yield from (lead["argument"] for lead in _leads_in(view) if lead["view"] == "rollout")
    step = view.get("step")
    if isinstance(step, dict) and step["straggler"] and step["straggler"]["rollout"]:
        yield step["straggler"]["rollout"]
    for rows, key in (
        ("open", "rollout"),
        ("slowest", "rollout"),
        ("suggestions", "rollout"),
        ("errors", "example"),
    ):
        yield from (row[key] for row in view.get(rows, []) if row[key])
