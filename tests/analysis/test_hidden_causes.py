"""Causes that lie between spans, or that no attribute states."""

import random

import pytest

from support.scripted import Script

TOKENS = "gen_ai.usage.output_tokens"
cases = pytest.mark.parametrize("case", ["faulty", "healthy", "beside a NaN"])
pytestmark = pytest.mark.slow


def warnings_of(script, case):
    """The refits, and the warnings but for the unrelated one."""
    if case == "beside a NaN":
        script.processes[0].span("train.log", 99, 99.1, step=9, subject="step", key=9, attrs={"loss": "nan"})
    with script.open() as run:
        report, refits = run.report(), run.refits()
    found = {each["code"]: each for each in report["diagnoses"] if each["severity"] != "info"}
    assert (found.pop("not_finite", None) is not None) == (case == "beside a NaN")
    return refits, found


@cases
def test_collections_between_the_stages_of_a_refit(folder, case):
    script = Script(folder)
    process = script.process(until=100, closes=True)
    paused_s = 0 if case == "healthy" else 4
    for step in range(10):
        at, synced = 10 * step, 10 * step + 9.5
        process.span("train.update", at, synced - paused_s, process.step(step, at, at + 10))
        stages = [("wire_transfer", synced, at + 10)]
        process.refit(step, synced - paused_s, at + 10, step=step, stages=stages, unattributed_s=paused_s)
        pauses = {"gc": [[script.zero + synced - paused_s + 0.1, paused_s - 0.2, 2]]} if paused_s else {}
        process.beat(at + 10, pauses=pauses, work={"seconds": 10})
    refits, found = warnings_of(script, case)
    slow_in = {version["slowest_stage"] for version in refits["versions"]}
    if case == "healthy":
        assert found == {} and slow_in == {"wire_transfer"}
    else:
        assert list(found) == ["gc_pauses"] and slow_in == {"(untraced)"}
        assert "during weight syncs" in found["gc_pauses"]["text"]
        assert found["gc_pauses"]["seconds"] == pytest.approx(38, abs=1)


@cases
def test_a_limit_on_length_with_no_finish_reason(folder, case):
    script, chance = Script(folder), random.Random(1)
    process = script.process(until=100, closes=True)
    limit = 900 if case == "healthy" else 256
    for step in range(10):
        process.step(step, 10 * step, 10 * step + 10)
        for uid in range(32 * step, 32 * step + 32):
            attrs = {TOKENS: min(chance.randint(200, 1000), limit)}
            process.span("generate", 10 * step, 10 * step + 10, uid=uid, step=step, attrs=attrs)
    assert list(warnings_of(script, case)[1]) == ([] if case == "healthy" else ["wasted_truncated"])


def test_rollouts_are_lost_once_a_parent_has_seen_their_process_end(folder):
    script = Script(folder)
    driver, worker = script.process(until=11, closes=True), script.process("Engine", until=10)
    other = script.process("Engine", until=11)
    worker.span("generate", 9, uid=1)
    other.span("generate", 9, uid=2)
    driver.record(10.5, "exit", pid=worker.pid, signal=9)
    with script.open() as run:
        assert [run.show(uid)["state"] for uid in ("1", "2")] == ["lost", "running"]


def test_a_stage_that_blocks_its_loop_is_given_its_line(folder):
    script = Script(folder)
    process = script.process(until=100, closes=True)
    frames = [{"file": "/job/env.py", "line": 5, "function": "decode", "user": True}]
    for step in range(3):
        at = 30 * step
        process.step(step, at, at + 30)
        for number in range(6):
            known = {"uid": 10 * step + number, "step": step}
            process.span("generate", at, at + 10 + 3 * number, **known)
            judge = process.span("judge", at + 10 + 3 * number, at + 13 + 3 * number, **known)
        process.beat(at + 27, blocked=[{"loop": 1, "lag_s": 2, "spans": [judge.span], "frames": frames}])
    found = warnings_of(script, "faulty")[1]["stage_blocks_loop"]
    assert "seen doing so at decode (/job/env.py:5)" in found["text"]


@pytest.mark.parametrize(("unit_s", "expected"), [(1, ["concurrency_limit"]), (0.005, [])])
def test_calls_that_take_turns_for_milliseconds_in_all_are_no_finding(folder, unit_s, expected):
    script, chance = Script(folder), random.Random(1)
    process = script.process(until=100, closes=True)
    at = 0
    for step in range(6):
        free = [at, at]
        for uid in range(16 * step, 16 * step + 16):
            free.sort()
            free[0] += chance.uniform(0.8, 1.2) * unit_s
            process.span("generate", at, free[0], uid=uid, step=step)
        process.step(step, at, max(free))
        at = max(free)
    assert list(warnings_of(script, "faulty")[1]) == expected
