"""Jobs of the frameworks that are not on PyPI, and what they leave behind."""

import json
import os
import subprocess
import sys
from functools import cached_property

import pytest

from otel_rl_trace.analysis import Run
from support.common import ROOT
from support.programs import python_that_has

MODEL = ROOT / ".tools" / "smollm"


class Job:
    """A finished tests/jobs/FRAMEWORK_job.py. `run` has options for `otel-rl-trace run`, or is None."""

    def __init__(self, framework, work, *arguments, run=(), env=None):
        self.work = work
        self.folder = work / "traces"
        command = [
            python_that_has(framework),
            ROOT / f"tests/jobs/{framework}_job.py",
            work,
            MODEL,
            *arguments,
        ]
        if not MODEL.exists():
            pytest.skip("the tokenizer is not installed; run `make tools`")
        if run is not None:
            ours = [sys.executable, "-m", "otel_rl_trace", "run", "--output-dir", self.folder, *run]
            command = [*ours, "--", *command]
        variables = os.environ | {"OTEL_RL_TRACE_MIN_FREE_MB": "0"} | (env or {})
        with (work / "log").open("w") as log:
            done = subprocess.run(command, env=variables, cwd=work, stdout=log, stderr=log, timeout=800)
        self.log = (work / "log").read_text()
        assert done.returncode == 0, self.log[-8000:]

    def rows(self, pattern):
        """The lines of the JSONL files that match."""
        files = sorted(self.work.glob(pattern))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    @cached_property
    def spans(self):
        with Run.open(self.folder) as run:
            rows = run.sql(
                "SELECT * REPLACE (coalesce(attrs, '{}')::VARCHAR AS attrs) FROM spans ORDER BY start_s"
            )
        return [row | {"attrs": json.loads(row["attrs"])} for row in rows]

    def named(self, name):
        return [span for span in self.spans if span["name"] == name]

    def roots(self, validation=False):
        return [
            span for span in self.named("rollout") if span["attrs"].get("rl.validation", False) == validation
        ]

    def traces_sent(self, path):
        """The trace id in each request that the engine got at this path."""
        requests = json.loads((self.work / "requests.json").read_text())
        return [
            each["traceparent"] and each["traceparent"].split("-")[1]
            for each in requests
            if each["path"] == path
        ]

    def assert_healthy(self, cli, but_for=()):
        """`but_for` has the codes of the warnings that the job has earned."""
        assert [span["name"] for span in self.spans if span["outcome"] != "ok"] == []
        assert [
            line for line in self.log.splitlines() if "is not traced" in line or "failed while" in line
        ] == []
        warnings = [
            finding
            for command in ("report", "steps", "refit", "stuck")
            for finding in cli(command, self.folder, "--json")["diagnoses"]
            if finding["severity"] != "info"
        ]
        assert [finding["code"] for finding in warnings] == list(but_for), warnings


def holds(outer, inner):
    return outer["start_s"] <= inner["start_s"] and inner["end_s"] <= outer["end_s"]
