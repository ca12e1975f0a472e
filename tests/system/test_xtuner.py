"""XTuner's own trainers, agent loop, judgers, weight sync and tracer, against a stand-in engine."""

from collections import Counter
from statistics import fmean

import pytest

from support.checkouts import Job, holds
from support.otlp import Receiver

pytestmark = [pytest.mark.not_on_pypi, pytest.mark.timeout(1700)]

THEIRS_ON = {"XTUNER_TRACE_ENABLED": "1"}
THEIR_FILE = "work/*/otel/*/traces/traces.jsonl"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """With both tracers on, and a collector of the user's in the variables that XTuner overwrites."""
    with Receiver() as receiver:
        env = THEIRS_ON | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoints["http/protobuf"]}
        job = Job("xtuner", tmp_path_factory.mktemp("xtuner"), "colocated", env=env)
    job.sent = receiver.spans
    return job


@pytest.fixture(scope="module")
def theirs_alone(tmp_path_factory):
    env = THEIRS_ON | {"OTEL_RL_TRACE_ENABLED": "0"}
    return Job("xtuner", tmp_path_factory.mktemp("alone"), "colocated", run=None, env=env)


@pytest.fixture(scope="module")
def disaggregated(tmp_path_factory):
    return Job("xtuner", tmp_path_factory.mktemp("disaggregated"), "disaggregated")


def logged(job, key):
    return {row["step"]: row[key] for row in job.rows("work/*/logs/exp_tracking/tracker.jsonl") if key in row}


def trained_on(job, step="*"):
    rows = job.rows(f"work/*/train_rollout/train_rollout_{step}.jsonl")
    return sorted((row for row in rows if "rollout_id" in row), key=lambda row: row["rollout_id"])


def their_spans(job):
    groups = [group for row in job.rows(THEIR_FILE) for group in row["resourceSpans"]]
    return [span for group in groups for scope in group["scopeSpans"] for span in scope["spans"]]


@pytest.mark.parametrize("which", ["job", "disaggregated"])
def test_steps_and_phases_are_xtuners_timers(request, which):
    job = request.getfixturevalue(which)
    timers = {"train.step": "step", "train.update": "training", "refit.sync": "sync_weight"}
    timers |= {"train.rollout": "produce_batch", "train.wait_for_rollouts": "get_batch"}
    for name, timer in timers.items():
        lengths = {span["train_step"]: span["duration_s"] for span in job.named(name)}
        assert lengths == pytest.approx(logged(job, f"time/{timer}"), abs=0.3)
    steps = job.named("train.step")
    assert [step["train_step"] for step in steps] == [1, 2, 3]
    assert all(holds(steps[span["train_step"] - 1], span) for span in job.named("refit.sync"))
    assert [span["train_step"] for span in job.named("checkpoint") + job.named("checkpoint.hf")] == [2, 3]


def test_each_sample_that_is_trained_on_is_one_rollout_with_xtuners_numbers(job):
    roots = {span["rollout"]: span for span in job.roots()}
    tokens = {span["rollout"]: span["attrs"] for span in job.named("generate")}
    assert len(trained_on(job)) == 12 and len(job.roots()) == len(roots) == 14
    for step in (1, 2, 3):
        for sample in trained_on(job, step):
            root = roots[f"sums:{sample['rollout_id']}"]
            assert (root["train_step"], root["model_step"], root["attrs"]["rl.staleness"]) == (
                step,
                step - 1,
                0,
            )
            assert (root["group_id"], root["attrs"]["rl.reward"]) == (
                str(sample["group_id"]),
                sample["reward"],
            )
            assert root["status"] == {"stop": "completed", "length": "truncated"}[sample["finish_reason"]]
            counts = tokens[root["rollout"]]
            assert counts["gen_ai.usage.input_tokens"] == sample["prompt_len"]
            assert counts["gen_ai.usage.output_tokens"] == sample["response_len"]
    stages = Counter(span["name"] for span in job.spans if span["task"] == "sums")
    assert stages == dict.fromkeys(["rollout", "agent_loop", "generate", "reward.length"], 14)


def test_a_group_that_the_filter_drops_is_marked(job):
    marks = [row for row in job.rows("traces/producer_trace_*") if row["stage"] == "filtered"]
    assert [(row["trace_id"], row["status"]) for row in marks] == [
        ("sums:2", "filtered"),
        ("sums:3", "filtered"),
    ]


