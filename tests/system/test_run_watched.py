"""`run --watch` and `run --fail-after` on real jobs."""

import os
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from support.common import ROOT, eventually, python
from support.programs import running
from support.webhook import Hook

JOB = [sys.executable, ROOT / "tests/jobs/watched_job.py"]
EVENTFUL = str(ROOT / "tests/jobs/eventful_job.py")
QUICK = {"OTEL_RL_TRACE_HEARTBEAT_INTERVAL_S": 0.5, "OTEL_RL_TRACE_MIN_FREE_MB": 0}
# With a shorter wait between SIGTERM and SIGKILL.
RUN = ["-c", "from otel_rl_trace.cli import main, tree; tree.GRACE_S = 1; raise SystemExit(main())", "run"]


def test_a_stuck_job_is_announced_saved_and_ended_with_all_its_processes_and_no_other(tmp_path):
    with Hook() as hook, running(["sleep", "300"]) as stranger:
        flags = ["--fail-after", 5, "--webhook", hook.url]
        done = python(*RUN, *flags, "--", *JOB, "hang", env=QUICK, cwd=tmp_path, check=False)
        assert stranger.poll() is None
    assert done.returncode == 86, done.stderr
    assert hook.states() == [("slow_but_alive", "firing"), ("job_stuck", "firing")]
    assert hook.got[1]["sentence"].startswith("Rollout 205 is stuck")
    assert "WARNING slow_but_alive" in done.stderr and "Rollout 205" in done.stderr and not done.stdout
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 2
    eventually(
        lambda: not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids)
    )
    (saved,) = tmp_path.glob("traces/evidence/*")
    assert "watched_job.py" in (saved / "stacks.txt").read_text() and (saved / "page.html").stat().st_size


def test_a_healthy_job_keeps_its_exit_code_and_outlives_its_watcher(tmp_path):
    command = [sys.executable, *RUN, "--fail-after", "20", "--", *JOB, "healthy"]
    with running(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:

        def watchers():
            return [each for each in psutil.Process(run.pid).children() if "beside" in str(each.cmdline())]

        eventually(watchers)[0].kill()
        said = run.stderr.read()
        assert run.wait() == 7
    assert "is started again" in said and "exited with code 7" in said
    assert re.findall(r"(?:WARNING|CRITICAL) (\w+)", said) == ["process_dead"]


LIMIT_S = 4
SEEDS = int(os.getenv("WATCHDOG_SEEDS", "3"))


def suspend(run, how):
    """For longer than the limit: as a scheduler does, as Ctrl-Z does, or only the job, as a debugger does."""
    is_chosen = {
        "all": lambda each: True,
        "group": lambda each: os.getpgid(each.pid) == run.pid,
        "job": lambda each: each.cmdline()[1:2] == [EVENTFUL],
    }[how]
    chosen = []
    for each in [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):  # such as one that has written a page
            if is_chosen(each) and each.status() != psutil.STATUS_ZOMBIE:
                each.suspend()
                chosen.append(each)
    time.sleep(LIMIT_S + 5)
    for each in chosen:
        each.resume()


def live_through(seed, folder):
    folder.mkdir()
    ways = random.Random(seed)
    job = [sys.executable, EVENTFUL, str(seed), str(LIMIT_S + 5)]
    command = [sys.executable, *RUN, "--fail-after", str(LIMIT_S), "--", *job]
    env = os.environ | {name: str(value) for name, value in QUICK.items()}
    with running(command, cwd=folder, env=env, start_new_session=True) as run:
        while run.poll() is None:
            if (folder / "suspend").exists():
                (folder / "suspend").unlink()
                suspend(run, ways.choice(["all", "group", "job"]))
            time.sleep(0.02)
    return (folder / "healthy until here").exists(), run.returncode


@pytest.mark.timeout(100 * SEEDS)
def test_healthy_jobs_live_through_suspensions_pauses_and_long_phases_until_they_do_hang(tmp_path):
    seeds = range(SEEDS)
    with ThreadPoolExecutor(3) as pool:
        endings = pool.map(lambda seed: live_through(seed, tmp_path / str(seed)), seeds)
    assert dict(zip(seeds, endings, strict=True)) == dict.fromkeys(seeds, (True, 86))


def test_a_job_whose_whole_group_is_suspended_gets_no_alert(tmp_path):
    command = [sys.executable, *RUN, "--watch", "--", *JOB, "until told"]
    env = os.environ | {name: str(value) for name, value in QUICK.items()}
    options = {"cwd": tmp_path, "env": env, "stderr": subprocess.PIPE, "text": True}
    with running(command, start_new_session=True, **options) as run:
        eventually(lambda: list(tmp_path.glob("traces/producer*")))
        time.sleep(3)
        suspend(run, "group")
        time.sleep(15)
        for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children()]:
            process.kill()
        said = run.communicate()[1]
    assert "Watching" in said and "WARNING" not in said and "CRITICAL" not in said, said


