"""A reward function is looked into only once it is constant, and is not changed by that."""

import asyncio
import sys

import pytest

import otel_rl_trace as rl
from otel_rl_trace.tracing import swallowed
from support.common import ends

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="nothing is looked into on 3.10")


@pytest.fixture(autouse=True)
def _afresh(configure):
    configure()
    swallowed._stretches.clear()
    swallowed.wanted.clear()


def verify(answer):
    try:
        return float(int(answer))
    except ValueError:
        return 0.0


def score(answers):
    """The trace function that each call ran under."""
    seen = []
    for uid, answer in enumerate(answers):
        with rl.trace_span({"uid": uid}, "reward") as span:
            seen.append(sys.gettrace())
            span.set(reward=verify(answer))
    return seen


def caught(folder):
    rl.close_trace()
    return [line["otel"]["attrs"] for line in ends(folder) if "rl.swallowed" in line["otel"].get("attrs", {})]


def test_three_calls_of_a_constant_one_say_what_it_caught_and_where(folder):
    seen = score(["the model's words"] * 200)
    assert [index for index, tracer in enumerate(seen) if tracer] == [48, 49, 50] and sys.gettrace() is None
    found = caught(folder)
    assert [each["rl.swallowed"] for each in found] == [
        'ValueError: invalid literal for int() with base 10: "***"'
    ] * 3
    assert found[0]["rl.swallowed_at"].startswith("verify (")


def test_one_that_varies_is_never_looked_into(folder):
    assert not any(score((["wrong"] * 40 + ["1"]) * 5)) and caught(folder) == []


def test_a_debugger_keeps_its_place(folder):
    def debugger(*event):
        return None

    sys.settrace(debugger)
    try:
        assert set(score(["wrong"] * 60)) == {debugger} and sys.gettrace() is debugger
    finally:
        sys.settrace(None)


def test_what_another_task_catches_meanwhile_is_not_its_own(folder):
    async def judge():
        for uid in range(60):
            with rl.trace_span({"uid": uid}, "reward") as span:
                await asyncio.sleep(0)
                span.set(reward=0)

    async def other():
        for _ in range(60):
            verify("x")
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(judge(), other())

    asyncio.run(both())
    assert caught(folder) == [] and sys.gettrace() is None
