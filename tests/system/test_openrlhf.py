"""OpenRLHF 0.11.2's own command on Ray. vLLM, DeepSpeed and the model are stand-ins."""

from collections import Counter
from statistics import mean

import pytest

from support.common import ROOT
from support.frameworks import PAUSING, USUAL_ROLES, EveryRun, Job

pytestmark = pytest.mark.timeout(900)

TASK = ROOT / "tests" / "jobs" / "openrlhf_task.py"
COLOCATED = (
    f"--train.colocate_all --vllm.enable_sleep --reward.remote_url {TASK} --algo.dynamic_filtering_enable"
)
ASYNCHRONOUS = "--train.async_enable --train.partial_rollout_enable"
FIGURES = {"loss": "policy_loss"}
TIMERS = {"train.update": "timing/ppo_train", "refit.sync": "timing/broadcast"}
ROLES = USUAL_ROLES | {"train.forward": "training", "checkpoint.best": "checkpoint"}


class OfOpenRlhf(EveryRun):
    framework = "openrlhf"
    ranks = (0, 1)
    reward = "rollout/reward_mean"
    timers = TIMERS
    figures = FIGURES

    def test_a_rollout_has_the_version_that_its_engine_had(self, job):
        first_turns = [row for row in job.generated if len(row["prompt"]) == 2]
        assert Counter(span["model_step"] for span in job.named("rollout")) == Counter(
            row["syncs"] for row in first_turns
        )
        for span in job.rollouts():
            assert span["rl.staleness"] == span.step - 1 - span["model_step"]

    def test_as_many_are_truncated_as_it_logged(self, job):
        for step in self.steps:
            share = mean(span["status"] == "truncated" for span in job.trained_in(step))
            assert share == job.logged[step]["rollout/truncated_rate"]


@pytest.mark.thorough
class TestSynchronous(OfOpenRlhf):
    roles = ROLES | {"reward": "reward", "refit.wake_up": "weight_sync"}
    timers = TIMERS | {"train.wait_for_rollouts": "timing/generation"}
    arguments = COLOCATED

    def test_the_group_that_it_filtered_out_says_so(self, job):
        hopeless = [span["uid"] for span in job.rollouts() if span["rl.reward"] == 0]
        assert len(hopeless) == 4
        assert [(event["uid"], event["status"]) for event in job.named("filtered")] == [
            (uid, "filtered") for uid in sorted(hopeless)
        ]

    def test_only_the_step_that_saves_has_a_checkpoint(self, job):
        assert [span.step for span in job.named("checkpoint")] == [2]

    def test_results_are_the_same_untraced(self, job, tmp_path):
        assert Job("openrlhf", tmp_path, COLOCATED, is_traced=False).results() == job.results()


@pytest.mark.thorough
class TestAsynchronousWithAnAgent(OfOpenRlhf):
    roles = ROLES | PAUSING | {"env.reset": "tool", "env.step": "reward"}
    timers = TIMERS | {"train.step": "timing/step_total"}
    arguments = f"{ASYNCHRONOUS} --train.agent_func_path {TASK} --eval.steps 1 --data.max_len 10"

    def test_only_an_episodes_last_step_is_its_reward(self, job):
        count = len(job.named("rollout"))
        assert Counter(span["rl.role"] for span in job.named("env.step")) == {"tool": count, "reward": count}


@pytest.mark.thorough
@pytest.mark.parametrize("trainer", ["", ASYNCHRONOUS], ids=["synchronous", "asynchronous"])
def test_a_resumed_run_counts_on_and_a_remote_judge_gets_no_traceparent(trainer, tmp_path):
    arguments = f"{trainer} --reward.remote_url SERVER/judge --ckpt.load_enable --ckpt.best_metric_key none"
    (tmp_path / "_actor").mkdir()
    job = Job("openrlhf", tmp_path, arguments)
    assert [span.step for span in job.named("train.step")] == [11, 12, 13]
    assert [span["rl.refit.version"] for span in job.named("refit.sync")] == ["10", "11", "12", "13"]
    assert min(span["model_step"] for span in job.rollouts()) == 10
    assert {(span.step - span["model_step"], span["rl.staleness"]) for span in job.rollouts()} == {(1, 0)}
    assert len(job.named("reward.remote")) == len(job.requests) == len(job.named("rollout"))
    assert {request["traceparent"] for request in job.requests} == {None}
