"""MLflow's server takes our spans over OTLP, and its own API gives them back."""

import base64
import json
import os
import signal
import subprocess
import urllib.request
from collections import Counter
from pathlib import Path

import pytest

import otel_rl_trace as rl
from support.common import BIG_UID, XTUNER_FILES, State, ends, eventually, free_port, name_of
from support.programs import environment_python, fetch
from support.scripted import Script, grpo_step

pytestmark = pytest.mark.thorough

# No reports of usage, no download of model prices, and none of its background workers.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [Path(environment_python("mlflow")).with_name("mlflow"), "server", "--workers=1"]
    command += ["--host=127.0.0.1", f"--port={port}", "--backend-store-uri=sqlite:///mlflow.db"]
    env = {"PATH": os.environ["PATH"], "HOME": str(home)} | QUIET
    with subprocess.Popen(command, cwd=home, env=env, start_new_session=True) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            eventually(lambda: fetch(f"{url}/api/2.0/mlflow/experiments/get?experiment_id=0"), 150)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # it serves from a child


class Experiment:
    """A new one, to which spans now go."""

    def __init__(self, url, name):
        self.url = url
        self.id = self._post("2.0/mlflow/experiments/create", name=name)["experiment_id"]
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = url
        os.environ["OTEL_EXPORTER_OTLP_HEADERS"] = f"x-mlflow-experiment-id={self.id}"

    def _post(self, path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/api/{path}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)

    def traces(self, **search):
        where = [{"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": self.id}}]
        found = self._post("3.0/mlflow/traces/search", locations=where, max_results=500, **search)
        return found.get("traces", [])

    def spans(self):
        url = f"{self.url}/api/3.0/mlflow/traces/get?allow_partial=true&trace_id="
        found = [span for each in self.traces() for span in fetch(url + each["trace_id"])["trace"]["spans"]]
        for span in found:
            for key in ("trace_id", "span_id", "parent_span_id"):
                span[key] = base64.b64decode(span.get(key, "")).hex() or None
            span["attributes"] = {each["key"]: each["value"].popitem()[1] for each in span["attributes"]}
        return found


@pytest.fixture
def experiment(mlflow, request):
    return Experiment(mlflow, request.node.name)


def tree(spans):
    return Counter(
        (span["trace_id"], span["span_id"], span["parent_span_id"], span["name"]) for span in spans
    )


def tree_in(folder):
    lines = [(line["otel"], name_of(line)) for line in ends(folder)]
    return Counter((otel["trace"], otel["span"], otel.get("parent"), name) for otel, name in lines)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_live_spans_arrive_whole_and_ship_adds_no_copies(experiment, configure, folder, cli, compression):
    os.environ["OTEL_EXPORTER_OTLP_COMPRESSION"] = compression
    configure(run_id="live")
    with rl.trace_step(3):
        for sample in map(State, range(BIG_UID, BIG_UID + 4)):
            with rl.trace_span(sample, "rollout", reward=0.5, score=float("nan"), text="名\ud800"):
                rl.trace_event(sample, "queued")
                assert rl.flush_trace(60)  # so that children come before their parent
        with pytest.raises(TimeoutError), rl.trace_span(sample, "judge"):
            raise TimeoutError("no answer")
    assert rl.flush_trace(60) and rl.trace_stats()["otlp_sent"] == 10
    rl.close_trace()

    spans = experiment.spans()
    assert tree(spans) == tree_in(folder) and len(spans) == 10
    named = {span["name"]: span for span in spans}
    expected = {"rl.train_step": 3, "rl.task.name": "gsm8k", "rl.reward": 0.5, "score": "nan"}
    assert named["rollout"]["attributes"].items() >= expected.items()
    assert named["judge"]["attributes"]["rl.rollout.uid"] == str(BIG_UID + 3)
    assert named["judge"]["status"] == {"code": "STATUS_CODE_ERROR", "message": "TimeoutError: no answer"}
    assert base64.b64decode(named["rollout"]["links"][0]["span_id"]).hex() == named["train.step"]["span_id"]
    assert len(experiment.traces(filter="tags.`rl.run.id` = 'live'")) == 5
    # The last rollout has two roots. The first to arrive gives the trace its state.
    assert {trace["state"] for trace in experiment.traces()} == {"OK"}

    assert cli("ship", folder, "--json")["sent"] == 10
    assert tree(experiment.spans()) == tree(spans)


def test_ship_sends_a_run_with_a_refit_a_failure_and_a_hang(experiment, folder, cli):
    script = Script(folder)
    driver, engine = script.process(), script.process("Engine")
    driver.step(0, 0, 20)
    grpo_step(driver, engine, 0, 0, groups=12)
    engine.refit(1, 15, 18, step=0, stages=[("wire_transfer", 15, 17)])
    driver.span("failed", 1, 2.5, uid="f", error="ValueError: bad")
    driver.span("hung", 1, uid="h")
    script.write()

    assert cli("ship", folder, "--json")["markers"] == 1
    assert Counter(trace["state"] for trace in experiment.traces()) == {"OK": 98, "ERROR": 2}
    assert cli("ship", folder, "--run-is-over", "--json")["unfinished"] == 1
    spans = experiment.spans()
    named = {span["name"]: span for span in spans}
    assert tree(spans) == tree_in(folder) + tree([named["hung"], named["rl.stuck"]]) and len(spans) == 582
    assert named["rl.stuck"]["trace_id"] == named["hung"]["trace_id"]
    assert named["hung"]["attributes"]["rl.outcome"] == "unfinished"
    assert named["failed"]["status"]["message"] == "ValueError: bad"
    assert named["failed"]["end_time_unix_nano"] - named["failed"]["start_time_unix_nano"] == 1.5e9


def test_ship_sends_xtuners_files(experiment, cli, tmp_path):
    assert cli("ship", XTUNER_FILES, "--run-is-over", "--state", tmp_path / "state", "--json")["sent"] == 278
    assert len(experiment.spans()) == 278


def test_with_no_experiment_the_error_names_the_header(mlflow, cli, tmp_path):
    flags = ["--endpoint", mlflow, "--state", tmp_path / "state"]
    assert "x-mlflow-experiment-id" in cli("ship", XTUNER_FILES, *flags, code=1)
