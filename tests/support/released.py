"""Asks every command and route about the traces in `data/released`, which release 0.1.0 wrote.

They hold three steps of grouped rollouts, a refit with a slow rank, a failed trial, a failed and an aborted
rollout, a clock that is behind, a pause, a rollout that hangs and a process that was killed. `answers.json`
and `keys.json` beside them are what these functions gave with that release. Add to them; never change them.
"""

import io
import json
import os
import shutil
import time
from contextlib import redirect_stdout
from unittest import mock

from otel_rl_trace.cli import main
from otel_rl_trace.viewer import start_trace_viewer
from support.common import DATA
from support.otlp import Receiver
from support.programs import fetch

RELEASED = DATA / "released"
NOW_S = 1_800_000_000.0

QUESTIONS = {
    "report": ["report", "{traces}"],
    "report of a step": ["report", "{traces}", "--step", "1"],
    "stuck": ["stuck", "{traces}"],
    "stuck, failing": ["stuck", "{traces}", "--fail-after", "2"],
    "steps": ["steps", "{traces}"],
    "refit": ["refit", "{traces}"],
    "show a large uid": ["show", str(2**127 + 1), "{traces}"],
    "show a failed one": ["show", "math:2", "{traces}"],
    "show an aborted one": ["show", "math:105", "{traces}"],
    "show a lost one": ["show", "math:201", "{traces}"],
    "show an open one": ["show", "math:202", "{traces}"],
    "compare": ["compare", "{traces}@0", "{traces}@1"],
    "sql events": ["sql", "{traces}", "FROM events WHERE uid = '2' ORDER BY timestamp_s, stage"],
    "sql spans": ["sql", "{traces}", "FROM spans WHERE uid = '2' ORDER BY start_s, name"],
    "sql refits": ["sql", "{traces}", "FROM refits ORDER BY version, rank"],
    "export": ["export", "{traces}", "-o", "{scratch}/spans.csv"],
    "ship": ["ship", "{traces}", "--endpoint", "{endpoint}"],
    "import": ["import", "{scratch}/refit.log", "{scratch}/train.log", "--output-dir", "{traces}"],
}
ROUTES = [
    "/api/trace",
    "/api/view?name=now&scope=all",
    "/api/view?name=steps&scope=1",
    "/api/view?name=bars&scope=1&argument=0",
    "/api/view?name=hotspots&scope=all",
    "/api/view?name=rollout&scope=all",
    "/api/view?name=rollout&scope=all&argument=math:2",
    "/api/view?name=rollout&scope=all&argument=math:1",
    "/api/view?name=rollout&scope=all&argument=10",
    "/api/view?name=refit&scope=all",
]


def run_command(*arguments):
    """A command's exit code and its JSON."""
    with redirect_stdout(io.StringIO()) as printed:
        code = main([*map(str, arguments), "--json"])
    return code, printed.getvalue()


def command_answers(scratch):
    """The exit code and the JSON of each question, asked of a copy that has one damaged line."""
    traces = shutil.copytree(RELEASED / "shards", scratch / "traces")
    (traces / "producer_trace_damaged_000000.jsonl").write_text("not JSON\n")
    (scratch / "refit.log").write_text((DATA / "refit.log").read_text() + "MX_REFIT_TIMING {\n")
    shutil.copy(DATA / "event_EXPORT_TRAIN_STATE.log", scratch / "train.log")
    answers = {}
    with Receiver() as receiver, mock.patch.object(time, "time", lambda: NOW_S):
        for name, arguments in QUESTIONS.items():
            places = {"traces": traces, "scratch": scratch, "endpoint": receiver.url}
            code, printed = run_command(*(argument.format(**places) for argument in arguments))
            answers[name] = {"exit": code, "json": json.loads(printed.replace(str(scratch), "SCRATCH"))}
    return answers


def other_keys(scratch):
    """The keys of answers whose values depend on the moment or the machine. Call `command_answers` first."""
    traces = scratch / "traces"
    answers = {"report with Train attempts": json.loads(run_command("report", traces)[1])}
    with mock.patch.dict(os.environ, OTEL_RL_TRACE_OUTPUT_DIR=str(traces), OTEL_RL_TRACE_FUNCTIONS="no:f=x"):
        answers["doctor"] = json.loads(run_command("doctor", "--local")[1])
    with start_trace_viewer(traces, run="run", trace_url="http://127.0.0.1:1") as viewer:
        for route in ROUTES:
            answers[route] = fetch(viewer.url + route)
    return {name: keys_of(answer) for name, answer in answers.items()}


def keys_of(value, path=""):
    """The path of every key in a JSON value, such as `.steps[].straggler.rollout`."""
    found = set()
    if isinstance(value, list):
        for item in value:
            found.update(keys_of(item, f"{path}[]"))
    elif isinstance(value, dict):
        for key, item in value.items():
            found.add(f"{path}.{key}")
            found.update(keys_of(item, f"{path}.{key}"))
    return sorted(found)


def pinned(name):
    return json.loads((RELEASED / name).read_text(encoding="utf-8"))
