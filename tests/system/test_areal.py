"""AReaL 1.0.4's trainer, which really trains a tiny model. The SGLang server is a stand-in."""

from statistics import mean

import pytest

from support.frameworks import PAUSING, USUAL_ROLES, EveryRun, Job, traces_of, traces_sent_to

pytestmark = pytest.mark.timeout(900)

# AReaL logs the mean of this over its micro-batches, and each has one rollout.
STALENESS = "ppo_actor/update/version_stats/sample_staleness_theta_max"
FIGURES = {
    "loss": "ppo_actor/update/actor_loss/avg",
    "grad_norm": "ppo_actor/update/grad_norm",
    "entropy": "ppo_actor/update/entropy/avg",
    "clip_share": "ppo_actor/update/clip_ratio/avg",
    "logprob_gap": "ppo_actor/update/compute_logp/kl_div_direct/avg",
}
TIMERS = {
    "train.wait_for_rollouts": "timeperf/rollout",
    "train.update": "timeperf/train_step",
    "refit.sync": "timeperf/update_weights",
}
ROLES = USUAL_ROLES | {
    "train.old_log_prob": "training",
    "checkpoint.export": "checkpoint",
    "reward.length": "reward",
}


class OfAreal(EveryRun):
    framework = "areal"
    steps = (0, 1, 2)
    reward = "ppo_actor/task_reward/avg"
    timers = TIMERS
    figures = FIGURES

    def test_the_engine_is_told_the_trace_of_each_rollout(self, job):
        sent = traces_sent_to(job, "/generate")
        assert sent.total() == len(job.generated)
        assert sent <= traces_of(job, "generate")

    def test_staleness_is_what_it_logged(self, job):
        for step in self.steps:
            taken = [event["rl.staleness"] for event in job.named("consumed") if event.step == step]
            assert mean(taken) == pytest.approx(job.logged[step][STALENESS])

    def test_the_group_that_the_filter_rejected_says_so(self, job):
        hopeless = {span["uid"] for span in job.rollouts() if span["rl.reward"] == 0}
        assert {event["uid"] for event in job.named("filtered")} == hopeless != set()


class TestOnPolicy(OfAreal):
    roles = ROLES | PAUSING

    def test_the_engine_is_told_the_trace_of_each_sync(self, job):
        for path in ("/pause_generation", "/update_weights_from_disk", "/continue_generation"):
            assert traces_sent_to(job, path) == traces_of(job, "refit.sync")

    def test_results_are_the_same_untraced(self, job, tmp_path):
        # A group's rollouts get their tokens in any order, and so are added up in any.
        assert Job("areal", tmp_path, is_traced=False).results() == pytest.approx(job.results(), abs=1e-4)


@pytest.mark.thorough
class TestStaleWithACriticAndAWorkflowOfTheUsers(OfAreal):
    roles = (
        ROLES
        | PAUSING
        | dict.fromkeys(["train.ref_log_prob", "train.values", "train.update_critic"], "training")
    )
    arguments = "--critic --chat actor.kl_ctl=0.1 +rollout.max_head_offpolicyness=1"

    def test_some_rollouts_are_stale(self, job):
        assert max(event["rl.staleness"] for event in job.named("consumed")) > 0

    def test_a_reward_given_to_the_openai_client_is_the_rollouts(self, job):
        assert [span["rl.reward"] for span in job.rollouts(is_validation=True)] == [0.75] * 4


@pytest.mark.thorough
class TestWithAControllerAndTwoRanks(OfAreal):
    roles = ROLES
    ranks = (0, 1)
    arguments = "--controller actor.backend=fsdp:d2"


@pytest.mark.thorough
def test_an_agent_behind_the_openai_proxy_has_its_tokens(tmp_path):
    """The default example of AReaL 2 is such an agent."""
    job = Job("areal", tmp_path, "--controller --agent +rollout.tokenizer_path=tokenizer")
    tokens = {span["uid"]: span["gen_ai.usage.output_tokens"] for span in job.named("generate")}
    assert len(tokens) == len(job.named("generate")) >= 24
    assert all(
        span["rl.reward"] == tokens[span["uid"]] / 16 for span in job.rollouts() if span["outcome"] == "ok"
    )
