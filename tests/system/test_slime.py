"""slime's own train scripts, rollout manager, rewards and weight sync, against a stand-in engine."""

from collections import Counter
from itertools import pairwise
from statistics import fmean

import pytest

from support.checkouts import Job, holds

pytestmark = [pytest.mark.not_on_pypi, pytest.mark.timeout(1700)]


def synchronous(work, **options):
    flags = f"""--custom-rm-path slime_parts.length_reward --use-kl-loss
        --dynamic-sampling-filter-path slime_parts.not_the_second_group
        --eval-interval 1 --eval-prompt-data held_out {work}/held_out.jsonl"""
    return Job("slime", work, "train.py", *flags.split(), **options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return synchronous(tmp_path_factory.mktemp("slime"))


@pytest.fixture(scope="module")
def agent_job(tmp_path_factory):
    """Asynchronous, with the user's generate function, a named tool and a reward for the group."""
    flags = """--custom-generate-function-path slime_parts.two_turns --actor-num-gpus-per-node 1
        --group-rm --custom-rm-path slime_parts.length_reward"""
    run = ["--functions", "slime_parts:look_up=tool.look_up"]
    return Job("slime", tmp_path_factory.mktemp("agent"), "train_async.py", *flags.split(), run=run)


def logged(job, key):
    return [row[key] for row in job.rows("run.logged.jsonl") if key in row]


def test_each_step_that_slime_logs_holds_its_training_sync_and_validation(job):
    steps = job.named("train.step")
    assert [step["train_step"] for step in steps] == sorted(set(logged(job, "rollout/step"))) == [0, 1, 2]
    for step, next_step in pairwise(steps):
        assert step["end_s"] <= next_step["start_s"]
    inside = Counter(
        span["name"] for span in job.spans if span["subject"] != "rollout" and holds(steps[1], span)
    )
    once = ["train.step", "train.rollout", "checkpoint", "validation", "refit.sync"]
    once += ["refit.pause", "refit.flush_cache", "refit.resume"]
    per_rank = ["train.update", "train.log_prob", "train.ref_log_prob", "refit.cycle", "refit.wire_transfer"]
    assert inside == dict.fromkeys(once, 1) | dict.fromkeys(per_rank, 2)


def test_phases_last_at_least_as_long_as_slimes_timers_inside_them(job):
    for span, seconds in zip(job.named("train.rollout"), logged(job, "perf/rollout_time"), strict=True):
        assert span["duration_s"] == pytest.approx(seconds, abs=1) and span["duration_s"] > seconds
    first_rank = next(span["pid"] for span in job.named("refit.cycle") if span["attrs"]["rl.refit.rank"] == 0)
    updates = [span for span in job.named("train.update") if span["pid"] == first_rank]
    for span, seconds in zip(updates, logged(job, "perf/train_time"), strict=True):
        assert span["duration_s"] == pytest.approx(seconds, abs=1) and span["duration_s"] > seconds


def test_each_sample_that_is_trained_on_is_one_rollout_with_slimes_numbers(job):
    roots = {span["rollout"]: span for span in job.roots()}
    tokens = {span["rollout"]: span["attrs"] for span in job.named("generate")}
    samples = job.rows("run.samples.jsonl")
    assert len(samples) == 12 and len(job.roots()) == len(roots) == 14
    assert {sample["status"] for sample in samples} == {"completed", "truncated"}
    for sample in samples:
        root = roots[f"sums:{sample['index']}"]
        assert (root["train_step"], root["group_id"]) == (sample["step"], str(sample["group"]))
        assert (root["status"], root["attrs"]["rl.reward"]) == (sample["status"], sample["reward"])
        assert ([str(root["model_step"])], root["attrs"]["rl.staleness"]) == (sample["versions"], 0)
        counts = tokens[root["rollout"]]
        assert counts["gen_ai.usage.output_tokens"] == sample["output_tokens"]
        assert counts["gen_ai.usage.input_tokens"] == len(sample["tokens"]) - sample["output_tokens"]
    assert len(job.named("reward.length_reward")) == len(job.named("rollout"))


def test_a_group_that_the_filter_drops_is_marked(job):
    marks = [row for row in job.rows("traces/producer_trace_*") if row["stage"] == "filtered"]
    assert [(row["trace_id"], row["status"]) for row in marks] == [
        ("sums:2", "filtered"),
        ("sums:3", "filtered"),
    ]


def test_each_validation_has_rollouts_of_its_own_and_the_reward_that_slime_logs(job):
    roots = job.roots(validation=True)
    assert len({span["rollout"] for span in roots}) == len(roots) == 8
    assert {span["task"] for span in roots} == {"held_out"}
    for validation, reward in zip(job.named("validation"), logged(job, "eval/held_out"), strict=True):
        rewards = [span["attrs"]["rl.reward"] for span in roots if holds(validation, span)]
        assert fmean(rewards) == pytest.approx(reward)


def test_each_version_of_the_weights_is_a_refit_of_both_ranks(job, cli):
    versions = cli("refit", job.folder, "--json")["versions"]
    assert [(each["version"], each["ranks"]) for each in versions] == [(str(n), 2) for n in (1, 2, 3, 4)]


def test_the_engine_gets_the_trace_of_each_rollout_and_each_sync(job):
    assert sorted(job.traces_sent("/generate")) == sorted(span["trace_id"] for span in job.named("rollout"))
    syncs = [span["trace_id"] for span in job.named("refit.sync")]
    assert (
        job.traces_sent("/update_weights_from_distributed") == job.traces_sent("/pause_generation") == syncs
    )


def test_the_run_reads_as_healthy(job, cli):
    job.assert_healthy(cli)


def test_results_are_the_same_untraced(job, tmp_path):
    untraced = synchronous(tmp_path, run=None)
    assert untraced.rows("run.samples.jsonl") == job.rows("run.samples.jsonl")
    assert logged(untraced, "eval/held_out") == logged(job, "eval/held_out")
    assert set(untraced.traces_sent("/generate")) == {None}


def test_asynchronous_steps_overlap_and_their_rollouts_are_stale(agent_job, cli):
    steps = agent_job.named("train.step")
    assert [step["train_step"] for step in steps] == [0, 1, 2]
    assert steps[1]["start_s"] < steps[0]["end_s"] <= steps[2]["start_s"]
    for name in ("train.rollout", "train.update"):
        assert all(holds(*pair) for pair in zip(steps, agent_job.named(name), strict=True))
    assert all(holds(*pair) for pair in zip(steps, agent_job.named("refit.sync")[1:], strict=True))
    staleness = {(span["train_step"], span["attrs"]["rl.staleness"]) for span in agent_job.roots()}
    assert staleness == {(0, 0), (1, 1), (2, 1)}
    agent_job.assert_healthy(cli)


def test_the_users_turns_and_tool_and_the_groups_reward_are_in_the_samples_rollout(agent_job):
    samples = agent_job.rows("run.samples.jsonl")
    assert len({span["rollout"] for span in agent_job.spans} - {None}) == len(samples) == 12
    for sample in samples:
        own = [span for span in agent_job.spans if span["rollout"] == f"sums:{sample['index']}"]
        assert [span["name"] for span in own] == [
            "rollout",
            *["tool.look_up", "generate"] * 2,
            "reward.length_reward",
        ]
        assert (
            sum(span["attrs"].get("gen_ai.usage.output_tokens", 0) for span in own) == sample["output_tokens"]
        )
        assert own[-1]["attrs"]["rl.reward"] == sample["reward"]
