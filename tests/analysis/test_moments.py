"""When each finding began, and whether it is over."""

import pytest

from otel_rl_trace.analysis.diagnoses import ongoing
from support.learning import Learning
from support.scripted import Script

pytestmark = pytest.mark.slow


def moments(script, code):
    """The start and the end of the finding with this code, in seconds from the run's start."""
    with script.open() as run:
        (found,) = [each for each in run.report()["diagnoses"] if each["code"] == code]
    return tuple(found[key] and round(found[key] - script.zero, 1) for key in ("since_s", "until_s"))


def judged_steps(folder, took_s=lambda step, number: 1, error=lambda step: None):
    """Ten steps of eight rollouts. Step N begins at N * 100 s."""
    script = Script(folder, length_s=1010)
    process = script.process(closes=True)
    for step in range(10):
        start = 100 * step
        process.step(step, start, start + max(took_s(step, number) for number in range(8)) + 1)
        for number in range(8):
            end = start + took_s(step, number)
            failure = {"error": error(step)} if error(step) else {}
            rollout = process.span("rollout", start, end, uid=8 * step + number, step=step, **failure)
            process.span("judge", start, end, rollout, **failure)
    return script


def test_a_hang_began_when_its_work_stopped(folder):
    script = Script(folder)
    process = script.process()
    for uid in range(20):
        process.span("judge", uid, uid + 1, uid=uid)
    process.span("judge", 700, uid=20)
    assert moments(script, "slow_but_alive") == (700, None)


@pytest.mark.parametrize("is_relaunched", [False, True])
def test_a_death_is_over_only_once_the_job_is_launched_again(folder, is_relaunched):
    script = Script(folder)
    driver = script.process(until=100, closes=True)
    driver.step(0, 10, 20)
    driver.record(90, "crash", error="KeyError: 'answer'")
    if is_relaunched:
        script.launch = "second"
        script.process(since=300).step(0, 310, 320)
    assert moments(script, "process_dead") == (90, 300 if is_relaunched else None)


@pytest.mark.parametrize(("steps", "expected"), [(range(3, 6), (300, 501)), (range(7, 10), (700, None))])
def test_errors_are_over_once_calls_succeed_again(folder, steps, expected):
    script = judged_steps(folder, error=lambda step: "KeyError: 'x'" if step in steps else None)
    assert moments(script, "errors_began") == expected


def test_a_stage_that_always_fails_is_one_warning(folder):
    with judged_steps(folder, error=lambda step: "KeyError: 'x'").open() as run:
        found = {each["code"]: each["severity"] for each in run.report()["diagnoses"]}
    assert [code for code in found if found[code] != "info"] == ["errors_began"]
    assert {"commonest_error", "rollouts_unfinished"} <= found.keys()


@pytest.mark.parametrize(
    ("stalled", "expected", "to_followers"),
    [
        ({(4, 0)}, (400, 498), "info"),
        ({(4, 0), (4, 1)}, (400, 498), "warning"),
        ({(2, 0), (5, 0), (8, 0)}, (200, None), "warning"),
    ],
    ids=["one call", "two calls at once", "again and again"],
)
def test_a_stall_is_over_unless_it_keeps_coming_back(folder, stalled, expected, to_followers):
    script = judged_steps(folder, took_s=lambda step, number: 98 if (step, number) in stalled else 1)
    assert moments(script, "stalled_calls") == expected
    with script.open() as run:
        assert [each.severity for each in ongoing(run.model) if each.code == "stalled_calls"] == [
            to_followers
        ]


@pytest.mark.parametrize(("slow", "expected"), [(4, (400, 430)), (8, (800, None))])
def test_a_slow_refit_is_over_once_a_usual_one_follows(folder, slow, expected):
    script = Script(folder)
    process = script.process(closes=True)
    for version in range(9):
        process.refit(version, 100 * version, 100 * version + (30 if version == slow else 1))
    assert moments(script, "slow_refit") == expected
    with script.open() as run:
        assert [each.code for each in ongoing(run.model) if each.severity != "info"] == ["slow_refit"]


@pytest.mark.parametrize(("failed", "expected"), [(1, (101, 101)), (2, (201, None))])
def test_a_failed_refit_is_over_once_that_rank_has_loaded_weights(folder, failed, expected):
    script = Script(folder)
    process = script.process(closes=True)
    for version in range(3):
        attrs = {"rl.refit.version": str(version), "rl.refit.rank": 0}
        error = {"error": "OSError: no route"} if version == failed else {}
        start = 100 * version
        process.span("refit.cycle", start, start + 1, subject="refit", key=version, attrs=attrs, **error)
    assert moments(script, "refit_failed") == expected


@pytest.mark.parametrize(("steps", "expected"), [({3}, (30, 40)), ({6, 7}, (60, None))])
def test_a_nan_is_over_once_the_figure_is_a_number_again(folder, steps, expected):
    def spoil(step, figures):
        figures["loss"] = "nan" if step in steps else 0.1

    assert moments(Learning(steps=8, groups=2, spoil_figures=spoil).write(folder), "not_finite") == expected


def test_a_slowdown_began_at_its_step_and_a_finding_of_the_whole_run_has_no_moment(folder):
    script = judged_steps(folder, took_s=lambda step, number: 30 if step >= 5 else 10)
    assert moments(script, "stage_jumped") == (500, None)
    assert moments(script, "untraced_time") == (None, None)
