"""The sampler as a process beside a real job. The engines are set answers, and NVML's library a stand-in."""

import subprocess

import psutil
import pytest

from support.common import DATA, ROOT, eventually, records, script, tracing_on
from support.programs import program
from support.serving import Serving

PATH = "/v1/completions"
ENGINE = {
    PATH: (DATA / "engines/vllm-response.json").read_bytes(),
    "/metrics": (DATA / "engines/vllm-metrics.txt").read_bytes(),
}
WAITING = """
import glob, os, sys, time, requests, otel_rl_trace as rl
def wait_for(text, count):
    while sum(open(name).read().count(text) for name in glob.glob(sys.argv[1] + "/rl_trace_*")) < count:
        time.sleep(0.1)
"""


def samplers_of(folder):
    commands = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    return [command for command in commands if "otel_rl_trace.sampler" in command and str(folder) in command]


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_only_the_jobs_own_engine_is_asked_and_only_while_the_job_lives(folder, cli, ending):
    job = f"""
for url, stage in zip(sys.argv[2:], ["judge", "generate", "generate"]):
    with rl.trace_span({{"uid": 1}}, stage):
        requests.post(url + "{PATH}", headers={{"Authorization": "Bearer secret"}})
wait_for('"kind":"engine"', 3)
{ending}"""
    hosted = ENGINE | {PATH: b'{"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 1}}'}
    with Serving(ENGINE) as judge, Serving(hosted) as api, Serving(ENGINE) as engine:
        env = tracing_on(folder, heartbeat_interval_s=0.2)
        script(WAITING + job, folder, judge.url, api.url, engine.url, env=env, check=False)
        eventually(lambda: not samplers_of(folder))
    assert not judge.requests_for("/metrics") and not api.requests_for("/metrics")
    assert {name for headers in engine.requests_for("/metrics") for name in headers} == {"Host", "Connection"}
    assert not list(folder.glob(".sampler*"))
    answer = cli("report", folder, "--json")
    assert [(each["engine"], each["kv_tokens"]) for each in answer["engines"]] == [(engine.address, 1792)]
    assert cli("sql", folder, "SELECT DISTINCT pid FROM spans", "--json") and len(answer["runs"]) == 1
    if ending == "pass":
        assert answer["run"]["state"] == "ended"
        cli("compact", folder, "--to", folder.parent / "archive")
        assert cli("report", folder.parent / "archive", "--json")["engines"] == answer["engines"]


def test_an_engine_that_the_user_names_is_asked_and_exported_by_watch(folder):
    from support.watching import samples, values, watching

    job = 'with rl.trace_step(0):\n    wait_for(\'"kind":"engine"\', 2)\n    os.kill(os.getpid(), 9)'
    with Serving(ENGINE) as engine:
        script(WAITING + job, folder, env=tracing_on(folder, engine_urls=engine.address), check=False)
        eventually(lambda: not samplers_of(folder))
    with watching(folder, metrics_port=0) as watcher:
        watcher.look()
        assert list(values(samples(watcher), "rl_engine_preemptions_total").values()) == [12]


def test_without_a_gpu_or_an_engine_nothing_is_started(folder):
    done = script(
        WAITING + "with rl.trace_step(0): wait_for('heartbeat\"', 2)",
        folder,
        env=tracing_on(folder, heartbeat_interval_s=0.2),
    )
    assert done.stderr == "" and len(records(folder, "resource")) == 1


def test_the_gpus_are_read_through_pynvml(folder, tmp_path, cli):
    library = tmp_path / "libnvidia-ml.so.1"
    subprocess.run(
        [program("cc"), "-shared", "-fPIC", "-o", library, ROOT / "tests/support/stand_in_nvml.c"], check=True
    )
    job = """
rl.tracing.sampler_orders.DRIVER_FILE = "/dev/null"
os.environ["JOB_PID"] = str(os.getpid())
with rl.trace_step(0), rl.trace_span(None, "update"):
    wait_for('"kind":"gpus"', 7)
"""
    env = tracing_on(folder, heartbeat_interval_s=0.2) | {"LD_LIBRARY_PATH": tmp_path, "RANK": 3}
    script(WAITING + job, folder, env=env)
    eventually(lambda: not samplers_of(folder))
    answer = cli("report", folder, "--json")
    found = {each["code"]: each for each in answer["diagnoses"]}
    assert "Xid 79" in found["gpu_failed"]["text"] and found["gpu_failed"]["culprits"][0]["rank"] == 3
    assert "900 MHz, against 1,980" in found["gpu_throttled"]["text"]
    assert [round(each["idle_hours"] / each["hours"], 2) for each in answer["gpus"]] == [0.4, 0.1]
    assert "GPUs, the idlest first" in cli("report", folder)
