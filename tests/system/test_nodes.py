"""`collect`, `doctor` and `compact`, with a second Ray node whose trace folder is in a mount of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from otel_rl_trace.analysis import Run
from support.cluster import ray_cluster, unshare
from support.common import ROOT, eventually, free_port, lines, python, tracing_on
from support.programs import running
from support.scripted import Script

JOIN = 'mount -t tmpfs none "$1" && exec "$2" "$3"'


def command(cluster, *arguments, env=None, code=0):
    done = python("-m", "otel_rl_trace", *arguments, "--json", env=cluster.env | (env or {}), check=False)
    assert done.returncode == code, done.stdout + done.stderr
    return json.loads(done.stdout[done.stdout.index("{\n") :])


@pytest.mark.thorough
def test_two_nodes_that_cannot_see_each_others_folder_one_of_which_dies(
    folder, tmp_path, receiver, monkeypatch
):
    monkeypatch.setenv("RAY_health_check_period_ms", "500")  # or Ray takes a minute to call it dead
    folder.mkdir()
    out, env = tmp_path / "collected", tracing_on(folder, write_mode="direct")
    with ray_cluster(dashboard=False) as cluster:
        join = [
            *unshare(),
            "bash",
            "-c",
            JOIN,
            "-",
            folder,
            sys.executable,
            ROOT / "tests/jobs/second_node.py",
        ]
        with running(
            join, env=os.environ | cluster.env, start_new_session=True, stdout=subprocess.PIPE, text=True
        ) as node:
            try:
                assert any("joined" in line for line in node.stdout)
                cluster.run("on_each_node.py", "first", env=env)
                assert len(lines(folder)) == 1

                checked = command(
                    cluster, "doctor", env=env | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}, code=1
                )
                assert [(row["shared"], row["collector_error"]) for row in checked["nodes"]] == [
                    (False, None)
                ] * 2
                (problem,) = checked["problems"]
                assert "loopback" in problem["finding"] and "collect" in checked["notes"][0]

                first = command(cluster, "collect", folder, "-o", out)
                assert len(lines(out)) == 2 and all(abs(row["clock_offset_s"]) < 5 for row in first["nodes"])
                follow = [sys.executable, "-m", "otel_rl_trace", "collect", folder, "-o", out, "--follow"]
                with running(
                    follow, env=os.environ | cluster.env, stderr=subprocess.PIPE, text=True
                ) as following:
                    cluster.run("on_each_node.py", "second", env=env)
                    eventually(lambda: len(lines(out)) == 4)
                    os.killpg(node.pid, signal.SIGKILL)
                    assert any("Could not reach" in line for line in following.stderr)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(node.pid, signal.SIGKILL)
        assert len(command(cluster, "collect", folder, "-o", out, code=1)["unreachable"]) == 1
    assert (
        len({line["uid"] for line in lines(out)})
        == len(lines(out))
        == Run.open(out).report()["rollouts"]
        == 4
    )


def test_compact_on_two_nodes_one_of_which_is_killed_midway(folder, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    archive = tmp_path / "archive"

    def write_shards(where, count):
        script = Script(where, length_s=5000)
        for uid in range(count):
            script.process(until=9, closes=True).span("generate", 0, 9, uid=f"{count}-{uid}")
        return {file.name: file.read_bytes() for file in script.write().iterdir()}

    ours = write_shards(folder, 3)
    join = [*unshare(), "bash", "-c", JOIN, "-", folder, sys.executable, ROOT / "tests/jobs/second_node.py"]
    compact = [sys.executable, "-m", "otel_rl_trace", "compact", folder, "--to", archive, "--remove", "--ray"]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        ray_cluster(dashboard=False) as cluster,
        running(join, env=os.environ | cluster.env, start_new_session=True, **piped) as node,
    ):
        try:
            assert any("joined" in line for line in node.stdout)
            # An open descriptor lets us see the node's disk, also once the node has gone.
            descriptor = os.open(f"/proc/{node.pid}/root{folder}", os.O_RDONLY)
            its_folder = Path(f"/proc/self/fd/{descriptor}")
            theirs = write_shards(its_folder, 100)
            with running(compact, env=os.environ | cluster.env, **piped) as compacting:
                eventually(lambda: len(list(its_folder.glob("*.jsonl"))) < len(theirs) - 2, 60)
                os.killpg(node.pid, signal.SIGKILL)
                said = compacting.stdout.read()
                assert compacting.wait() == 1 and "Left as it is" in said, said
        finally:
            with suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)
    left = [shutil.copy(shard, archive) for shard in its_folder.glob("*.jsonl")]
    os.close(descriptor)
    assert 0 < len(left) < len(theirs) and not list(folder.glob("*.jsonl"))
    cli("export", archive, "--format", "jsonl", "-o", tmp_path / "back")
    assert {file.name: file.read_bytes() for file in (tmp_path / "back").iterdir()} == ours | theirs


def test_a_measured_clock_offset_is_corrected_for(folder):
    script = Script(folder)
    request = script.process().span("request", 10, 20, uid=1)
    script.process("Engine", host="late", skew_s=-7).span("engine", 11, 19, request)
    script.write()
    assert Run.open(folder).report()["health"]["clock_skew"][0]["at_least_s"] == -6
    for file in folder.glob("rl_trace*"):
        file.write_text(
            file.read_text().replace('"host.name":"late"', '"host.name":"late","ray.node.id":"n"')
        )
    clock = {"v": 1, "kind": "clock", "data": {"node_id": "n", "offset_s": -7, "error_s": 0.001}}
    (folder / "rl_trace_clocks_000000.jsonl").write_text(
        json.dumps({"timestamp_s": script.zero, "otel": clock})
    )
    run = Run.open(folder)
    assert [span["start_s"] - script.zero for span in run.show(1)["spans"]] == [10, 11]
    assert run.report()["health"]["notes"] == []


def test_doctor_gives_each_settings_source_and_how_to_mend_what_is_wrong(cli, tmp_path):
    (tmp_path / "file").touch()
    os.environ.update(XTUNER_TRACE_ENABLED="1", OTEL_RL_TRACE_OUTPUT_DIR=str(tmp_path / "file" / "x"))
    os.environ.update(
        OTEL_RL_TRACE_OTLP_HEADERS="key=hunter2",
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{free_port()}",
    )
    result = cli("doctor", "--local", "--json", code=1)
    sources = {row["setting"]: row["source"] for row in result["config"]}
    assert [sources[key] for key in ("enabled", "output_dir", "run_id")] == [
        "XTUNER_TRACE_ENABLED",
        "OTEL_RL_TRACE_OUTPUT_DIR",
        "default",
    ]
    folder, collector = result["problems"]
    assert (
        "cannot write" in folder["finding"]
        and "Connection refused" in collector["finding"]
        and "hunter2" not in str(result)
    )
    os.environ.update(OTEL_RL_TRACE_OUTPUT_DIR=str(tmp_path), OTEL_RL_TRACE_OTLP_ENABLED="0")
    assert "No problem found" in cli("doctor", "--local") and not list(tmp_path.glob(".doctor*"))


def test_doctor_finds_a_disk_under_the_default_floor(cli, folder, monkeypatch):
    os.environ.update(OTEL_RL_TRACE_ENABLED="1", OTEL_RL_TRACE_OUTPUT_DIR=str(folder))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**30))
    assert "has only 1024 MiB free" in cli("doctor", "--local", code=1)
    os.environ["OTEL_RL_TRACE_MIN_FREE_MB"] = "1000"
    cli("doctor", "--local")


def test_doctor_lists_what_attached(folder):
    env = tracing_on(folder, functions="colorsys:rgb_to_hls=a,colorsys:rgb_to_hlss=b")
    result = json.loads(
        python("-m", "otel_rl_trace", "doctor", "--local", "--json", env=env, check=False).stdout
    )
    assert [row["state"] for row in result["functions"]] == ["attached", "not found"]
    assert "rgb_to_hls" in result["problems"][0]["finding"].partition("was not found")[2]
