"""How a real job ends: what `run`, `stuck`, `report` and `watch` say of it, and that it ends as untraced."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.common import ROOT, eventually, python, records, tracing_on
from support.programs import environment_python, running, torchrun
from support.webhook import Hook

RUN = ["-m", "otel_rl_trace", "run"]
QUICK = {"OTEL_RL_TRACE_HEARTBEAT_INTERVAL_S": 0.5, "OTEL_RL_TRACE_MIN_FREE_MB": 0}
A_STEP = """
import ctypes, faulthandler, os, signal, sys, threading, time
import otel_rl_trace as rl
with rl.trace_step(0), rl.trace_span({"uid": 1}, "generate"):
    pass
"""


def job(folder, ending, start=A_STEP):
    (folder / "job.py").write_text(start + textwrap.dedent(ending))
    return [sys.executable, "job.py"]


def under_run(folder, command, *flags, env=()):
    return python(*RUN, *flags, "--", *command, cwd=folder, env=QUICK | dict(env), check=False)


def last_words(done):
    return " ".join(done.stderr.partition("The job failed.")[2].split())


ENDINGS = {
    "exception": ("{}['answer']", ["died of KeyError: 'answer'", "job.py:6"]),
    "after the close": ("rl.close_trace(); {}['answer']", ["died of KeyError: 'answer'", "job.py:6"]),
    "segfault": ("ctypes.string_at(0)", ["crashed with SIGSEGV", "job.py:6"]),
    "abort": ("os.abort()", ["crashed with SIGABRT", "job.py:6"]),
    "kill": ("os.kill(os.getpid(), signal.SIGKILL)", ["was killed by SIGKILL"]),
    "code": ("sys.exit(3)", ["exited with code 3"]),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_log_ends_with_the_cause_and_the_job_ends_as_it_would_untraced(tmp_path, ending, cli):
    code, words = ENDINGS[ending]
    command = job(tmp_path, code)
    plain = python(*command[1:], cwd=tmp_path, check=False)
    done = under_run(tmp_path, command)
    assert done.returncode in (plain.returncode, 128 - plain.returncode)
    assert plain.stderr.splitlines()[-1:] in (
        [],
        [line for line in done.stderr.splitlines() if line[:1] == "K"],
    )
    assert all(word in last_words(done) for word in words), done.stderr
    for question in ("stuck", "report"):
        found = cli(question, tmp_path / "traces", "--json")["diagnoses"]
        assert [each["code"] for each in found if each["severity"] != "info"] == ["process_dead"]
        assert all(word in found[0]["text"] for word in words)


def test_a_fatal_signal_before_the_first_span_has_its_stack(tmp_path):
    start = "import ctypes, otel_rl_trace as rl\nrl.get_tracer()\n"
    done = under_run(tmp_path, job(tmp_path, "ctypes.string_at(0)", start))
    assert "SIGSEGV" in last_words(done) and "job.py:3" in last_words(done), done.stderr


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)", "os.kill(os.getpid(), signal.SIGTERM)"])
def test_a_job_that_ends_well_or_is_asked_to_has_not_failed(tmp_path, ending):
    done = under_run(tmp_path, job(tmp_path, ending))
    assert "failed" not in done.stderr
    assert "SIGTERM" in ending or not list(tmp_path.glob("traces/.fault-*"))


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_jobs_own_faulthandler_and_its_timer_are_left_alone(tmp_path, when):
    own = "import faulthandler; faulthandler.enable(); faulthandler.dump_traceback_later(1)\n"
    start = own + A_STEP if when == "before" else A_STEP + own
    command = job(tmp_path, "time.sleep(3); ctypes.string_at(0)", start)
    done = python(*command[1:], cwd=tmp_path, env=tracing_on(tmp_path / "traces"), check=False)
    assert done.returncode == -signal.SIGSEGV
    assert "Timeout (0:00:01)!" in done.stderr and "Fatal Python error: Segmentation fault" in done.stderr


def test_with_track_exits_off_nothing_is_recorded_of_an_end(tmp_path):
    command = job(tmp_path, "print(faulthandler.is_enabled()); {}['answer']")
    done = python(*command[1:], cwd=tmp_path, env=tracing_on(tmp_path, track_exits=0), check=False)
    assert done.stdout == "False\n" and records(tmp_path, "close") and not records(tmp_path, "crash")


def test_watch_names_the_thread_that_holds_an_exit_after_the_close(tmp_path):
    ending = """
    threading.Thread(target=threading.Event().wait, name="engine-output").start()
    rl.close_trace()
    """
    with Hook() as hook:
        command = [sys.executable, *RUN, "--webhook", hook.url, "--", *job(tmp_path, ending)]
        env = os.environ | {name: str(value) for name, value in QUICK.items()}
        with running(command, cwd=tmp_path, env=env, stderr=subprocess.DEVNULL):
            eventually(lambda: hook.got, 60)
    assert hook.states()[0] == ("hung_at_exit", "firing") and '"engine-output"' in hook.got[0]["sentence"]


@pytest.mark.timeout(300)
def test_a_trl_rank_that_raises_under_torchrun_is_one_alert_and_every_answer(tmp_path, cli):
    command = [*torchrun(environment_python("trl"), 2), ROOT / "tests/jobs/trl_job.py", "out", "on_a_cluster"]
    with Hook() as hook:
        env = {"HF_HUB_OFFLINE": 1, "TRL_STEPS": 8, "TRL_FAILING_RANK": 1}
        done = under_run(tmp_path, command, "--webhook", hook.url, env=env)
    assert done.returncode == 1
    assert last_words(done).startswith("Rank 1 ") and "KeyError" in last_words(done), done.stderr[-3000:]
    assert "trl_task.py" in last_words(done) and "in reward.patient_reward of step 6" in last_words(done)
    assert [(alert["state"], alert["culprits"][0]["rank"]) for alert in hook.got] == [("firing", 1)]
    for question in ("stuck", "report"):
        found = cli(question, tmp_path / "traces", "--json")["diagnoses"]
        assert (found[0]["code"], found[0]["culprits"][0]["rank"]) == ("process_dead", 1)
        assert [each["impact"] for each in found].count("run") == 1


@contextmanager
def control_group(controller, **limits):
    """A new one inside our own. Gives what starts a command in it."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((path for _, names, path in rows if controller in names.split(",")), None)
    if own is None or not os.access(f"/sys/fs/cgroup/{controller}{own}", os.W_OK):
        pytest.skip("this needs control groups of version 1 that we may add to")
    group = Path(f"/sys/fs/cgroup/{controller}{own}", f"otel-rl-trace-test-{os.getpid()}")
    group.mkdir()
    try:
        for name, value in limits.items():
            (group / f"{controller}.{name}").write_text(str(value))
        yield ["-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh", sys.executable]
    finally:
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


