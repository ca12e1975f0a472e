"""Runs the worked examples of docs/architecture.md."""

import re
import shutil

import pytest

from otel_rl_trace.analysis import Run, diagnoses
from otel_rl_trace.analysis.ingest import storage, summaries
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import Views
from support.common import ROOT
from support.scripted import Script, grpo_step


@pytest.fixture
def run_example():
    """Runs the Python under a heading, and afterwards takes back what that registered."""
    built_in = list(diagnoses.DIAGNOSES)
    storages = dict(storage.STORAGES)

    def run_example(heading):
        page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
        section = re.search(rf"^### {heading}\n(.*?)(?=^##|\Z)", page, re.MULTILINE | re.DOTALL)[1]
        (code,) = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
        exec(code, {"__name__": "example"})

    yield run_example
    diagnoses.DIAGNOSES[:] = built_in
    storage.STORAGES.clear()
    storage.STORAGES.update(storages)


def test_the_diagnosis_reaches_the_json_the_terminal_and_the_viewer(run_example, folder, cli):
    run_example("A diagnosis")
    script = Script(folder)
    process = script.process()
    for uid, calls in ((1, 51), (2, 50)):
        rollout = process.span("rollout", 0, 60, uid=uid)
        for call in range(calls):
            process.span("tool.search", call, call + 1, rollout)
    report = cli("report", script.write(), "--json")
    first, second = report["diagnoses"][:2]
    assert (first["code"], first["culprits"], second["severity"]) == (
        "many_tool_calls",
        [{"rollout": "t:1"}],
        "info",
    )
    assert first["text"] in report["findings"] and first["text"] in cli("report", folder).splitlines()[0]
    assert Views(Settings(str(folder))).get("hotspots")["view"]["diagnoses"][0] == first


def test_the_storage_serves_commands_summaries_and_the_viewer(
    run_example, folder, cli, tmp_path, receiver, monkeypatch
):
    monkeypatch.setattr(summaries, "WORTH_SAVING_BYTES", 0)
    script = Script(folder)
    process = script.process(until=90, closes=True)
    for step in range(3):
        grpo_step(process, process, step, 20 * step, groups=1, size=2)
    url = "zip://" + shutil.make_archive(tmp_path / "run", "zip", script.write())
    assert "cannot read from zip:// locations" in cli("report", url, code=2)
    run_example("A place to keep shards")
    every_span = "FROM spans ORDER BY ALL"
    assert cli("sql", url, every_span, "--json") == cli("sql", folder, every_span, "--json")
    first, again = Run.open(url, steps=1), Run.open(url, steps=1)
    assert again.sql(every_span) == first.sql(every_span) and again.model.source.summary.skips_history
    assert Views(Settings(url)).get("now", "all")["view"]["totals"]["completed"] == 6
    assert [cli("ship", url, "--endpoint", receiver.url, "--json")["sent"] for _ in range(2)] == [36, 0]
