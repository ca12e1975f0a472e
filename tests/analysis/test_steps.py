import pytest

from support.common import XTUNER_FILES
from support.scripted import Script


@pytest.fixture
def job(folder):
    script = Script(folder)
    script.driver = script.process(until=900, closes=True)
    script.worker = script.process("Engine", until=900)
    return script


def rollout(job, uid, generate_s, judge_s, *, start=0, step=0, queue_s=0, parent=None):
    done = start + queue_s + generate_s
    root = job.driver.span("rollout", start, done + judge_s, parent, uid=uid, step=step, group=uid // 4)
    job.worker.span("generate", start + queue_s, done, root)
    job.driver.span("judge", done, done + judge_s, root)


def only_step(job):
    (step,) = job.open().steps()["steps"]
    return step


def test_a_slow_reward_hidden_under_other_generation_costs_about_nothing(job):
    rollout(job, 1, generate_s=2, judge_s=28.1)
    rollout(job, 2, generate_s=30, judge_s=0.01)
    step = only_step(job)
    assert step["straggler"]["rollout"] == "t:1" and step["exposed"]["judge"] == pytest.approx(0.1, abs=1e-3)


def test_a_slow_reward_at_the_tail_costs_all_of_its_time(job):
    rollout(job, 1, generate_s=2, judge_s=1)
    rollout(job, 6, generate_s=30, judge_s=20)
    step = only_step(job)
    assert step["exposed"] == pytest.approx({"generate": 30, "judge": 20, "rollout": 0})
    assert step["straggler"].items() >= {"rollout": "t:6", "group": "1", "stage": "generate"}.items()


def test_the_path_fills_the_step_and_siblings_waiting_for_their_group_are_not_stragglers(job, cli):
    step = job.driver.step(0, 0, 60)
    job.driver.span("collect", 0, 41, step)
    job.driver.span("learn", 41, 50, step)
    for rank, took in enumerate((3, 9)):
        job.worker.refit(1, 50, 50 + took, rank=rank, stages=[("wire_transfer", 50, 50 + took)])
    for uid in range(20):
        outer = job.driver.span("group", 0, 41, uid=uid, step=0, group=0, call=5)
        rollout(job, uid, 38 if uid == 13 else 8, 1, queue_s=2, parent=outer)
    (found,) = cli("steps", job.write(), "--json")["steps"]
    assert (found["straggler"]["rollout"], found["rollouts"], found["tail_s"]) == ("t:13", 20, 30)
    assert (found["queued_s"], found["generating_s"]) == (2, 9.5)
    assert [(piece["stage"], piece["end_s"] - piece["start_s"]) for piece in found["critical_path"]] == [
        *[("rollout", 2), ("generate", 38), ("judge", 1)],
        *[("learn", 9), ("refit.wire_transfer", 9), ("train.step", 1)],
    ]
    assert (
        found["exposed"].items() >= {"generate": 38, "group": 0, "learn": 9, "refit.wire_transfer": 9}.items()
    )
    assert "The straggler was t:13 of group 0, mostly in generate." in cli("steps", job.folder)


def test_in_async_training_only_what_outlasts_the_step_before_is_exposed(job):
    rollout(job, 1, 50, 0, step=0)
    rollout(job, 2, 45, 0, step=1, start=10)
    rollout(job, 3, 20, 0, step=2, start=20)
    steps = job.open().steps()["steps"]
    assert [(step["overlap_s"], step["exposed"]["generate"]) for step in steps] == [(0, 50), (40, 5), (20, 0)]


def test_a_rollout_that_its_step_did_not_wait_for_is_not_its_straggler(job):
    job.driver.step(0, 0, 12)
    rollout(job, 1, 10, 1)
    rollout(job, 2, 100, 1)
    step = only_step(job)
    assert (step["straggler"]["rollout"], step["outlived"], step["duration_s"]) == ("t:1", 1, 12)


def test_refits_are_joined_to_the_rollouts_around_them(job):
    def generate(uid, start, end, tokens, status):
        attrs = {"gen_ai.usage.output_tokens": tokens}
        outer = job.driver.span("rollout", start, end, uid=uid, step=0, status=status, attrs=attrs)
        job.worker.span("generate", start, end, outer, status=status, attrs=attrs)

    job.worker.refit(1, 20, 25)
    generate(1, 0, 10, 1, "completed")
    generate(2, 5, 40, 20, "completed")
    generate(3, 5, 20.1, 300, "aborted")
    generate(4, 5, 19.9, 4000, "aborted")
    generate(4, 26, 30, 50000, "completed")
    (found,) = job.open().steps()["refits"]
    assert (found["in_flight"], found["aborted"], found["resumed"]) == (3, 2, 1)
    assert (found["in_flight_tokens"], found["aborted_tokens"], found["resumed_tokens"]) == (4320, 4300, 4000)


def test_xtuners_files_have_steps(cli):
    result = cli("steps", XTUNER_FILES, "--json")
    assert [(step["step"], step["rollouts"], step["open"]) for step in result["steps"]] == [
        (9, 16, False),
        (10, 16, True),
    ]
    assert result["steps"][0]["straggler"]["stage"] == "xtuner.rollout_engine.generate" and result["notes"]