@pytest.mark.thorough
def test_a_kill_by_the_kernel_for_lack_of_memory_is_called_that(tmp_path):
    command = job(tmp_path, "kept = [b'x' * 2**24 for _ in range(200) if not time.sleep(0.05)]")
    with control_group("memory", limit_in_bytes=600 * 2**20, swappiness=0) as inside:
        done = python(*inside, *RUN, "--", *command, executable="sh", cwd=tmp_path, env=QUICK, check=False)
    assert "killed by the kernel for lack of memory (its limit is 629.1 MB)" in last_words(done), done.stderr


@pytest.mark.thorough
def test_a_cpu_limit_is_called_throttling(tmp_path, cli):
    steps = """
    for step in range(1, 9):
        with rl.trace_step(step), rl.trace_span({"uid": step}, "reward"):
            until = time.thread_time() + 0.25
            while time.thread_time() < until:
                pass
    """
    with control_group("cpu", cfs_quota_us=20_000) as inside:
        env = tracing_on(tmp_path, heartbeat_interval_s=1)
        python(*inside, *job(tmp_path, steps)[1:], executable="sh", cwd=tmp_path, env=env)
    first = cli("report", tmp_path, "--json")["diagnoses"][0]
    assert (first["code"], first["severity"]) == ("cpu_throttled", "warning")
