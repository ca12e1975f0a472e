"""When a finding is announced, on a clock that the tests move."""

from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.watch.alerts import Alerts


def hang(*rollouts, stage="tool", severity="warning"):
    culprits = [Culprit(rollout=rollout, stage=stage) for rollout in rollouts]
    return Finding(code="slow_but_alive", severity=severity, text="", advice="", culprits=culprits)


def death(*pids, severity="critical"):
    culprits = [Culprit(host="a", pid=pid) for pid in pids]
    return Finding(code="process_dead", severity=severity, text="", advice="", culprits=culprits)


def played(looks, pace="often", every_s=2):
    """The time and the state of each notice."""
    alerts = Alerts([])
    return [
        (number * every_s, alert.state)
        for number, findings in enumerate(looks)
        for alert in alerts.update(pace, {"run": findings}, number * every_s)
    ]


def test_a_finding_is_announced_when_it_starts_and_when_it_has_been_gone_a_while():
    assert played([[]] + [[hang("a")]] * 20 + [[]] * 20) == [(2, "firing"), (52, "cleared")]


def test_a_remark_is_no_alert():
    assert played([[hang("a", severity="info")]] * 20) == []


def test_one_that_comes_and_goes_at_any_pace_for_a_day_makes_few_notices():
    for looks_away in (1, 4, 6, 40, 200, 1000):
        looks = ([[hang("a")]] + [[]] * looks_away) * (43_200 // (looks_away + 1))
        assert len(played(looks)) <= 9


def test_rollouts_that_are_late_one_after_another_are_one_alert():
    assert played([[hang(str(uid))] for uid in range(500)]) == [(0, "firing")]


def test_a_second_trouble_is_announced_beside_the_first():
    for second in (hang("b"), hang("b", stage="judge"), death(1)):
        assert played([[hang("a")]] + [[second, hang("a")]] * 9) == [(0, "firing"), (2, "firing")]


def test_deaths_that_are_gathered_into_one_finding_neither_clear_nor_start_again():
    looks = [[death(1)], [death(1, severity="warning"), death(2)]] + [[death(2, 1, severity="warning")]] * 20
    assert played(looks) == [(0, "firing"), (2, "firing")]


def test_a_warning_that_turns_critical_is_announced_once_more():
    looks = [[death(1, severity="warning")], [death(1)]] * 10
    assert played(looks) == [(0, "firing"), (2, "firing")]


def test_a_death_waits_a_little_to_see_whether_it_ends_the_job():
    undecided, survived = death(1, severity="warning"), death(1, severity="warning")
    undecided.evidence, survived.evidence = {"run_went_on": False}, {"run_went_on": True}
    assert played([[undecided]] + [[death(1)]] * 10) == [(2, "firing")]
    assert played([[undecided]] + [[survived]] * 10) == [(2, "firing")]
    assert played([[undecided]] * 10) == [(10, "firing")]


def test_a_statistic_must_be_found_twice_in_a_row():
    assert played([[hang("a")], []] * 10, "seldom") == []
    assert played([[hang("a")]] * 10, "seldom") == [(2, "firing")]


def test_a_hang_stays_one_alert_while_its_verdict_changes():
    undecided = hang("a")
    undecided.code = "slow_or_dead"
    assert played([[hang("a")]] + [[undecided]] * 20 + [[hang("a")]] * 20) == [(0, "firing")]
