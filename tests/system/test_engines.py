"""A real llama.cpp, overloaded, stopped and killed; and a real vLLM, where it is installed."""

import os
import signal
import subprocess
import sys
import urllib.request

import pytest

from support import engines
from support.common import ROOT, eventually, python, records
from support.programs import environment_python, running

pytestmark = pytest.mark.timeout(900)

RUN = ["-m", "otel_rl_trace", "run", "--"]
JOB = [sys.executable, ROOT / "tests/jobs/agent_job.py"]
QUICK = {"OTEL_RL_TRACE_HEARTBEAT_INTERVAL_S": "0.25", "OTEL_RL_TRACE_MIN_FREE_MB": "0"}


@pytest.fixture
def report(tmp_path, cli):
    def report(engine, *flags):
        python(*RUN, *JOB, engine.url, *flags, cwd=tmp_path, env=QUICK)
        return cli("report", tmp_path / "traces", "--json")

    return report


def warnings_of(answer):
    """A busy host may keep the job waiting for a core."""
    return [
        each for each in answer["diagnoses"] if each["severity"] != "info" and each["code"] != "cpu_starved"
    ]


@pytest.fixture(scope="module")
def two_slots():
    with engines.llama(2) as engine:
        yield engine


def test_llama_cpps_slots_are_exact_and_its_queue_is_what_it_counted(two_slots, report, tmp_path, cli):
    answer = report(two_slots, "--steps", 4)
    (found,) = warnings_of(answer)
    assert found["text"].startswith(
        f"The llama.cpp engine at {two_slots.address} has 2 slots for requests, while up to 8 want to run."
    )
    assert "--parallel" in found["advice"]
    samples = cli(
        "sql", tmp_path / "traces", "SELECT start_s, attrs FROM spans WHERE name = 'generate'", "--json"
    )
    assert len(samples) == answer["engines"][0]["requests"] == 32
    (limit,) = cli("whatif", tmp_path / "traces", "--faster", "generate=2", "--json")["limits"]
    assert limit["slots"] == 2


def test_an_engine_with_a_slot_for_each_rollout_gets_no_warning(two_slots, report):
    answer = report(two_slots, "--rollouts", 2, "--steps", 3, "--turns", 3, "--words", 30, "--tokens", 4)
    assert warnings_of(answer) == [] and answer["engines"][0]["cached_share"] > 0.4


@pytest.mark.thorough
def test_turns_that_miss_the_prefix_cache(two_slots, report):
    flags = ["--rollouts", 2, "--steps", 3, "--turns", 3, "--words", 30, "--tokens", 4]
    (found,) = warnings_of(report(two_slots, *flags, "--body", '{"cache_prompt": false}'))
    assert found["code"] == "prefix_cache_missed" and "cache_prompt" in found["advice"]


@pytest.mark.thorough
def test_a_client_with_too_few_connections_is_the_limit_and_not_the_engine(two_slots, report):
    (found,) = warnings_of(report(two_slots, "--connections", 1, "--rollouts", 6))
    assert (found["code"], found["evidence"]["limit"]) == ("client_limit", 1)


def broken(engine, tmp_path, cli, breaks, *flags):
    """The first warning, and the job."""
    command = list(
        map(
            str,
            [sys.executable, *RUN, *JOB, engine.url, "--steps", 999, "--rollouts", 2, "--tokens", 2, *flags],
        )
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running(command, cwd=tmp_path, env=os.environ | QUICK, **pipes) as job:
        while int(job.stdout.readline()) < 8 or not records(tmp_path / "traces", "engine"):
            pass
        breaks()

        def found():
            return [
                each
                for each in warnings_of(cli("stuck", tmp_path / "traces", "--json"))
                if "engine_" in each["code"]
            ]

        eventually(found, 120)
        (first,) = warnings_of(cli("stuck", tmp_path / "traces", "--json"))
        assert (
            first["culprits"][0]["engine"] == engine.address
            and engine.address in first["text"].split(". ")[0]
        )
        return first, job.stderr.read() if first["code"] == "engine_dead" else ""


def test_an_engine_that_is_stopped(tmp_path, cli):
    with engines.llama(2) as engine:
        found, _ = broken(engine, tmp_path, cli, lambda: engine.send_signal(signal.SIGSTOP))
    assert found["code"] == "engine_frozen"


def test_an_engine_that_is_killed_is_the_last_word_of_the_job(tmp_path, cli):
    with engines.llama(2) as engine:
        found, log = broken(engine, tmp_path, cli, engine.kill)
    assert (
        found["code"] == "engine_dead"
        and f"The job failed. The llama.cpp engine at {engine.address} is dead" in log
    )


def test_verifiers_runs_whole_with_no_configuration(two_slots, tmp_path, cli):
    script = ROOT / "tests/jobs/verifiers_job.py"
    env = QUICK | {"PRIME_RUNS_MODE": "disabled", "OTEL_RL_TRACE_TRANSCRIPTS": "1"}
    done = python(*RUN, environment_python("verifiers"), script, two_slots.url, cwd=tmp_path, env=env)
    rewards = sorted(map(float, done.stdout.split()[-4:]))
    query = """SELECT rollout, list(name ORDER BY start_s) AS names, any_value(group_id) AS group_id,
        max((attrs ->> 'rl.reward')::DOUBLE) AS reward,
        max((attrs ->> 'gen_ai.usage.output_tokens')::INT) AS tokens
        FROM spans GROUP BY rollout ORDER BY reward"""
    rollouts = cli("sql", tmp_path / "traces", query, "--json")
    assert [each["reward"] for each in rollouts] == pytest.approx(rewards)
    assert {tuple(each["names"]) for each in rollouts} == {
        ("rollout", "sandbox.start", "agent", "generate", "reward.length")
    }
    assert len({each["group_id"] for each in rollouts}) == 2 and all(each["tokens"] for each in rollouts)
    kept = cli("show", rollouts[-1]["rollout"], tmp_path / "traces", "--json")["transcript"]
    assert [each["role"] for each in kept["messages"]][-2:] == ["user", "assistant"]


def counted(engine, name):
    with urllib.request.urlopen(f"{engine.url}/metrics") as answer:
        return sum(float(line.split()[-1]) for line in answer if line.startswith(f"vllm:{name}{{".encode()))


@pytest.mark.thorough
@pytest.mark.not_on_pypi
def test_vllms_slots_and_queue_and_then_its_frozen_worker(report, tmp_path, cli):
    import psutil

    with engines.vllm("--max-num-seqs", 4) as engine:
        answer = report(engine, "--rollouts", 12, "--tokens", 8)
        (found,) = warnings_of(answer)
        assert (found["code"], found["evidence"]["limit"]) == (
            "engine_queue",
            4,
        ) and "--max-num-seqs" in found["advice"]
        assert answer["engines"][0]["queue_s"] == pytest.approx(
            counted(engine, "request_queue_time_seconds_sum"), rel=0.1
        )
        (tmp_path / "again").mkdir()
        workers = psutil.Process(engine.pid).children(recursive=True)
        found, _ = broken(engine, tmp_path / "again", cli, lambda: [each.suspend() for each in workers])
        assert found["code"] == "engine_frozen"


@pytest.mark.thorough
@pytest.mark.not_on_pypi
def test_vllms_preemptions(report):
    with engines.vllm("--max-num-seqs", 12, "--num-gpu-blocks-override", 14) as engine:
        (found,) = warnings_of(report(engine, "--rollouts", 12, "--words", 27, "--tokens", 20))
        assert (found["code"], found["evidence"]["preemptions"]) == (
            "engine_preempts",
            counted(engine, "num_preemptions_total"),
        )
