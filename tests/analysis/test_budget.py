"""The time budget, and what is found in it, on runs whose times are known exactly."""

import random

import pytest

from otel_rl_trace.analysis import Run
from support.common import XTUNER_FILES
from support.scripted import Script

pytestmark = pytest.mark.slow

TOKENS = "gen_ai.usage.output_tokens"


@pytest.fixture
def job(folder):
    script = Script(folder, length_s=5000)
    script.driver = script.process(until=4900, closes=True)
    script.engine = script.process("Engine", until=4900)
    return script


def generate(job, step, start, lengths, **more):
    for number, length in enumerate(lengths):
        job.engine.span("generate", start, start + length, uid=f"{step}-{start}-{number}", step=step, **more)


def plain_step(job, number, start, extra=None, extra_s=0):
    """8 s of rollouts, 2 s of training, and then any extra phase. Returns its end."""
    end = start + 10 + extra_s
    step = job.driver.step(number, start, end)
    generate(job, number, start, [8] * 4)
    job.driver.span("update", start + 8, start + 10, step)
    if extra == "refit":
        job.engine.refit(number, start + 10, end, step=number)
    elif extra:
        job.driver.span(extra, start + 10, end, step)
    return end


def answer(job):
    with job.open() as run:
        found = run.steps()
    for budget in [found["budget"], *(step["budget"] for step in found["steps"])]:
        assert sum(budget["parts"].values()) == pytest.approx(budget["wall_s"])
        assert min(budget["parts"].values()) >= 0
    return found


def parts(budget):
    return pytest.approx(
        {part: part_s for part, part_s in budget["parts"].items() if part_s > 0.05}, abs=0.05
    )


def by_code(found):
    return {finding["code"]: finding for finding in found["diagnoses"]}


def warnings(found):
    return [finding["code"] for finding in found["diagnoses"] if finding["severity"] != "info"]


def test_each_part_gets_its_time_with_rates_and_gpu_hours_beside_them(job, cli):
    step = job.driver.step(0, 0, 60)
    for uid in range(20):
        late = 10 * (uid == 7)
        root = job.driver.span("rollout", 0, 20 + late, uid=uid, step=0)
        job.driver.span("queue", 0, 2, root)
        job.driver.span("tool.search", 2, 6, root)
        job.driver.span("judge", 6, 12, root)
        job.engine.span("generate", 12, 20 + late, root, rank=uid % 2, attrs={TOKENS: 300})
    job.driver.span("learn", 30, 42, step)
    job.engine.refit(1, 42, 45, step=0)
    job.driver.span("save_checkpoint", 45, 50, step)
    job.driver.span("validate", 50, 57, step)
    generate(job, 0, 50, [6, 7])
    job.driver.span("log", 57, 59, step)
    found = cli("steps", job.write(), "--gpus", 120, "--json")
    budget = found["budget"]
    assert (
        parts(budget)
        == parts(found["steps"][0]["budget"]).expected
        == {
            "queued": 2,
            "tools": 4,
            "reward": 6,
            "generating": 8,
            "tail": 10,
            "training": 12,
            "weight_sync": 3,
            "checkpoint": 5,
            "validation": 7,
            "other": 2,
            "untraced": 1,
        }
    )
    assert (budget["wall_s"], budget["tokens_per_s"], budget["peak_concurrency"]) == (60, 100, 20)
    assert budget["generator_idle_share"] == pytest.approx(1 - (8 + 18) / 120)
    assert budget["trainer_idle_share"] == pytest.approx(0.8)
    assert [budget["concurrency"][second]["rollouts"] for second in (5, 25, 35)] == [20, 1, 0]
    assert (budget["gpu_hours"], budget["gpu_hours_by_part"]["training"]) == pytest.approx((2, 0.4))
    assert (found["steps"][0]["outlived"], found["steps"][0]["straggler"]["rollout"]) == (0, "t:7")
    assert "Time budget: 60.0 s, 2.0 GPU-hours on 120 GPUs" in cli("steps", job.folder, "--gpus", 120)
    assert "GPUs must be above 0" in cli("steps", job.folder, "--gpus", 0, code=2)


