"""The architecture page's example of a heartbeat entry and a sink, run as it stands there."""

import re
from unittest.mock import ANY

import pytest

from support.common import ROOT, records, script, tracing_on

JOB = """
import time
import otel_rl_trace as rl

for uid in range(3):
    try:
        with rl.trace_span({"uid": uid}, "judge"):
            1 / uid
    except ZeroDivisionError:
        pass
time.sleep(0.5)
"""


def example():
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.partition("### Something in a heartbeat, or another sink")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def test_the_examples_entry_is_in_the_heartbeats_and_its_sink_gets_the_lines(folder):
    done = script(example() + JOB, env=tracing_on(folder, heartbeat_interval_s=0.05))
    assert (done.stdout, done.stderr) == ("judge.error unknown:0: ZeroDivisionError: division by zero\n", "")
    assert records(folder, "heartbeat")[-1]["threads"] >= 2


@pytest.mark.slow
def test_an_entry_or_a_sink_that_fails_costs_only_itself(folder):
    broken = """
import threading
from otel_rl_trace.tracing import hooks
hooks.heartbeat_entries += [lambda: {"bad": object()}, lambda: {"events": "mine", "good": [1]}]
hooks.sinks.insert(0, lambda pipeline: object())
"""
    check = "print(len(rl.get_tracer().store.events()), rl.flush_trace(30))"
    done = script(broken + JOB + check, env=tracing_on(folder, heartbeat_interval_s=0.05))
    assert done.stdout.split() == ["6", "False"]
    beat = records(folder, "heartbeat")[-1]
    for measured in ("work", "pauses"):  # they are there only if enough time has passed
        beat.pop(measured, None)
    assert beat == {"events": 6, "open": 0, "good": [1], "memory": ANY}
    assert "adding to a heartbeat" in done.stderr and "keeping an event" in done.stderr
