import pytest

import otel_rl_trace as rl
from support.common import eventually, records, script

SLURM = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, (None, None)),
        ({"RANK": "11", "LOCAL_RANK": "3"}, (11, 3)),
        ({"LOCAL_RANK": "3"}, (3, 3)),
        ({"RANK": "chief", "LOCAL_RANK": "-1"}, (None, None)),
        (SLURM, (None, None)),  # a batch script is no rank
        (SLURM | {"SLURM_STEP_NUM_TASKS": "8"}, (5, 1)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "8", "RANK": "40", "LOCAL_RANK": "0"}, (40, 0)),  # torchrun in srun
    ],
)
def test_a_process_says_its_rank(configure, folder, monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    configure()
    rl.trace_event({"uid": 1}, "queued")
    rl.close_trace()
    attrs = records(folder, "resource")[-1]["attrs"]
    assert (attrs.get("rl.process.rank"), attrs.get("rl.process.local_rank")) == ranks


@pytest.mark.slow
def test_a_rank_that_is_set_late_comes_before_the_pid_in_messages(configure, folder, monkeypatch, cli):
    configure(heartbeat_interval_s=0.1)
    with rl.trace_span({"uid": 1}, "generate"):
        monkeypatch.setenv("RANK", "3")
        eventually(lambda: any("rl.process.rank" in each["attrs"] for each in records(folder, "resource")))
        assert " on rank 3 (" in cli("stuck", folder)
        assert "rank 3 (" in cli("show", "1", folder)


@pytest.mark.slow
@pytest.mark.parametrize(("own", "rank"), [({}, None), ({"WORLD_SIZE": "16"}, 1), ({"RANK": "9"}, 9)])
def test_a_ray_worker_ignores_the_rank_of_its_node(own, rank):
    """The parent stands in for a raylet that was started with the node's variables."""
    child = "from otel_rl_trace.tracing import rank; print(rank.attributes().get('rl.process.rank'))"
    raylet = f"""
    import os, subprocess, sys
    worker = [sys.executable, "-c", {child!r}, "ray/workers/default_worker.py"]
    subprocess.run(worker, env=os.environ | {own!r})
    """
    node = {"RANK": 1, "WORLD_SIZE": 2, "SLURM_STEP_NUM_TASKS": 2} | SLURM
    assert script(raylet, env=node).stdout == f"{rank}\n"