def test_of_overlapping_steps_the_longest_is_the_slowest_and_each_moment_is_booked_once(job):
    for number in range(12):
        start = 10 * number
        extra = 7 * (number == 6)
        step = job.driver.step(number, start, start + 24 + extra)
        generate(job, number, start, [20 + extra] * 2)
        job.driver.span("update", start + 20 + extra, start + 24 + extra, step)
    found = answer(job)
    slowest = by_code(found)["slowest_step"]
    assert (slowest["seconds"], slowest["culprits"][0]["step"]) == (7, 6)
    assert slowest["culprits"][0]["stage"] == "generate"
    assert found["budget"]["wall_s"] == 134
    assert parts(found["steps"][3]["budget"]) == {"generating": 6, "training": 4}
    assert warnings(found) == []


@pytest.mark.parametrize(
    ("extra", "stage", "code"),
    [("save_ckpt", "save_ckpt", "costly_checkpoints"), ("refit", "refit.cycle", "costly_weight_sync")],
)
def test_a_step_with_a_long_checkpoint_or_refit_is_explained_by_it(job, extra, stage, code):
    start = 0
    for number in range(6):
        start = plain_step(job, number, start, extra if number == 4 else None, 60 * (number == 4))
    found = answer(job)
    assert warnings(found) == [code]
    for finding in by_code(found)[code], by_code(found)["slowest_step"]:
        assert (finding["seconds"], finding["culprits"]) == (60, [{"stage": stage, "step": 4}])


def test_a_checkpoint_in_the_background_costs_nothing_and_an_open_step_can_be_the_slowest(job):
    for number in range(3):
        step = job.driver.step(number, 10 * number, 10 * number + 10)
        generate(job, number, 10 * number, [8] * 4)
        job.driver.span("upload_checkpoint", 10 * number, 10 * number + 7, step)
        job.driver.span("update", 10 * number + 8, 10 * number + 10, step)
        job.driver.span("write_checkpoint", 10 * number + 9.9, 10 * number + 19, step)
    job.driver.span("update", 30, None, job.driver.step(3, 30))
    found = answer(job)
    assert parts(found["steps"][1]["budget"]) == {"generating": 8, "training": 2}
    assert by_code(found)["slowest_step"]["culprits"] == [{"stage": "update", "step": 3}]
    assert warnings(found) == []


@pytest.mark.parametrize(("status", "end"), [("aborted", 25), ("aborted", 30), ("completed", 25)])
def test_a_rollout_that_nobody_waited_for_does_not_hide_the_optimiser(job, status, end):
    step = job.driver.step(0, 0, 30)
    generate(job, 0, 0, [8, 9, 10])
    job.engine.span("generate", 0, end, uid="extra", step=0, status=status)
    job.driver.span("optimizer", 10, 30, step)
    (found,) = answer(job)["steps"]
    assert (found["straggler"]["rollout"], found["outlived"]) == ("t:0-0-2", 1)
    assert (found["exposed"]["optimizer"], found["budget"]["parts"]["training"]) == (20, 20)


def test_rollouts_that_a_later_step_consumes_do_not_hold_up_the_step_that_asked_for_them(job):
    job.driver.span("update", 0, 9, job.driver.step(0, 0, 10))
    asked = job.engine.span("generate", 0, 10, uid=1, step=0)
    job.driver.step(1, 10, 20)
    job.driver.span("consumed", 11, None, asked, step=1)
    job.driver.lines[-1].stage = "consumed"
    job.driver.lines[-1].otel.kind = "point"
    first = answer(job)["steps"][0]
    assert (first["straggler"], parts(first["budget"])) == (None, {"training": 9, "generating": 1})


def test_the_slowest_five_percent_of_sixteen_rollouts_are_one(job):
    generate(job, 0, 0, [4] * 15 + [30])
    found = answer(job)
    assert found["steps"][0]["tail_s"] == by_code(found)["long_tail"]["seconds"] == 26


def test_rollouts_that_run_one_after_another_are_booked_to_their_stages_and_are_no_tail(job):
    job.driver.step(0, 0, 32)
    for uid in range(8):
        root = job.driver.span("rollout", 4 * uid, 4 * uid + 4, uid=uid, step=0)
        job.engine.span("generate", 4 * uid, 4 * uid + 3, root)
        job.driver.span("judge", 4 * uid + 3, 4 * uid + 4, root)
    (step,) = answer(job)["steps"]
    assert step["path_totals"] == {"generate": 24, "judge": 8}
    assert step["exposed"] == {"generate": 24, "judge": 8, "rollout": 0}
    assert parts(step["budget"]) == {"generating": 24, "reward": 8}


