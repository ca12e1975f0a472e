"""SkyRL 0.5.0's trainers, generator and client. The engine, the model and Ray's actors are stand-ins."""

from collections import Counter
from statistics import mean

import pytest

from support.common import ancestry
from support.frameworks import PAUSING, USUAL_ROLES, EveryRun, Job, traces_of, traces_sent_to

pytestmark = pytest.mark.timeout(900)

FILTERING = "trainer.algorithm.dynamic_sampling.type=filter trainer.max_training_steps=3"
FIGURES = {"loss": "policy/policy_loss"}
TIMERS = {"train.update": "timing/train_critic_and_policy", "refit.sync": "timing/sync_weights"}
ROLES = USUAL_ROLES | {
    "train.prepare_batch": "training",
    "train.forward": "training",
    "checkpoint.export": "checkpoint",
    "env.init": "tool",
    "env.step": "reward",
    "env.close": "tool",
    "tool.count": "tool",
}


class OfSkyRl(EveryRun):
    framework = "skyrl"
    versions = (0, 1, 2, 3)
    reward = "reward/avg_raw_reward"
    timers = TIMERS
    figures = FIGURES

    def test_a_tool_is_inside_its_own_rollouts_step(self, job):
        assert {tuple(path) for path in ancestry(job.folder, "tool.count")} == {
            ("rollout", "env.step", "tool.count")
        }
        assert traces_of(job, "tool.count") == traces_of(job, "generate")

    def test_the_engine_is_told_the_trace_of_each_sync(self, job):
        assert traces_sent_to(job, "/update_weights") == traces_of(job, "refit.sync")

    def test_validation_before_the_first_step_is_in_none(self, job):
        first = [span for span in job.rollouts(is_validation=True) if span.step is None]
        assert [span["model_step"] for span in first] == [0] * 4


class TestAgentLoops(OfSkyRl):
    roles = ROLES | PAUSING

    def test_the_engine_is_told_the_trace_of_each_rollout(self, job):
        assert traces_sent_to(job, "/inference/v1/generate") == traces_of(job, "generate")

    def test_the_wait_for_rollouts_holds_them(self, job):
        for wait in job.named("train.wait_for_rollouts"):
            assert sum(wait.holds(span) and span.step == wait.step for span in job.rollouts()) == 8

    def test_rollouts_are_on_policy(self, job):
        assert {(span.step - span["model_step"], span["rl.staleness"]) for span in job.rollouts()} == {(1, 0)}

    def test_results_are_the_same_untraced(self, job, tmp_path):
        assert Job("skyrl", tmp_path, is_traced=False).results() == pytest.approx(job.results())


@pytest.mark.thorough
class TestAsynchronous(OfSkyRl):
    reward = "loss/avg_final_rewards"  # the other counts the dropped groups too
    roles = ROLES | PAUSING
    timers = TIMERS | {"train.wait_for_rollouts": "timing/wait_for_generation_buffer"}
    arguments = """
        trainer.fully_async.enabled=true trainer.fully_async.max_staleness_steps=1
        trainer.fully_async.num_parallel_generation_workers=4 trainer.fully_async.sample_full_batch=true
        trainer.algorithm.zero_variance_filter=true trainer.algorithm.policy_loss_type=rollout_is
        trainer.max_training_steps=3
    """

    def test_staleness_is_what_it_logged(self, job):
        for step in self.steps:
            taken = [event["rl.staleness"] for event in job.named("consumed") if event.step == step]
            assert mean(taken) == job.logged[step]["async/staleness_mean"]
        assert max(event["rl.staleness"] for event in job.named("consumed")) > 0

    def test_the_groups_that_it_dropped_are_filtered(self, job):
        dropped = sum(job.logged[step]["async/num_groups_dropped"] for step in self.steps)
        assert len(job.named("filtered")) == 4 * dropped > 0


@pytest.mark.thorough
class TestBatchedAndColocated(OfSkyRl):
    roles = ROLES | {"refit.wake_up": "weight_sync"}
    arguments = (
        f"generator.batched=true generator.max_turns=1 trainer.placement.colocate_all=true {FILTERING}"
    )

    def test_a_batch_is_one_call(self, job):
        calls = Counter(span["call"] for span in job.named("generate"))
        assert sorted(set(calls.values())) == [4, 8]

    def test_each_rollouts_reward_goes_with_its_own_tokens(self, job):
        tokens = {span["uid"]: span["gen_ai.usage.output_tokens"] for span in job.named("generate")}
        for span in job.rollouts():
            assert span["rl.reward"] in (0, tokens[span["uid"]] / 16)

    def test_a_group_with_equal_rewards_is_filtered(self, job):
        hopeless = {span["uid"] for span in job.rollouts() if span["rl.reward"] == 0}
        assert set() < hopeless <= {event["uid"] for event in job.named("filtered")}


@pytest.mark.thorough
class TestStepWiseWithAnAgentLoopOfTheUsers(OfSkyRl):
    arguments = "generator.step_wise_trajectories=true"
    roles = ROLES | PAUSING
