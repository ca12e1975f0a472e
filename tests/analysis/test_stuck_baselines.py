"""An age is judged against its own task and stage, and against the longest of so many."""

import random

import pytest

from support.scripted import Script

pytestmark = pytest.mark.slow


@pytest.fixture
def script(folder):
    """It is now 1000 s."""
    return Script(folder)


def past(process, lengths, name="generate", **more):
    for uid, length in enumerate(lengths):
        process.span(name, 1, 1 + length, uid=f"{name}{length}-{uid}", **more)


def overdue(script):
    answer = script.open().stuck()
    rows = [row["rollout"] or row["stage"] for row in answer["stuck"] if row["blamed"] and row["overdue"]]
    assert answer["counts"]["overdue"] == len(rows)
    assert bool(rows) == any(found["severity"] != "info" for found in answer["diagnoses"])
    return rows


@pytest.mark.parametrize(("sigma", "expected"), [(1, ["t:hung"]), (0.1, ["t:hung", "t:long"])])
def test_a_heavy_tail_allows_for_more_than_a_light_one(script, sigma, expected):
    process = script.process()
    chance = random.Random(1)
    past(process, [chance.lognormvariate(0, sigma) for _ in range(512)])
    process.span("generate", 940, uid="long")
    process.span("generate", 600, uid="hung")
    assert overdue(script) == expected


def test_each_task_has_its_own_baseline_and_a_new_one_has_none(script):
    process = script.process()
    past(process, [1] * 50, task="math")
    past(process, [200] * 5, task="swe")
    for task in ("math", "swe", "new"):
        process.span("generate", 800, uid=1, task=task)
    assert overdue(script) == ["math:1"]


def test_among_many_tasks_a_new_one_is_judged_by_the_others(script):
    process = script.process()
    for task in "abcde":
        past(process, [1], task=task)
    process.span("generate", 800, uid=1, task="new")
    assert overdue(script) == ["new:1"]


@pytest.mark.parametrize("sign", ["phase", "attribute", None])
def test_validation_is_not_judged_by_training(script, sign):
    process = script.process()
    past(process, [1] * 50)
    if sign == "phase":
        process.span("validate", 899, None, process.step(1, 898))
    rollout = process.span("rollout", 900, uid=1, step=1, attrs={"rl.validation": sign == "attribute"})
    process.span("generate", 900, None, rollout)
    assert overdue(script) == ([] if sign else ["t:1"])


@pytest.mark.parametrize(("length", "done", "expected"), [(5, 9, []), (1, 9, ["t:0"]), (1, 2, [])])
def test_in_a_first_wave_only_the_quick_ones_have_been_seen(script, length, done, expected):
    process = script.process()
    process.span("generate", 900, uid=0)
    for uid in range(done):
        process.span("generate", 900, 900 + length, uid=uid + 1)
    assert overdue(script) == expected


def test_quick_failures_are_no_baseline(script):
    process = script.process()
    past(process, [0.01] * 20, status="aborted")
    past(process, [0.02] * 20, error="OSError: x")
    process.span("generate", 900, uid=1)
    assert overdue(script) == []


@pytest.mark.parametrize(("phase", "expected"), [("save_checkpoint", []), ("tidy_up", ["t:1"])])
def test_the_time_of_a_checkpoint_does_not_count(script, phase, expected):
    process = script.process()
    past(process, [5] * 50)
    process.span("generate", 900, uid=1)
    process.span(phase, 902, 998, process.step(1, 899, 999))
    assert overdue(script) == expected


def test_a_span_may_bring_its_own_baseline(script):
    script.process().span("env.step", 990, uid=1, attrs={"rl.usual_s": 0.01, "rl.longest_s": 0.05})
    assert overdue(script) == ["t:1"]


@pytest.mark.parametrize(("died_s", "lost"), [(899, 0), (500, 1)])
def test_background_work_may_be_under_way_when_the_job_ends(script, died_s, lost):
    script.process(until=900, closes=True)
    worker = script.process("Agent", until=died_s)
    worker.span("generate", 100, None, worker.span("rollout", 100, uid=1, attrs={"rl.background": True}))
    run = script.open()
    assert run.stuck()["counts"]["open"] == lost
    assert run.report()["totals"].items() >= {"lost": lost, "cancelled": 1 - lost}.items()


def test_a_call_outside_any_step_is_judged_by_its_like(script):
    process = script.process()
    for number in range(5):
        process.span("download", number, number + 1, subject="other", key=number)
    process.span("download", 900, subject="other", key=9)
    assert overdue(script) == ["download"]
