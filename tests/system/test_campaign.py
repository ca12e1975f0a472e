"""The fault campaign. Its Ray cluster has a mount namespace, and so a small disk, of its own."""

import json
import os
import random
import shutil
import signal
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from otel_rl_trace.analysis import Run
from support.cluster import ray_cluster
from support.common import free_port
from support.otlp import Receiver

FAULTS = ["kill_actor", "kill_driver", "fill", "revoke", "remove", "fork", "step_clock_back", "reconfigure"]
MODES = ["direct", "buffered", "auto"]
SEEDS = range(int(os.getenv("CAMPAIGN_SEEDS", len(MODES))))
LAST_WORDS = ("closed", "ended child forked")  # of a process that was not killed
BUFFERED_S = 1.5  # what a kill may cost outside direct mode, on a busy test machine


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(dashboard=False, own_mounts=True) as running:
        yield running


def play(cluster, place, seed, faults, **settings):
    """Runs the job to its end, and gives its results. All its trace files are then in `place/traces`."""
    disk, state = place / "disk", place / "state"
    disk.mkdir(), (state / "removed").mkdir(parents=True)
    plan = {"folder": disk / "t", "state": state, "seed": seed, "faults": faults, "settings": settings}
    cluster.inside("mount", "-t", "tmpfs", "-o", "size=8m", "none", disk)
    try:
        if "kill_driver" in faults:
            killed = cluster.run("campaign.py", json.dumps(plan, default=str), check=False)
            assert killed.returncode == -signal.SIGKILL, killed.stderr
        cluster.run("campaign.py", json.dumps(plan, default=str))
        if settings["enabled"]:
            cluster.inside("cp", "-r", disk / "t", place / "left")
            for part in (state / "removed", place / "left"):
                shutil.copytree(part, place / "traces" / part.name)
    finally:
        cluster.inside("umount", "--lazy", disk)
    return [json.loads(step.read_text()) for step in sorted(state.glob("step-*"))]


@contextmanager
def unreliable_collector(chance):
    """It is stopped and started again on one port, and in between answers, refuses or stalls."""
    port, done, receivers = free_port(), threading.Event(), []

    def run():
        while not done.wait(chance.uniform(0, 1)):
            with Receiver(http_port=port) as receiver:
                receivers.append(receiver)
                for _ in range(4):
                    receiver.status, receiver.delay_s = chance.choice(
                        [(200, 0), (200, 0), (503, 0), (200, 2)]
                    )
                    done.wait(0.5)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield f"http://127.0.0.1:{port}", receivers
    finally:
        done.set()
        thread.join()


def read_shards(traces):
    """The whole lines of each series, and the writer of each file that ends in a part of a line."""
    whole, torn, latest = {"producer": [], "rl": []}, {}, {}
    for file in sorted(traces.glob("*/*.jsonl"), key=lambda file: file.name):
        series, _, writer, _ = file.stem.split("_")
        *complete, rest = file.read_bytes().split(b"\n")
        whole[series] += [json.loads(line)["otel"] for line in complete]
        assert latest.get((series, writer)) not in torn, f"{file.name} was written after a torn line"
        latest[series, writer] = file.name
        if rest:
            torn[file.name] = writer
    return whole["producer"], whole["rl"], torn


def was_killed_writing(name, tally, mode):
    """In direct mode only the traced call writes a rollout's lines. A thread may write at any time."""
    doing = tally[-1][0]
    if mode == "direct" and name.startswith("producer"):
        return doing == "making"
    return doing not in LAST_WORDS


def accounted_for(traces):
    """For each process, the events in its files plus those that its records say were dropped.

    Also the number dropped in all, and each process's files that end in a part of a line.
    """
    events, records, torn = read_shards(traces)
    written, dropped, pids = Counter(event["writer"] for event in events), {}, {}
    for record in sorted(records, key=lambda record: record["seq"]):
        if record["kind"] == "resource":
            pids[record["writer"]] = record["data"]["attrs"]["process.pid"]
        elif record["kind"] in ("heartbeat", "close"):
            causes = record["data"].get("dropped", {})
            dropped[record["writer"]] = sum(causes.values()) - causes.get("otlp", 0)
    total = Counter()
    for writer in written.keys() | dropped.keys():
        total[pids[writer]] += written[writer] + dropped.get(writer, 0)
    torn_by_pid = {}
    for name, writer in torn.items():
        torn_by_pid.setdefault(pids[writer], []).append(name)
    return total, sum(dropped.values()), torn_by_pid


@pytest.fixture(scope="module")
def untraced(cluster, tmp_path_factory):
    return play(cluster, tmp_path_factory.mktemp("untraced"), 0, ["none"] * len(FAULTS), enabled=False)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in SEEDS[1:])])
def test_faults_change_no_result_and_lose_nothing_uncounted(cluster, tmp_path, untraced, seed):
    chance, mode = random.Random(seed), MODES[seed % len(MODES)]
    faults = chance.sample(FAULTS, len(FAULTS))
    settings = {"write_mode": mode, "heartbeat_interval_s": 0.1, "min_free_mb": 0, "run_id": "campaign"}
    with unreliable_collector(chance) as (url, receivers):
        results = play(cluster, tmp_path, seed, faults, enabled=True, otlp_endpoint=url, **settings)
    assert results == untraced and len(results) == len(FAULTS)
    assert any(receiver.spans for receiver in receivers[1:]), "nothing was sent after a restart"

    found, dropped, torn = accounted_for(tmp_path / "traces")
    with Run.open(tmp_path / "traces") as run:
        shown_open = run.sql("SELECT pid, uid, name FROM spans WHERE outcome = 'open'")
    with Run.open(tmp_path / "left") as run:
        assert [row for row in run.stuck()["stuck"] if row["blamed"]] == [], faults
    tallies = {int(file.name.removeprefix("tally-")): file for file in (tmp_path / "state").glob("tally-*")}
    assert dropped > 0 and found.keys() | torn.keys() <= tallies.keys()
    for pid, file in tallies.items():
        tally = [json.loads(line) for line in file.read_text().splitlines()]
        for name in torn.get(pid, ()):
            assert was_killed_writing(name, tally, mode), (name, tally[-1], faults)
        exact = mode == "direct" or tally[-1][0] in LAST_WORDS
        safe = [entry for entry in tally if exact or entry[2] < tally[-1][2] - BUFFERED_S]
        # These two differ only if it was killed inside a call to tracing, or with events in its buffer.
        fewest = sum(events for what, events, _ in safe if what == "made")
        most = sum(events for what, events, _ in tally if what == "making")
        assert fewest <= found[pid] <= most, (pid, faults)
        ended = {what for what, _, _ in safe}
        assert not [
            row for row in shown_open if row["pid"] == pid and f"ended {row['uid']} {row['name']}" in ended
        ]
