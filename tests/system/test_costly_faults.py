"""The incidents that `report` is asked about, on real processes."""

import pytest

from support.common import ROOT


def problems(folder, monkeypatch, wanted):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.incidents import incident, runner

    ours = [each for each in incident.all_incidents() if each.command != "stuck"]
    outcomes = list(runner.run_all(list(filter(wanted, ours)), [1], folder, 3))
    assert outcomes
    return {each.incident.name: each.problem for each in outcomes if each.problem}


def test_a_quick_fault_is_named_with_its_seconds_and_a_sound_job_is_left_alone(tmp_path, monkeypatch):
    assert problems(tmp_path, monkeypatch, lambda each: each.quick) == {}


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_every_fault_is_named_with_its_seconds(tmp_path, monkeypatch):
    assert problems(tmp_path, monkeypatch, lambda each: True) == {}
