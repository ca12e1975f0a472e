"""Puts the page together as one file, live or with its data inside."""

import base64
import json
import secrets
from importlib import resources
from string import Template
from typing import Any

import msgspec

from otel_rl_trace.analysis.results import Data
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import BAR_ROWS, Views

STATIC_DATA_BYTES = 8 * 2**20
_STEPS_OF_EACH_KIND = 6  # the slowest, and the last
_ROLLOUTS = 150
_VERSIONS = 20


def render(settings: Settings, snapshot: Data | None = None) -> str:
    """The page's HTML. With a `snapshot` it asks no server."""
    folder = resources.files(__package__) / "static"
    # As data URLs the modules need no other request: the page works from a file, and under any path prefix.
    modules = {
        f"viewer/{file.name}": "data:text/javascript;base64," + base64.b64encode(file.read_bytes()).decode()
        for file in folder.iterdir()
        if file.name.endswith(".js")
    }
    config = {
        "scope": "all" if settings.scope == "all" else "latest",
        "refresh_s": settings.refresh_interval_s,
        "bar_rows": BAR_ROWS,
        "snapshot": snapshot,
    }
    return Template((folder / "index.html").read_text(encoding="utf-8")).substitute(
        nonce=secrets.token_hex(12),
        style=(folder / "style.css").read_text(encoding="utf-8"),
        imports=json.dumps({"imports": modules}),
        config=_in_script(config).decode(),
    )


class _Answers:
    """Answers that are kept for as long as there is room for them."""

    def __init__(self, views: Views) -> None:
        self.kept: dict[str, Data] = {}
        self._views = views
        self._room = STATIC_DATA_BYTES

    def add(self, name: str, scope: str, argument: str = "") -> Data:
        """The answer, or an empty one if it was left out."""
        key = f"{name}|{scope}|{argument}"
        if key not in self.kept and self._room > 0:
            view = self._views.get(name, scope, argument, refresh=False)["view"]
            self._room -= len(_in_script({key: view}))
            if self._room >= 0:
                self.kept[key] = view
        return self.kept.get(key, {})

    def add_step(self, scope: str) -> list[str]:
        """Add a step and the details of its last bars, and return the rollouts that ended last."""
        timeline = self.add("steps", scope).get("timeline") or {}
        last = []
        for first in range(0, timeline.get("rollouts", 0), BAR_ROWS)[-2:]:
            bars = self.add("bars", scope, str(first)).get("bars", [])
            last += [bar["rollout"] for bar in bars[-3:]]
        return last

    def count(self, prefix: str) -> int:
        """How many with an argument were kept, of one view and scope."""
        return sum(key.startswith(prefix) and key != prefix for key in self.kept)


def snapshot(views: Views) -> Data:
    """The answers that the page will ask for, the most wanted first, until they fill the size bound."""
    heading = views.get("now")
    del heading["view"]
    answers = _Answers(views)
    wanted: list[str] = []
    for scope in ("all", "latest"):
        wanted += [row["rollout"] for row in answers.add("now", scope).get("open", []) if row["rollout"]]
        hotspots = answers.add("hotspots", scope)
        wanted += [row["rollout"] for row in hotspots.get("slowest", [])]
        wanted += [row["example"] for row in hotspots.get("errors", []) if row["example"]]
        answers.add("rollout", scope)
        answers.add("refit", scope)
        wanted += answers.add_step(scope)
    all_steps = answers.add("steps", "all").get("steps", [])
    slowest = sorted(all_steps, key=lambda row: -row["duration_s"])[:_STEPS_OF_EACH_KIND]
    steps = sorted({row["step"] for row in slowest + all_steps[-_STEPS_OF_EACH_KIND:]})
    for scope in map(str, steps):
        wanted += answers.add_step(scope)
        for name in ("now", "hotspots", "refit"):
            answers.add(name, scope)
    for version in answers.add("refit", "all").get("versions", [])[-_VERSIONS:]:
        answers.add("refit", "all", version["key"])
    for rollout in list(dict.fromkeys(wanted))[:_ROLLOUTS]:
        answers.add("rollout", "all", rollout)

    total = sum(answers.add("now", "all").get("totals", {}).values())
    in_detail = sum(f"steps|{step}|" in answers.kept for step in steps)
    left_out = (
        f"This snapshot has totals for the whole run, {in_detail} of {len(all_steps)} steps in detail, "
        f"{answers.count('rollout|all|')} of {total:,} rollouts (the open, failed and slowest), and the "
        f"ranks of {answers.count('refit|all|')} refit versions. For the rest, run `otel-rl-trace view` on "
        "the trace folder."
    )
    return {"heading": heading, "answers": answers.kept, "left_out": left_out}


def _in_script(value: Any) -> bytes:
    return msgspec.json.encode(value).replace(b"<", rb"\u003c")
