from support.common import ROOT


def test_the_budgets_quick_incidents_are_named_with_their_seconds(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.incidents import incident, runner

    quick = [each for each in incident.all_incidents() if each.quick and each.name.startswith("lost_time.")]
    outcomes = list(runner.run_all(quick, [1], tmp_path, len(quick)))
    assert {each.incident.name: each.problem for each in outcomes} == {each.name: None for each in quick}
    assert outcomes