def test_calls_over_lists_count_once_and_time_between_steps_is_in_the_runs_budget(job):
    for step in range(2):
        for uid in range(8 * step, 8 * step + 8):
            at = 20 * step
            job.driver.span("generate", at, at + 8, uid=uid, step=step, call=1 + at, attrs={TOKENS: 900})
            job.driver.span("update", at + 8, at + 12, uid=uid, step=step, call=2 + at)
    job.engine.refit(1, 13, 16)
    budget = answer(job)["budget"]
    assert parts(budget) == {"generating": 16, "training": 8, "weight_sync": 3, "untraced": 5}
    assert budget["output_tokens"] == 1800


def outside_steps(process, name, start, end, parent=None):
    return process.span(name, start, end, parent, subject="other", key=f"{name} {start}")


def test_calls_between_steps_are_booked_by_their_roles_and_a_costly_checkpoint_is_named(job):
    main = outside_steps(job.driver, "train", 0, 200)
    outside_steps(job.driver, "load_dataset", 1, 90, main)
    outside_steps(job.driver, "evaluate", 95, 100, main)
    for number, start in enumerate((100, 132)):
        end = plain_step(job, number, start)
        outside_steps(job.driver, "save_checkpoint", end, end + 20 + number, main)
        outside_steps(job.engine, "save_checkpoint", end, end + 19)
    outside_steps(job.driver, "log", 130, 132, main)
    found = answer(job)
    expected = {"generating": 16, "training": 4, "checkpoint": 41, "validation": 5, "other": 2}
    assert parts(found["budget"]) == expected
    costly = by_code(found)["costly_checkpoints"]
    assert (costly["severity"], costly["culprits"]) == ("warning", [{"stage": "save_checkpoint"}])
    assert "untraced_time" not in by_code(found)
    with Run.open(job.folder, steps=(0, 1)) as run:
        assert run.steps()["budget"]["parts"]["checkpoint"] == pytest.approx(20)


def test_a_call_round_the_loop_or_in_the_background_is_not_booked_between_steps(job):
    outside_steps(job.driver, "train", 0, 60)
    for number in range(3):
        end = plain_step(job, number, 20 * number)
        outside_steps(job.driver, "write_checkpoint", end - 1, end + 9)
    found = answer(job)
    assert parts(found["budget"]) == {"generating": 24, "training": 6, "untraced": 20}
    assert "costly_checkpoints" not in by_code(found)


def test_a_first_validation_counts_whole_though_its_rollouts_make_a_step(job):
    outside_steps(job.driver, "validation", 0, 10)
    generate(job, 0, 2, [5, 5], attrs={"rl.validation": True})
    plain_step(job, 1, 10)
    assert parts(answer(job)["budget"]) == {"validation": 10, "generating": 8, "training": 2}


def test_with_no_step_spans_a_named_update_between_the_rollouts_is_training(job):
    outside_steps(job.driver, "train", 0, 24)
    for number in range(2):
        generate(job, number, 12 * number, [8] * 4)
        outside_steps(job.driver, "update", 12 * number + 8, 12 * number + 12)
    assert parts(answer(job)["budget"]) == {"generating": 16, "training": 4}


def ranks_train(job, loads, *, traced=True, own_launches=False):
    """Each rank has the step, loads a batch for as long as `loads[step][rank]`, and meets the others."""
    ranks = []
    for rank in range(len(loads[0])):
        job.launch = f"launch-{rank}" if own_launches else job.launch
        ranks.append(job.process(host=f"gpu{rank}", until=4900, closes=True))
        ranks[-1].lines[0].otel.data["attrs"]["rl.process.rank"] = rank
    start = 0
    for number, times in enumerate(loads):
        end = start + max(times) + 1.25
        for process, load_s in zip(ranks, times, strict=True):
            step = process.step(number, start, end)
            if traced:
                process.span("load_batch", start, start + load_s, step)
            process.span("forward", start + load_s, start + load_s + 1, step)
            process.span("all_reduce", start + load_s + 1, end, step)
        start = end


