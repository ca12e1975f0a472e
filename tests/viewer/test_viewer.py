"""The viewer as a process and over HTTP."""

import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import otel_rl_trace as rl
from otel_rl_trace import analysis
from otel_rl_trace.analysis.ingest import following
from otel_rl_trace.viewer import settings, snapshot, sources, start_trace_viewer
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import Views
from support.common import XTUNER_FILES, State, eventually, lines
from support.programs import fetch, running
from support.scripted import Script, grpo_step


@pytest.fixture(scope="module")
def viewer():
    with start_trace_viewer(XTUNER_FILES) as handle:
        yield handle


def status(url, path, method="GET", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request(method, path, headers=headers)
    return connection.getresponse().status


def is_gone(pid):
    stat = Path(f"/proc/{pid}/stat")
    return not stat.exists() or " Z " in stat.read_text()


@pytest.mark.slow
def test_api_trace_is_xtuners_payload(viewer):
    served = fetch(viewer.url + "/api/trace")
    # The files have one message, which quotes an answer.
    shown = 'ValueError: 答案 is not a number: "***"\nsecond line'
    events = [replace(e, error_msg=e.error_msg and shown) for e in analysis.load_trace_jsonl(XTUNER_FILES)]
    built = analysis.build_viewer_payload_from_events(events, trace_source="x")
    assert list(served) == list(built)
    assert [served[key] for key in ("task_summary", "timelines")] == [
        built[key] for key in ("task_summary", "timelines")
    ]


@pytest.mark.parametrize(
    ("path", "options", "expected"),
    [
        ("/", {}, 200),
        ("/proxy/8080/api/view?name=now", {"Host": "localhost:1"}, 200),
        ("/api/trace", {"Host": "rebound.example"}, 403),
        ("/", {"Host": "127.0.0.1.rebound.example"}, 403),
        ("/api/trace", {"method": "POST"}, 405),
        ("/api/sql?query=SELECT+1", {}, 404),
        ("/../../pyproject.toml", {}, 404),
        ("/api/view?name=now&scope=1;DROP", {}, 400),
        ("/api/view?name=__init__", {}, 400),
        ("/api/view?name=rollout&argument=%27%22%00", {}, 200),
        ("/api/view?name=steps&scope=12345", {}, 200),
    ],
)
@pytest.mark.slow
def test_it_only_reads_and_only_for_its_own_host_names(viewer, path, options, expected):
    assert status(viewer.url, path, **options) == expected


@pytest.mark.slow
def test_off_loopback_the_url_has_a_token_and_nothing_works_without_it(monkeypatch):
    # A stand-in for another interface: the socket stays on loopback, and is only judged not to be.
    monkeypatch.setattr(settings.ipaddress.IPv4Address, "is_loopback", False)
    with start_trace_viewer(XTUNER_FILES) as handle:
        token = re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=([\w-]{32})", handle.url)[1]
        paths = [
            "/",
            "/api/trace",
            "/api/trace?token=%C3%A9",
            f"/?token={token}",
            f"/api/trace?token={token}",
        ]
        assert [status(handle.url, path) for path in paths] == [403, 403, 403, 200, 200]
        assert token not in " ".join(handle.process.args)


@pytest.mark.slow
def test_a_session_does_what_xtuners_trainer_does_and_cleans_up_on_failure(tmp_path, caplog):
    caplog.set_level("INFO")
    config = rl.TraceConfig(enabled=True, min_free_mb=0)
    with (
        pytest.raises(KeyError),
        rl.tracing_session(config, experiment_dir=tmp_path, logger=logging.getLogger("t")) as session,
    ):
        assert session.output_dir == tmp_path / "producer_trace" and session.output_dir.is_dir()
        assert "empty" in fetch(session.viewer.url + "/api/view?name=now")
        rl.trace_event(State(), "x")
        eventually(lambda: fetch(session.viewer.url + "/api/trace")["event_count"] == 1)
        raise KeyError
    assert caplog.messages == [f"Producer Trace Viewer: {session.viewer.url}"]
    assert session.viewer.process.returncode is not None and rl.get_trace_env_vars() == {}


@pytest.mark.parametrize(
    ("settings", "rank"), [({}, 1), ({"viewer_enabled": False}, 0), ({"enabled": False}, 0)]
)
def test_no_viewer_on_other_ranks_or_when_it_is_off(tmp_path, settings, rank):
    with rl.tracing_session(
        rl.TraceConfig(**{"enabled": True} | settings), experiment_dir=tmp_path, rank=rank
    ) as session:
        assert session.viewer is None
    assert (tmp_path / "producer_trace").exists() == settings.get("enabled", True)


@pytest.mark.slow
def test_a_taken_port_is_a_warning(folder, warnings_given, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        config = rl.TraceConfig(enabled=True, output_dir=folder, viewer_port=port, min_free_mb=0)
        with rl.tracing_session(config, logger=logging.getLogger("t")) as session:
            rl.trace_event(State(), "training goes on")
            assert status(session.viewer.url, "/") == 200
        assert "cannot listen" in cli("view", folder, "--port", port, code=2)
    assert f"port {port} is taken" in warnings_given()[0] and len(lines(folder)) == 1


@pytest.mark.slow
def test_it_answers_while_its_parent_is_frozen_and_ends_when_that_is_killed():
    code = f"""
import time
from otel_rl_trace.viewer import start_trace_viewer
viewer = start_trace_viewer({str(XTUNER_FILES)!r})
print(viewer.url, viewer.process.pid, flush=True)
time.sleep(100)"""
    with running([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as parent:
        url, pid = parent.stdout.readline().split()
        os.kill(parent.pid, signal.SIGSTOP)
        assert status(url, "/api/trace") == 200
    eventually(lambda: is_gone(pid))


@pytest.mark.slow
def test_the_command_takes_xtuners_flags(cli):
    flags = ["--serve", "--host", "127.0.0.1", "--port", "0", "--refresh-interval", "0.5", "--scope", "all"]
    with running(
        [sys.executable, "-m", "otel_rl_trace", "view", XTUNER_FILES, *flags],
        stdout=subprocess.PIPE,
        text=True,
    ) as view:
        assert fetch(view.stdout.readline().split()[-1] + "/api/trace")["event_count"] == 479
        view.terminate()
        assert view.wait(30) == 0
    assert "--scope" in cli("view", XTUNER_FILES, "--scope", "some", code=2)
    assert "--trace-url" in cli("view", XTUNER_FILES, "--trace-url", "javascript:alert(1)", code=2)


@pytest.mark.slow
def test_an_answer_that_the_end_cuts_short_prints_no_error():
    code = f"""
import time
from otel_rl_trace.cli import main
from otel_rl_trace.viewer import server
server._ROUTES["trace"] = lambda *_: print("asked", flush=True) or time.sleep(2)
main(["view", {str(XTUNER_FILES)!r}, "--port", "0"])"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running([sys.executable, "-c", code], **pipes) as view:
        connection = HTTPConnection(urlsplit(view.stdout.readline().split()[-1]).netloc)
        connection.request("GET", "/api/trace")
        assert view.stdout.readline() == "asked\n"
        view.terminate()
        assert view.communicate(timeout=30)[1] == ""
        connection.close()


@pytest.fixture
def long_run(folder):
    script = Script(folder)
    driver, worker = script.process(), script.process("Engine")
    for step in range(20):
        grpo_step(driver, worker, step, step * 20)
    return script.write()


@pytest.mark.slow
def test_shards_may_vanish_and_the_folder_too(long_run, monkeypatch):
    monkeypatch.setattr(sources, "_FRESH_S", 0)
    views = Views(Settings(str(long_run)))
    before = views.get("now", "all")["view"]["totals"]
    for file in long_run.iterdir():
        file.unlink()
    long_run.rmdir()
    assert views.get("now", "all")["view"]["totals"] == before and before["completed"] == 320


@pytest.mark.slow
def test_a_long_run_lets_go_of_old_steps_and_reads_them_again_on_request(long_run, monkeypatch):
    monkeypatch.setattr(following, "FOLLOWED_ROWS", 1000)
    views = Views(Settings(str(long_run)))
    expected = [
        views.get(*asked, refresh=False)["view"] for asked in (("hotspots", "4"), ("hotspots", "all"))
    ]
    eventually(lambda: views.get("now")["skips_history"])
    across = views.get("steps")["view"]["steps"]
    assert [row["path_totals"] is not None for row in across] == [False] * 17 + [True] * 3
    for asked, view in zip(("4", "all"), expected, strict=True):
        again = views.get("hotspots", asked)["view"]
        assert [(s["stage"], s["count"]) for s in again["stages"]] == [
            (s["stage"], s["count"]) for s in view["stages"]
        ]
    assert views.get("rollout", "all", "t:40001")["view"]["rollout"]["uid"] == "40001"


@pytest.mark.slow
def test_a_static_page_keeps_to_its_bound_and_says_what_it_left_out(long_run, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "STATIC_DATA_BYTES", 100_000)
    said = cli("view", long_run, "-o", tmp_path / "run.html")
    config = re.search(r'type="application/json">(.*?)</script>', (tmp_path / "run.html").read_text())[1]
    assert 50_000 < len(config) < 102_000 and re.search(r"\b\d of 20 steps in detail", said)
    assert json.loads(config)["snapshot"]["left_out"] in said


@pytest.mark.slow
def test_a_static_page_that_is_out_of_time_has_only_the_totals(long_run, cli, tmp_path):
    assert "0 of 20 steps in detail" in cli(
        "view", long_run, "-o", tmp_path / "run.html", "--time-limit", 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["Source", "read_new"])
def test_a_failure_to_read_passes(long_run, monkeypatch, failing):
    def fail(*arguments, **keywords):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(sources, "_FRESH_S", 0)
    monkeypatch.setattr(following, "FOLLOWED_ROWS", 1000)
    views = Views(Settings(str(long_run)))
    before = views.get("now", "all")["view"]["totals"]
    with monkeypatch.context() as patch, suppress(OSError):
        patch.setattr(following if failing == "Source" else following.Source, failing, fail)
        views.get("now")
    assert views.get("now", "all")["view"]["totals"] == before


@pytest.mark.slow
def test_writing_a_static_page_says_how_far_it_is(long_run, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("otel_rl_trace.cli.view._PROGRESS_INTERVAL_S", 0)
    said = cli("view", long_run, "-o", tmp_path / "run.html", "--time-limit", 1e-3)
    assert re.findall(r"Writing the page: (\d+) views", said) == ["5", "10"]
