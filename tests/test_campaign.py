"""The fault campaign. CAMPAIGN_SEEDS=50 runs a longer one."""

import json
import os
import random
import threading
from collections import Counter

import pytest

from otel_rl_trace.analysis import Run
from support.common import lines, records

FAULTS = ["kill", "fill", "revoke", "fork", "step_clock_back", "reconfigure", "fill", "kill"]


def play(cluster, folder, seed, endpoint, ending, faults):
    done = cluster.run("campaign.py", folder, seed, endpoint, ending, *faults, check=ending != "killed")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"results"')))


@pytest.fixture(scope="module")
def untraced(cluster, tmp_path_factory):
    return play(cluster, tmp_path_factory.mktemp("none") / "t", 0, "x", "untraced", ["none"] * len(FAULTS))[
        "results"
    ]


@pytest.mark.parametrize("seed", range(int(os.getenv("CAMPAIGN_SEEDS", "2"))))
def test_faults_change_no_result_and_lose_nothing_uncounted(cluster, folder, receiver, untraced, seed):
    chance, done = random.Random(seed), threading.Event()

    def upset_the_collector():
        while not done.wait(0.4):
            receiver.status, receiver.delay_s = chance.choice([(200, 0), (503, 0), (200, 2), (None, 0)])

    removes = seed % 2 == 1
    faults = [*FAULTS[:-1], "remove"] if removes else FAULTS
    threading.Thread(target=upset_the_collector).start()
    try:
        outcome = play(cluster, folder, seed, receiver.url, "killed" if removes else "normal", faults)
    finally:
        done.set()
    assert outcome["results"] == untraced
    on_disk = Counter(line["otel"]["writer"] for line in lines(folder))
    for tally in outcome["tallies"]:
        assert tally["made"] == sum(map(sum, tally["counted"].values())) and tally["faults"] == 0
        if not removes:  # which takes files that were written long before
            assert all(on_disk[writer] == written for writer, (written, _) in tally["counted"].items())
    assert (
        records(folder, "close") and [row for row in Run.open(folder).stuck()["stuck"] if row["blamed"]] == []
    )
