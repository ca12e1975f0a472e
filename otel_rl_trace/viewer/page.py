"""Puts the page together as one file, live or with its data inside."""

import base64
import json
import secrets
from importlib import resources
from string import Template
from typing import Any

import msgspec

from otel_rl_trace.analysis.database import Row
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import BAR_ROWS, Views

STATIC_DATA_BYTES = 8 * 2**20
_STEPS, _ROLLOUTS, _VERSIONS = 12, 150, 20


def render(settings: Settings, snapshot: Row | None = None) -> str:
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


def snapshot(views: Views) -> Row:
    """The answers that the page will ask for, the most wanted first, until they fill the size bound."""
    answers: dict[str, Row] = {}
    room = STATIC_DATA_BYTES

    def add(name: str, scope: str, argument: str = "") -> Row:
        nonlocal room
        key = f"{name}|{scope}|{argument}"
        if key not in answers and room > 0:
            view = views.get(name, scope, argument, refresh=False)["view"]
            if (size := len(_in_script({key: view}))) <= room:
                answers[key] = view
            room -= size
        return answers.get(key, {})

    def add_step(scope: str) -> Row:
        found = add("steps", scope)
        count = (found.get("timeline") or {}).get("rollouts", 0)
        for first in range(0, count, BAR_ROWS)[-2:]:
            wanted.extend(bar["rollout"] for bar in add("bars", scope, str(first)).get("bars", [])[-3:])
        return found

    heading = views.get("now")
    wanted: list[str] = []
    for scope in ("all", "latest"):
        wanted += [row["rollout"] for row in add("now", scope).get("open", []) if row["rollout"]]
        hotspots = add("hotspots", scope)
        wanted += [row["rollout"] for row in hotspots.get("slowest", [])]
        wanted += [row["example"] for row in hotspots.get("errors", []) if row["example"]]
        add("rollout", scope), add("refit", scope), add_step(scope)
    all_steps = answers.get("steps|all|", {}).get("steps", [])
    slowest = sorted(all_steps, key=lambda row: -row["duration_s"])[: _STEPS // 2]
    steps = sorted({row["step"] for row in slowest + all_steps[-_STEPS // 2 :]})
    for scope in map(str, steps):
        add_step(scope), add("now", scope), add("hotspots", scope), add("refit", scope)
    for version in answers.get("refit|all|", {}).get("versions", [])[-_VERSIONS:]:
        add("refit", "all", version["key"])
    for rollout in list(dict.fromkeys(wanted))[:_ROLLOUTS]:
        add("rollout", "all", rollout)

    def kept(prefix: str) -> int:
        return sum(key.startswith(prefix) and key != prefix for key in answers)

    total = sum(answers.get("now|all|", {}).get("totals", {}).values())
    in_detail = sum(f"steps|{step}|" in answers for step in steps)
    left_out = (
        f"This snapshot has totals for the whole run, {in_detail} of {len(all_steps)} steps in detail, "
        f"{kept('rollout|all|')} of {total:,} rollouts (the open, failed and slowest), and the ranks of "
        f"{kept('refit|all|')} refit versions. For the rest, run `otel-rl-trace view` on the trace folder."
    )
    del heading["view"]
    return {"heading": heading, "answers": answers, "left_out": left_out}


def _in_script(value: Any) -> bytes:
    return msgspec.json.encode(value).replace(b"<", rb"\u003c")