@contextmanager
def two_nodes(tmp_path, *flags):
    """Two `run`s with one run id, whose jobs hang once the file `hang` is there. The first speaks."""
    code = "from otel_rl_trace.watch import speaker; speaker.LEASE_TURNS = 3; " + RUN[1]
    command = [sys.executable, "-c", code, "run", "--run-id", "shared", *flags, "--", *JOB, "until told"]
    env = os.environ | {name: str(value) for name, value in QUICK.items()}
    options = {"cwd": tmp_path, "env": env, "stderr": subprocess.PIPE, "text": True}
    with running(command, **options) as first:
        eventually(lambda: list(tmp_path.glob("traces/.speaker-*")))
        with running(command, **options) as second:
            eventually(lambda: len(list(tmp_path.glob("traces/producer*"))) == 2)
            yield first, second


def test_of_two_nodes_with_one_run_id_one_speaks_and_both_are_ended(tmp_path):
    with Hook() as hook, two_nodes(tmp_path, "--fail-after", "5", "--webhook", hook.url) as nodes:
        time.sleep(2)
        (tmp_path / "hang").touch()
        said = [node.communicate()[1] for node in nodes]
    assert [node.returncode for node in nodes] == [86, 86]
    assert hook.states() == [("slow_but_alive", "firing"), ("job_stuck", "firing")]
    assert [("job_stuck" in each, "Ending the job" in each) for each in said] == [(True, True), (False, True)]
    assert "Read them with: otel-rl-trace stuck " in said[1]


def test_another_node_takes_over_from_one_that_dies_and_repeats_nothing(tmp_path):
    with Hook() as hook, two_nodes(tmp_path, "--fail-after", "20", "--webhook", hook.url) as (first, second):
        time.sleep(2)
        (tmp_path / "hang").touch()
        eventually(lambda: hook.got and list(tmp_path.glob("traces/.alerts-*.json")))
        eventually(lambda: '"queued":[]' in next(tmp_path.glob("traces/.alerts-*.json")).read_text())
        for process in [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        said = second.communicate()[1]
    assert second.returncode == 86 and "Announced before" in said and "job_stuck" in said
    assert hook.states().count(("slow_but_alive", "firing")) == 1


def test_a_job_that_hangs_at_start_up_is_ended_with_the_place(tmp_path):
    job = "import time, otel_rl_trace as rl\nwith rl.trace_span(None, 'load_model'): time.sleep(1000)"
    (tmp_path / "job.py").write_text(job)
    done = python(
        *RUN, "--fail-after", 5, "--", sys.executable, "job.py", env=QUICK, cwd=tmp_path, check=False
    )
    said = " ".join(done.stderr.split())
    assert done.returncode == 86 and re.search(r"has spent \S+ s in load_model, at \S+ \S*job.py:2", said), (
        said
    )
