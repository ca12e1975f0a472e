"""Two `run`s that know nothing of each other, each with a `torchrun` inside a shell script."""

import json
import shlex
import subprocess
import sys

import pytest

from support.programs import environment_python, with_only_loopback

JOB = """
import os, time, torch.distributed as dist, otel_rl_trace as rl
dist.init_process_group("gloo")
for step in range(6):
    with rl.trace_step(step):
        with rl.trace_span({"uid": f"{step}-{dist.get_rank()}"}, "rollout"):
            time.sleep(1000 if os.path.exists("hang") and (step, dist.get_rank()) == (5, 1) else 0.3)
        with rl.trace_span(None, "update"):
            dist.barrier()
dist.destroy_process_group()
"""
SKIPS_A_BACKWARD = """
import torch, torch.distributed as dist, otel_rl_trace as rl
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
for step in range(8):
    with rl.trace_step(step), rl.trace_span(None, "update"):
        if (step, dist.get_rank()) != (5, 3):
            model(torch.ones(2)).backward()
dist.barrier()
"""
STATIC = "--master-addr=127.0.0.1 --node-rank=$1"
DYNAMIC = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1 --local-addr=127.0.0.1"


def launch(work, rendezvous, *flags, job=JOB):
    """Returns the exit code of each node."""
    (work / "job.py").write_text(job)
    torchrun = f"{environment_python('torch')} -m torch.distributed.run --nnodes=2 {rendezvous} job.py"
    (work / "node.sh").write_text(torchrun)
    run = shlex.join([sys.executable, "-m", "otel_rl_trace", "run", *flags, "--", "sh", "node.sh"])
    both = f"export OTEL_RL_TRACE_MIN_FREE_MB=0; {run} 0 & {run} 1; echo $?; wait $!; echo $?"
    done = subprocess.run(
        [*with_only_loopback(), "sh", "-c", both], cwd=work, stdout=subprocess.PIPE, text=True
    )
    return list(map(int, done.stdout.splitlines()[-2:]))


@pytest.mark.timeout(400)
def test_one_rendezvous_is_one_run_and_launch_with_one_voice(tmp_path, folder, cli):
    assert launch(tmp_path, DYNAMIC, "--run-id", "named") == [0, 0]
    (tmp_path / "hang").touch()
    assert launch(tmp_path, STATIC, "--fail-after", "8", "--on-alert", "cat >> alerts") == [86, 86]

    query = """SELECT run = 'named' AS named, count(DISTINCT pid) AS ranks FROM spans
        GROUP BY run, launch ORDER BY min(start_s)"""
    assert cli("sql", folder, query, "--json") == [{"named": True, "ranks": 2}, {"named": False, "ranks": 2}]
    hang, end = map(json.loads, (tmp_path / "alerts").read_text().splitlines())
    assert [culprit["rank"] for culprit in hang["culprits"]] == [1] and end["code"] == "job_stuck"


@pytest.mark.timeout(400)
@pytest.mark.thorough
def test_a_rank_that_skipped_a_backward_is_named_and_not_those_that_wait(tmp_path):
    flags = ["--fail-after", "12", "--on-alert", "cat >> alerts"]
    assert launch(tmp_path, STATIC + " --nproc-per-node=2", *flags, job=SKIPS_A_BACKWARD) == [86, 86]
    alerts = list(map(json.loads, (tmp_path / "alerts").read_text().splitlines()))
    assert [alert["code"] for alert in alerts] == ["collective_mismatch", "job_stuck"], alerts
    assert all(alert["sentence"].startswith("Rank 3 ") for alert in alerts)
