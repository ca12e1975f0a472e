"""What was released stays. Add to these fixtures; never change what is in them."""

import importlib
import inspect
import json

import typer

from otel_rl_trace import TraceConfig
from otel_rl_trace.analysis import Run, load_trace_jsonl
from otel_rl_trace.cli import app
from support.common import DATA

MODULES = [
    "otel_rl_exporters",
    *(f"otel_rl_trace{name}" for name in ("", ".analysis", ".refit", ".testing", ".viewer")),
]


def parameters(function):
    marks = {
        inspect.Parameter.KEYWORD_ONLY: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
        inspect.Parameter.VAR_POSITIONAL: "...",
    }
    found = inspect.signature(function).parameters.values()
    return " ".join(marks.get(p.kind, "") + p.name + ("" if p.default is p.empty else "=") for p in found)


def public_surface():
    """Each name with its parameters: `*` marks one that is keyword-only, and `=` one with a default."""
    surface = {"TraceConfig": " ".join(f"*{field}=" for field in TraceConfig.model_fields)}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            surface[path] = parameters(thing) if inspect.isfunction(thing) else ""
            for member in vars(thing) if inspect.isclass(thing) and thing is not TraceConfig else ():
                if (member == "__init__" or not member.startswith("_")) and inspect.isroutine(
                    getattr(thing, member)
                ):
                    surface[f"{path}.{member}"] = parameters(getattr(thing, member))
    for name, command in typer.main.get_command(app).commands.items():
        surface[f"otel-rl-trace {name}"] = " ".join(
            f"*{flag}=" for p in command.params for flag in p.opts if flag[0] == "-"
        )
    return surface


def test_every_released_name_parameter_and_flag_is_still_there():
    released, now = json.loads((DATA / "public_names.json").read_text()), public_surface()
    assert sorted(now) == sorted(released), "a new public name goes in public_names.json"
    for name, before in released.items():
        old, new = before.split(), now[name].split()
        assert [p for p in new if p in old and not p.startswith("*")] == [
            p for p in old if not p.startswith("*")
        ], name
        assert set(old) <= set(new) and all(
            p.endswith("=") or p.startswith("**") for p in set(new) - set(old)
        ), name


def test_a_folder_of_format_version_1_reads_whole():
    folder = DATA / "format-1"
    with Run.open(folder) as run:
        report = run.report()
        assert (report["events"], report["rollouts"], report["skipped_lines"]) == (25, 4, 0)
        assert report["totals"] == {
            "completed": 1,
            "failed": 1,
            "aborted": 0,
            "cancelled": 1,
            "running": 1,
            "lost": 0,
        }
        assert [(v["version"], v["slowest_stage"]) for v in run.refits()["versions"]] == [
            ("2", "wire_transfer")
        ]
        assert [row["stage"] for row in run.stuck()["stuck"]] == ["engine"]
    assert {event.uid for event in load_trace_jsonl(folder)} == {2**127 + 1, "two", 3, 4}
