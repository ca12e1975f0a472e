"""How long a Ray driver waits for its workers' spans."""

import pytest

from support.common import tracing_on
from support.otlp import Reply


def run(cluster, folder, receiver, **settings):
    env = tracing_on(folder, otlp_endpoint=receiver.url, **settings)
    return cluster.run("by_variables.py", 1500, "silent driver", env=env).stderr


@pytest.mark.thorough
def test_it_waits_for_a_slow_collector(cluster, folder, receiver):
    receiver.delay_s = 2
    assert "waits no longer" not in run(cluster, folder, receiver)
    assert len(receiver.named("work")) == 2 * 1501


@pytest.mark.thorough
def test_it_waits_out_a_pause_that_the_collector_asks_for(cluster, folder, receiver):
    receiver.replies = [Reply(429, retry_after=7)] * 2
    assert "waits no longer" not in run(cluster, folder, receiver)
    assert len(receiver.named("work")) == 2 * 1501


def test_it_keeps_to_the_setting_and_says_once_what_it_left(cluster, folder, receiver):
    receiver.replies = [Reply(429, retry_after=20)] * 2
    said = run(cluster, folder, receiver, otlp_exit_wait_s=2)
    assert said.count("waits no longer for 2 of its workers") == 1 and not receiver.spans
    assert f"`otel-rl-trace ship {folder}`" in said
