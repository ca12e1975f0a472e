"""`run --watch` and `run --fail-after` on real jobs."""

import subprocess
import sys

import psutil

from support.common import ROOT, eventually, python
from support.programs import running
from support.webhook import Hook

JOB = [sys.executable, ROOT / "tests/jobs/watched_job.py"]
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
    assert "WARNING slow_but_alive" in done.stderr and "unknown:205" in done.stderr and not done.stdout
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
            return [child for child in psutil.Process(run.pid).children() if "beside" in child.cmdline()[-1]]

        eventually(lambda: len(psutil.Process(run.pid).children()) == 2 and watchers())[0].kill()
        said = run.stderr.read()
        assert run.wait() == 7
    assert "is started again" in said and "WARNING" not in said and "CRITICAL" not in said
    assert not (tmp_path / "traces/evidence").exists()
