"""Calls that fail always, or from some point on, are found however their rollouts end."""

import random

import pytest

from support.generated import Shape, planted
from support.scripted import Script

pytestmark = pytest.mark.slow
DOWN = {"error": "ConnectionError: engine is down"}


def job(folder, fails, *, steps=True, groups=True, tries=1, caught=True, failure=DOWN, ranks=1, tasks="t"):
    """14 rounds of 4 rollouts. `fails(number, attempt)` says whether that call of generate does."""
    script = Script(folder)
    process = script.process(closes=True)
    chance = random.Random(0)
    for number in range(56):
        step = number // 4
        start = 10 * step + number % 4 / 100
        outcomes = [fails(number, 0)]
        while outcomes[-1] and len(outcomes) < tries:
            outcomes.append(fails(number, len(outcomes)))
        ending = {"status": "completed", "attrs": {"rl.reward": 0 if outcomes[-1] else chance.random()}}
        rollout = process.span(
            *("rollout", start, start + 9),
            uid=number,
            step=step if steps else None,
            group=step if groups else None,
            task=tasks[number % len(tasks)],
            **failure if outcomes[-1] and not caught else ending,
        )
        for attempt, failed in enumerate(outcomes):
            at = start + 2 * attempt
            more = {
                "rank": number % ranks,
            } | (failure if failed else {})
            process.span("generate", at, at + 1.9, rollout, **more)
    return script


def warnings(script):
    with script.open() as run:
        return [each for each in run.report()["diagnoses"] if each["severity"] != "info"]


@pytest.mark.parametrize(
    ("since", "options", "says"),
    [
        (28, {}, "has failed since step 7, 28 in a row"),
        (28, {"steps": False, "groups": False}, "has failed since its first 28 calls, 28 in a row"),
        (0, {}, "has failed, 56 in a row"),
        (48, {"tries": 3}, "has failed since step 12, 24 in a row"),
        (28, {"failure": {"outcome": "cancelled", "error": "CancelledError: "}}, "28 in a row"),
        (28, {"caught": False}, "28 in a row"),
    ],
    ids=["caught", "no steps", "always", "retried in vain", "timed out", "raised"],
)
def test_an_engine_that_is_down_comes_first(folder, since, options, says):
    first = warnings(job(folder, lambda number, attempt: number >= since, **options))[0]
    assert (first["code"], first["culprits"][0]["stage"]) == ("errors_began", "generate")
    assert says in first["text"]
    assert ("says nothing about the model" in first["text"]) == options.get("caught", True)


@pytest.mark.parametrize(
    ("options", "culprit"), [({"ranks": 4}, {"rank": 1}), ({"tasks": "abcd"}, {"task": "b"})]
)
def test_a_worker_or_a_task_that_always_fails_is_named(folder, options, culprit):
    (finding,) = warnings(job(folder, lambda number, attempt: number % 4 == 1, groups=False, **options))
    assert finding["culprits"] == [{"stage": "generate", "step": 0} | culprit]


def test_watch_alerts_on_an_engine_that_is_down(folder, cli):
    job(folder, lambda number, attempt: number >= 28).write()
    assert "Every call of generate has failed since step 7" in cli("watch", folder, "--once")


def test_an_outage_that_is_over_is_told_as_such(folder):
    (finding,) = warnings(job(folder, lambda number, attempt: 16 <= number < 32))
    assert "failed in a row from step 4 to step 7, and then it worked again" in finding["text"]


def test_a_phase_that_fails_in_every_step(folder):
    script = Script(folder)
    process = script.process(closes=True)
    for step in range(8):
        process.span("push", 10 * step, 10 * step + 1, process.step(step, 10 * step, 10 * step + 9), **DOWN)
    assert warnings(script)[0]["text"].startswith("Every call of push has failed, 8 in a row.")


@pytest.mark.parametrize(("fails", "count"), [(range(12, 40), 1), (range(0, 40, 2), 0)])
def test_named_calls_in_one_long_loop(folder, fails, count):
    script = Script(folder)
    process = script.process(closes=True)
    loop = process.span("main", 0, 100, subject="other")
    for at in range(40):
        process.span("generate", 2 * at, 2 * at + 1, loop, **DOWN if at in fails else {})
    texts = [each["text"] for each in warnings(script) if each["code"] == "errors_began"]
    assert ["28 in a row" in text for text in texts] == [True] * count


@pytest.mark.parametrize(
    "fails",
    [
        lambda number, attempt: attempt == 0,
        lambda number, attempt: number >= 28 and attempt < 2,
        lambda number, attempt: number % 5 == 0,
        lambda number, attempt: number >= 52,
    ],
    ids=["always retried", "retried from a step on", "a steady few", "one bad prompt at the end"],
)
def test_errors_that_stay_quiet(folder, fails):
    assert warnings(job(folder, fails, tries=3)) == []


def test_beside_a_slow_worker_both_are_named_and_the_failures_first(folder):
    report, _ = planted(
        folder,
        Shape(steps=8),
        error_rate=lambda step: step >= 6,
        slowness=lambda step, rank: 3 if rank == 1 else 1,
    )
    assert [each["code"] for each in report["diagnoses"][:2]] == ["errors_began", "slow_worker"]