@pytest.mark.parametrize("own_launches", [False, True])
def test_ranks_that_wait_in_a_collective_are_victims_of_the_one_that_loads_slowly(job, own_launches):
    ranks_train(job, [[0.5] * 4, [0.5, 0.5, 10.5, 0.5], [0.5] * 4], own_launches=own_launches)
    found = answer(job)
    late = found["diagnoses"][0]
    assert (late["code"], late["severity"], late["seconds"]) == ("late_rank", "warning", 10)
    assert late["culprits"] == [{"stage": "load_batch", "rank": 2, "host": "gpu2", "pid": 1004, "step": 1}]
    assert late["evidence"]["victims"] == [{"stage": "all_reduce"}]
    assert found["steps"][1]["path_totals"] == {"load_batch": 10.5, "forward": 1, "all_reduce": 0.25}
    assert parts(found["budget"]) == {"other_ranks": 10, "other": 1.5, "training": 3.75}


def test_a_rank_that_is_late_in_no_span_is_named_without_a_stage(job):
    ranks_train(job, [[0.25, 4.25, 0.25]] * 3, traced=False)
    late = by_code(answer(job))["late_rank"]
    assert (late["seconds"], late["culprits"]) == (12, [{"rank": 1, "host": "gpu1", "pid": 1003}])


def test_every_rank_that_is_always_somewhat_slower_is_named(job):
    chance = random.Random(1)
    loads = [[chance.gauss(2, 0.05) * (1.7 if rank in (1, 5) else 1) for rank in range(8)] for _ in range(12)]
    ranks_train(job, loads)
    late = by_code(answer(job))["late_rank"]
    assert {culprit["rank"] for culprit in late["culprits"]} == {1, 5}
    assert late["seconds"] == pytest.approx(12 * 1.4, rel=0.1)


def test_identical_ranks_with_uneven_batches_wait_but_none_is_blamed(job):
    chance = random.Random(2)
    ranks_train(job, [[chance.lognormvariate(0, 0.7) for _ in range(32)] for _ in range(10)])
    found = answer(job)
    assert found["budget"]["parts"]["other_ranks"] > 0.3 * found["budget"]["wall_s"]
    assert warnings(found) == []


def test_a_trace_of_refits_alone_is_no_cause_for_a_warning(job):
    for number in range(5):
        job.driver.step(number, 10 * number, 10 * number + 10)
        job.engine.refit(number, 10 * number, 10 * number + 9, step=number)
    assert warnings(answer(job)) == []


def test_ranks_of_a_ray_train_job_with_no_steps_wait_for_the_late_one(job):
    for rank in range(3):
        worker = job.process(host=f"gpu{rank}", until=4900, closes=True)
        attrs = {"rl.worker.rank": rank}
        loaded = 9 if rank == 1 else 1
        worker.span("load_batch", 0, loaded, subject="train", attrs=attrs)
        worker.span("all_reduce", loaded, 10, subject="train", attrs=attrs)
    found = answer(job)
    assert parts(found["budget"]) == {"other": 1, "other_ranks": 8, "training": 1}
    assert found["diagnoses"][0]["culprits"] == [
        {"stage": "load_batch", "rank": 1, "host": "gpu1", "pid": 1003}
    ]


def test_a_tool_that_only_waits_for_a_blocked_loop_is_not_given_the_time(job):
    job.driver.step(0, 0, 8.02)
    for uid in range(4):
        root = job.driver.span("rollout", uid + 1e-4, 8.011 + uid / 1000, uid=uid, step=0)
        for turn in range(2):
            start = 4 * turn + uid
            job.driver.span("generate", start + 3e-4, start + 1 - 2e-4, root)
            job.driver.span("tool", start + 1 - 1e-4, 8.01 + uid / 1000 if turn else 4 + uid + 2e-4, root)
    found = answer(job)
    assert found["budget"]["parts"]["tools"] < 0.5
    assert found["steps"][0]["path_totals"]["train.step"] < 0.1
    assert {culprit["stage"] for each in found["diagnoses"] for culprit in each["culprits"]} == {"generate"}


def test_xtuners_files_have_a_budget():
    with Run.open(XTUNER_FILES) as run:
        budget = run.steps()["budget"]
    assert sum(budget["parts"].values()) == pytest.approx(budget["wall_s"])
    assert budget["parts"]["generating"] > 0 and budget["gpu_hours"] is None
