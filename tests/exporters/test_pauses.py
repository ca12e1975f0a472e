import gc
import signal
import time

import pytest

from otel_rl_exporters import cgroup
from otel_rl_exporters.jsonl.pauses import PauseGauge


def test_a_long_collection_is_reported_once_with_its_time_and_generation():
    gauge = PauseGauge()
    gauge.measure()
    kept = [[] for _ in range(1_500_000)]
    gauge.report(None)
    began_s = time.time()
    gc.collect()
    ended_s = time.time()
    ((at_s, took_s, generation),) = gauge.report(None)["pauses"]["gc"]
    assert generation == 2 and began_s - 0.01 <= at_s < at_s + took_s <= ended_s + 0.01
    assert kept and gauge.report(None) == {}


def test_a_time_limit_that_fires_during_collections_is_never_lost(raising):
    PauseGauge().measure()
    raising(signal.SIGVTALRM, TimeoutError)
    for _ in range(30):
        with pytest.raises(TimeoutError):
            until = time.process_time() + 2
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            while time.process_time() < until:
                gc.collect(0)


FILES = {
    1: {
        "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
        "memory/memory.limit_in_bytes": "1000\n",
        "cpu/cpu.cfs_quota_us": "50000\n",
        "cpu/cpu.stat": "nr_periods 9\nnr_throttled 7\nthrottled_time 1\n",
    },
    2: {
        "memory/memory.events": "low 0\nhigh 0\nmax 5\noom 3\noom_kill 2\n",
        "memory/memory.max": "1000\n",
        "cpu/cpu.max": "50000 100000\n",
        "cpu/cpu.stat": "usage_usec 1\nnr_periods 9\nnr_throttled 7\n",
    },
}


@pytest.mark.parametrize("version", FILES)
def test_the_counts_of_a_control_group_are_read_and_a_limit_may_be_its_parents(
    tmp_path, monkeypatch, version
):
    for name, text in FILES[version].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "cpu/own").mkdir()
    (tmp_path / "cpu/own/cpu.max").write_text("max 100000\n")
    folders = {"memory": [tmp_path / "memory"], "cpu": [tmp_path / "cpu/own", tmp_path / "cpu"]}
    monkeypatch.setattr(cgroup, "_folders", folders.get)
    monkeypatch.setattr(cgroup, "_with_a_quota", cgroup._with_a_quota.__wrapped__)
    assert (cgroup.oom_kills(), cgroup.memory_limit_bytes(), cgroup.throttled_periods()) == (2, 1000, 7)
