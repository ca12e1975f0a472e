"""What the Timeline is given to draw."""

from contextlib import closing

import pytest

import otel_rl_trace as rl
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import Views
from support.runs import eventful_run
from support.scripted import Script

pytestmark = pytest.mark.slow


def history_of(folder):
    with closing(Views(Settings(str(folder)))) as views:
        found = views.get("timeline")["view"]["history"]
    return found, {chart["title"]: chart["series"] for chart in found["charts"]}


def test_many_engines_are_drawn_as_their_highest_mean_and_lowest(folder):
    _, charts = history_of(eventful_run(folder, engines=64, steps=12))
    peaks = {each["name"]: max(value for _, value in each["points"]) for each in charts["KV cache in use"]}
    expected = {"highest of 64": 1, "mean of 64": 0.48, "lowest of 64": 0.45}
    assert peaks == pytest.approx(expected, abs=0.02)


def test_a_silent_engine_breaks_its_line_and_a_killed_worker_is_marked(folder):
    script = Script(folder)
    script.process().span("generate", 0, 900, uid=1)
    script.process("Worker", until=300).span("sandbox", 100, uid=2)
    sampler = script.process()
    sampler.lines[0].otel.data["attrs"]["rl.sampler"] = True
    for at, answer in ((10, {"waiting": 3}), (200, {"error": "timeout"}), (400, {"waiting": 5})):
        sampler.record(at, "engine", address="10.0.0.7:8000", **answer)
    found, charts = history_of(script.write())
    assert list(charts) == ["rollouts in flight", "requests in the queue"]
    assert [value for _, value in charts["requests in the queue"][0]["points"]] == [3, None, 5]
    assert [(mark["kind"], mark["at_s"] - script.zero) for mark in found["marks"]] == [("death", 300)]
    in_flight = {
        round(at_s - script.zero, -2): value for at_s, value in charts["rollouts in flight"][0]["points"]
    }
    assert [in_flight[at] for at in (0, 200, 500, 1000)] == [1, 2, 1, 0]


def test_a_reward_that_comes_as_an_event_is_drawn(configure, folder):
    configure()
    for uid, reward in enumerate((0, 1, 1, 1)):
        with rl.trace_span({"uid": uid}, "rollout", train_step=0):
            pass
        rl.trace_event({"uid": uid}, "scored", train_step=0, reward=reward)
    rl.close_trace()
    (line,) = history_of(folder)[1]["mean reward"]
    assert (line["name"], [value for _, value in line["points"]]) == ("whole reward", [0.75])


def test_a_processs_memory_is_drawn_and_rollouts_with_no_step_are_counted(folder):
    script = Script(folder)
    process = script.process("Engine")
    process.step(3, 0, 900)
    process.span("generate", 0, 1, uid=1)
    for at in (100, 200):
        process.beat(at, memory={"bytes": at * 1e6})
    assert history_of(script.write())[1]["host memory"] == [
        {"name": "Engine pid 1000", "points": [(script.zero + 100, 1e8), (script.zero + 200, 2e8)]}
    ]
    with closing(Views(Settings(str(folder)))) as views:
        assert views.get("now")["view"]["totals"]["completed"] == 1
