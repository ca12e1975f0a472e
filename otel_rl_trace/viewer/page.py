"""Puts the page together as one file, live or with its data inside."""

import base64
import json
import secrets
from importlib import resources
from string import Template
from typing import Any

import msgspec

from otel_rl_trace.analysis.results import Data
from otel_rl_trace.analysis.results.budget import PARTS
from otel_rl_trace.viewer.contents import BAR_ROWS
from otel_rl_trace.viewer.settings import Settings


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
        "parts": PARTS,
        "bar_rows": BAR_ROWS,
        "snapshot": snapshot,
    }
    return Template((folder / "index.html").read_text(encoding="utf-8")).substitute(
        nonce=secrets.token_hex(12),
        style=(folder / "style.css").read_text(encoding="utf-8"),
        imports=json.dumps({"imports": modules}),
        config=in_script(config).decode(),
    )


def in_script(value: Any) -> bytes:
    return msgspec.json.encode(value).replace(b"<", rb"\u003c")
