import pytest

from support.common import ROOT


def test_each_change_made_in_a_real_job_takes_what_was_predicted(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import whatif

    job = whatif.Job(steps=1, rollouts=12, engine_slots=2, scale=3)
    trials = [
        whatif.faster("engine.generate", 2),
        whatif.time_limit(2),
        whatif.drop_slowest(0.4),
        whatif.concurrency("engine.generate", "engine_slots", 8),
        whatif.OVERLAP,
    ]
    for result in whatif.try_out(job, trials, tmp_path):
        assert result.predicted_s == pytest.approx(result.real_s, rel=whatif.WITHIN), result
        assert result.recorded_s != pytest.approx(result.real_s, rel=whatif.WITHIN), result