def test_each_validation_has_rollouts_of_its_own_and_the_reward_that_xtuner_saves(job):
    roots = job.roots(validation=True)
    assert sorted(span["rollout"] for span in roots) == [f"held_out:val-{number}" for number in range(4)]
    saved = [row["reward_mean"] for row in job.rows("work/*/eval_rollout/*") if "reward_mean" in row]
    for validation, reward in zip(job.named("validation"), saved, strict=True):
        rewards = [span["attrs"]["rl.reward"] for span in roots if holds(validation, span)]
        assert fmean(rewards) == pytest.approx(reward)
    stages = [span["name"] for span in job.spans if span["rollout"] == "held_out:val-0"]
    assert stages == ["rollout", "agent_loop", "generate", "reward", "reward.length"]


def test_the_engine_gets_the_trace_of_each_rollout_and_each_sync(job):
    assert sorted(job.traces_sent("/generate")) == sorted(span["trace_id"] for span in job.named("rollout"))
    syncs = [span["trace_id"] for span in job.named("refit.sync")]
    assert job.traces_sent("/update_weights_from_tensor") == syncs and len(syncs) == 2


def test_the_run_reads_as_healthy_but_for_its_equal_rewards(job, cli):
    """The stand-in engine gives all the samples of a prompt the same answer."""
    samples = trained_on(job)
    assert len({(sample["group_id"], sample["reward"]) for sample in samples}) == len(samples) / 2
    job.assert_healthy(cli, but_for=["wasted_equal_rewards"])
    assert cli("report", job.folder, "--json")["diagnoses"][0]["evidence"]["rollouts"] == len(samples)


def test_results_are_the_same_without_our_tracer(job, theirs_alone):
    assert trained_on(job) == trained_on(theirs_alone)
    assert not theirs_alone.folder.exists()


def test_xtuners_tracer_records_what_it_does_alone(job, theirs_alone):
    def shapes(job):
        spans = their_spans(job)
        names = {span["spanId"]: span["name"] for span in spans} | {None: None}
        sizes = Counter(span["traceId"] for span in spans)
        found = Counter()
        for span in spans:
            place = (span["name"], names[span.get("parentSpanId")], sizes[span["traceId"]])
            found[place, str(span["attributes"]), len(span.get("events", ()))] += 1
        return found

    assert shapes(job) == shapes(theirs_alone)
    assert shapes(job).total() == 18 * 4


def test_the_users_collector_gets_each_of_our_spans_once_and_none_of_xtuners(job):
    sent = [span.span for span in job.sent if span.name != "filtered"]
    assert sorted(sent) == sorted(span["span_id"] for span in job.spans)


def test_importing_xtuners_file_beside_ours_adds_nothing(job, theirs_alone, cli):
    (same_run,) = job.work.glob(THEIR_FILE)
    counts = cli("import", same_run, "--output-dir", job.folder, "--json")["spans"]
    assert (counts["traced_live"], counts["added"]) == (72, 0)


def test_xtuners_file_alone_gives_the_same_rollouts_and_tokens(job, cli, folder):
    cli("import", *job.work.glob(THEIR_FILE), "--output-dir", folder)
    query = """SELECT count(DISTINCT rollout) AS rollouts,
        sum((attrs ->> '/gen_ai.usage.output_tokens')::INT) AS tokens FROM spans"""
    assert cli("sql", folder, query, "--json") == cli("sql", job.folder, query, "--json")


def test_the_disaggregated_trainers_ranks_each_have_a_cycle(disaggregated, cli):
    versions = cli("refit", disaggregated.folder, "--json")["versions"]
    assert [(each["version"], each["ranks"]) for each in versions] == [("1", 2), ("2", 2), ("3", 2)]
    syncs = [span["trace_id"] for span in disaggregated.named("refit.sync")]
    assert disaggregated.traces_sent("/update_weights_from_distributed") == syncs


def test_rollouts_made_ahead_are_stale(disaggregated, cli):
    roots = {span["rollout"]: span for span in disaggregated.roots()}
    for sample in trained_on(disaggregated):
        assert roots[f"sums:{sample['rollout_id']}"]["attrs"]["rl.reward"] == sample["reward"]
    assert {span["attrs"]["rl.staleness"] for span in roots.values()} == {0, 1}
    disaggregated.assert_healthy(cli, but_for=["wasted_equal_rewards"])
