"""The real RLlib of Ray 2.61, with no configuration, against its own metrics and callbacks."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import pytest

from support.common import ROOT, ancestry, ends, eventually, lines, name_of, python, records, tracing_on
from support.learning import CODES
from support.programs import environment_python

pytestmark = pytest.mark.timeout(900)

JOBS = ROOT / "tests" / "jobs"
ENV = {"OTEL_RL_TRACE_MIN_FREE_MB": "0", "OTEL_RL_TRACE_HEARTBEAT_INTERVAL_S": "0.5", "OMP_NUM_THREADS": "1"}
LOCAL = ("--runners=0", "--multi-agent", "--fail=step")
# On a busy machine one runner really is slower than another.
OF_THE_MACHINE = {"slow_refit_rank", "slow_worker"}
THOROUGH_JOBS = {"appo", "local"}


@dataclass
class Job:
    work: Path
    stuck: dict | None  # what `stuck` said while an env hung

    @property
    def folder(self):
        return self.work / "traces"

    @property
    def numbers(self):
        return json.loads((self.work / "numbers.json").read_text())

    @property
    def episodes(self):
        """As RLlib's callbacks saw them."""
        return [json.loads(line) for line in (self.work / "episodes.jsonl").read_text().splitlines()]

    def spans(self, name, step=None):
        found = [line for line in ends(self.folder) if name_of(line) == name]
        return [line for line in found if step in (None, line.get("train_step"))]

    def trained(self, step=None):
        done = [line for line in self.spans("rollout", step) if line["status"] != "failed"]
        return [line for line in done if "rl.validation" not in attrs(line)]


def attrs(line):
    return line["otel"].get("attrs", {})


def ask(command, folder):
    return json.loads(python("-m", "otel_rl_trace", command, folder, "--json").stdout)


def run(work, *flags, traced=True):
    command = [environment_python("rllib"), JOBS / "rllib_job.py", work, *flags]
    if traced:
        command = [sys.executable, "-m", "otel_rl_trace", "run", "--", *command]
    stuck = None
    with (
        (work / "log").open("w") as log,
        subprocess.Popen(command, env=os.environ | ENV, cwd=work, stdout=log, stderr=log) as driver,
    ):
        try:
            eventually(lambda: (work / "hanging").exists() or driver.poll() is not None, 600)
            if driver.poll() is None:
                stuck = stuck_on_the_hang(work)
            (work / "release").touch()
            assert driver.wait(240) == 0, (work / "log").read_text()[-8000:]
        finally:
            (work / "release").touch()
            driver.terminate()
    return Job(work, stuck)


def stuck_on_the_hang(work):
    eventually(lambda: stack_of_the_hang(work), 120)
    return ask("stuck", work / "traces")


def stack_of_the_hang(work):
    folder = work / "traces"
    hung = (work / "hanging").read_text()
    spans = {
        line["otel"]["span"]
        for line in lines(folder)
        if line["stage"].startswith("env.") and line["uid"] == hung
    }
    for seen in records(folder, "seen"):
        for stack, its_spans in seen["stacks"].items():
            if spans & set(its_spans):
                return next(each["frames"] for each in records(folder, "stack") if each["id"] == stack)
    return None


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    return run(tmp_path_factory.mktemp("ppo"), "--evaluate", "--hang=step")


@pytest.fixture(scope="module")
def appo(tmp_path_factory):
    return run(tmp_path_factory.mktemp("appo"), "--algorithm=appo", "--runners=1", "--no-stop")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return run(tmp_path_factory.mktemp("local"), *LOCAL)


@pytest.fixture(scope="module")
def impala(tmp_path_factory):
    return run(
        tmp_path_factory.mktemp("impala"), "--algorithm=impala", "--runners=1", "--learners=1", "--hang=reset"
    )


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return run(tmp_path_factory.mktemp("tune"), "--trials=2", "--runners=0", "--iterations=2")


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors") / "traces"
    env = tracing_on(folder, heartbeat_interval_s=0.1)
    done = python(JOBS / "rllib_vectors.py", folder, executable=environment_python("rllib"), env=env)
    assert "otel-rl-trace:" not in done.stderr
    return json.loads(done.stdout), ends(folder)


IMPALA = pytest.param("impala", marks=pytest.mark.thorough)
EVERY_JOB = ["ppo", "appo", "local", IMPALA, pytest.param("tuned", marks=pytest.mark.thorough)]


@pytest.fixture
def job(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("job", EVERY_JOB, indirect=True)
def test_every_hook_attaches_with_no_warning(job):
    log = (job.work / "log").read_text()
    assert "Attached to ray[rllib] 2.61" in log
    assert [line for line in log.splitlines() if "otel-rl-trace:" in line] == []


@pytest.mark.parametrize("job", EVERY_JOB, indirect=True)
def test_each_episode_is_one_rollout_with_its_return_length_and_runner(job):
    witnessed = {}
    for each in job.episodes:
        status = "completed" if each["terminated"] else "truncated"
        witnessed[each["id"]] = (each["return"], each["steps"], status, each["runner"], each["evaluation"])
    traced = {}
    for line in job.spans("rollout"):
        if line["status"] != "failed":
            assert line["uid"] not in traced
            facts = (attrs(line)["rl.reward"], attrs(line)["rllib.env_steps"], line["status"])
            traced[line["uid"]] = (*facts, line["worker_rank"], "rl.validation" in attrs(line))
    # Ray may end a runner between its callback and our line.
    assert traced.items() <= witnessed.items()
    assert len(witnessed) - len(traced) <= (job.work.name.startswith("appo"))
    assert any(each["chunks"] > 1 for each in job.episodes)


def test_the_env_is_the_task_and_a_time_limit_truncates(ppo, local):
    assert {line["task_name"] for line in ppo.spans("rollout")} == {"Walk"}
    assert {line["task_name"] for line in local.spans("rollout")} == {"TwoWalkers"}
    assert {line["status"] for line in ppo.spans("rollout")} == {"completed", "truncated"}


def test_each_step_has_the_episodes_and_env_steps_that_rllib_logs(ppo):
    iterations = ppo.numbers["iterations"]
    assert sorted(line["train_step"] for line in ppo.spans("train.step")) == [1, 2, 3]
    for logged in iterations:
        step = logged["iteration"]
        assert len(ppo.trained(step)) == logged["episodes"]
        samples = ppo.spans("env_runner.sample", step)
        remote = [attrs(line) for line in samples if attrs(line)["rl.worker.rank"]]
        assert sum(each["rllib.env_steps"] for each in remote) == logged["env_steps"]
        returns = {1: [], 2: []}
        for line in ppo.trained(step):
            returns[line["worker_rank"]].append(attrs(line)["rl.reward"])
        # RLlib takes the mean of its runners' means.
        assert mean(map(mean, returns.values())) == pytest.approx(logged["return_mean"])


@pytest.mark.parametrize(
    ("span", "timer"),
    [
        ("train.sample", "env_runner_sampling_timer"),
        ("train.update", "learner_update_timer"),
        ("train.send_weights", "synch_weights"),
    ],
)
def test_the_phases_are_within_rllibs_timers(ppo, span, timer):
    (line,) = ppo.spans(span, 1)  # later, the timers are moving averages
    theirs = ppo.numbers["iterations"][0]["timers"][timer]
    assert theirs - 0.25 <= line["elapsed_s"] <= theirs


def test_sampling_validation_and_checkpoints_are_in_their_steps(ppo):
    paths = Counter(map(tuple, ancestry(ppo.folder, "env_runner.sample")))
    assert paths == {
        ("train.step", "train.sample", "env_runner.sample"): 6,
        ("train.step", "validation", "env_runner.sample"): 1,
    }
    for name, step in (("validation", 2), ("checkpoint", 3)):
        assert [(line["train_step"], attrs(line)["rl.role"]) for line in ppo.spans(name)] == [(step, name)]
    validated = [line["train_step"] for line in ppo.spans("rollout") if "rl.validation" in attrs(line)]
    assert validated == [2] * int(ppo.numbers["iterations"][1]["evaluation_episodes"])


def test_ppo_samples_with_the_latest_weights(ppo):
    versions = {
        (line["train_step"], line["model_step"], attrs(line)["rl.staleness"]) for line in ppo.trained()
    }
    assert versions == {(1, 0, 0), (2, 1, 0), (3, 2, 0)}


def test_the_pause_between_two_samples_is_not_in_an_episodes_length(ppo):
    crossing = [line for line in ppo.trained(2) if attrs(line)["rllib.first_version"] == 0]
    assert crossing
    for line in crossing:
        assert attrs(line)["rllib.paused_s"] >= ppo.spans("train.update", 1)[0]["elapsed_s"]
        samples = [each for each in ppo.spans("env_runner.sample") if each["train_step"] <= 2]
        own = [each for each in samples if attrs(each)["rl.worker.rank"] == line["worker_rank"]]
        assert line["elapsed_s"] < sum(each["elapsed_s"] for each in own)


def test_each_runner_has_a_cycle_in_each_refit(ppo):
    cycles = Counter()
    for line in ppo.spans("refit.cycle"):
        cycles[tuple(attrs(line)[f"rl.refit.{key}"] for key in ("backend", "version", "rank"))] += 1
    expected = [("rllib", str(version), rank) for version in range(4) for rank in (1, 2)]
    assert cycles == Counter([*expected, ("rllib.evaluation", "2", 0)])
    assert len(ppo.spans("refit.installation")) == len(expected) + 1


@pytest.mark.parametrize(
    ("job", "stage"),
    [("ppo", "env.step"), pytest.param("impala", "env.reset", marks=pytest.mark.thorough)],
    indirect=["job"],
)
def test_stuck_finds_the_very_episode_that_hangs_and_its_runner(job, stage):
    hung = (job.work / "hanging").read_text()
    of_rollouts = [each for each in job.stuck["stuck"] if each["rollout"]]
    assert [(each["rollout"], each["stage"], each["process_rank"]) for each in of_rollouts] == [
        (f"Walk:{hung}", stage, 1)
    ]
    (late,) = [line for line in job.spans(stage) if line["uid"] == hung]
    assert attrs(late)["rllib.env_index"] == 1
    assert "wait" in [frame["function"] for frame in stack_of_the_hang(job.work)]
    assert attrs(late)["rl.usual_s"] <= attrs(late)["rl.longest_s"] < late["elapsed_s"]


def test_a_late_call_does_not_make_the_runners_episodes_slow(ppo):
    late = max(ppo.spans("env.step"), key=lambda line: line["elapsed_s"])
    (hung,) = [line for line in ppo.spans("rollout") if line["uid"] == late["uid"]]
    assert hung["elapsed_s"] < late["elapsed_s"] <= attrs(hung)["rllib.paused_s"] + 0.05


@pytest.mark.parametrize("job", ["appo", pytest.param("tuned", marks=pytest.mark.thorough)], indirect=True)
def test_a_healthy_run_has_no_warning_and_no_rollout_left_open(job):
    report = ask("report", job.folder)
    assert {each["code"] for each in report["diagnoses"] if each["severity"] == "warning"} <= OF_THE_MACHINE
    assert report["totals"]["completed"] == len(job.spans("rollout"))
    assert [each for each in ask("stuck", job.folder)["stuck"] if each["rollout"]] == []


@pytest.mark.parametrize("job", ["appo", IMPALA], indirect=True)
def test_an_asynchronous_learner_says_how_stale_each_episode_was(job):
    version_of = {line["uid"]: line["model_step"] for line in job.trained()}
    consumed = job.spans("consumed")
    assert consumed and len({line["uid"] for line in consumed}) == len(consumed)
    updates = job.spans("learner.update")
    newest = max(attrs(line)["rl.model_step"] for line in updates) + 2
    for line in consumed:
        assert line["model_step"] == version_of[line["uid"]]
        assert 0 < attrs(line)["rl.staleness"] <= newest - line["model_step"]
    loaded = {int(attrs(line)["rl.refit.version"]) for line in job.spans("refit.cycle")}
    assert {0} < set(version_of.values()) <= loaded


def test_each_update_of_an_asynchronous_learner_is_recorded(appo):
    versions = sorted(attrs(line)["rl.model_step"] for line in appo.spans("learner.update"))
    assert versions == list(range(len(versions)))
    assert len(versions) >= appo.numbers["iterations"][-1]["learners"]["default_policy"]["weights_seq_no"] > 0


def test_an_env_that_raises_fails_its_episode_alone(local):
    (failed,) = [line for line in local.spans("rollout") if line["status"] == "failed"]
    assert failed["uid"] == (local.work / "failed").read_text()
    assert failed["error_msg"] == "ValueError: the simulator fell over"


@pytest.mark.thorough
def test_the_weights_and_returns_are_the_same_untraced(local, tmp_path):
    plain = run(tmp_path, *LOCAL, traced=False)
    assert not plain.folder.exists()
    assert plain.numbers["weights"] == local.numbers["weights"]
    assert [each["return"] for each in plain.episodes] == [each["return"] for each in local.episodes]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["sync", "async", "vector_entry_point"])
def test_the_faulty_env_is_found_in_each_kind_of_vector(vectors, kind):
    running, spans = vectors
    for fault, episodes in running[kind].items():
        stage = {"hang in step": "env.step.end", "hang in reset": "env.reset.end"}.get(fault, "rollout.error")
        named = [line["uid"] for line in spans if line["stage"] == stage and line.get("uid") in episodes]
        # Envs that step as one cannot be told apart.
        assert named == (episodes if kind == "vector_entry_point" else episodes[1:2]), fault


@pytest.mark.thorough
def test_remote_learners_have_their_own_spans(impala):
    assert ["train.step", "train.update", "learner.receive"] in ancestry(impala.folder, "learner.receive")
    (learner,) = {line["otel"]["writer"] for line in impala.spans("learner.update")}
    assert learner != impala.spans("train.step")[0]["otel"]["writer"]


@pytest.mark.thorough
def test_each_trial_has_its_own_steps_episodes_and_checkpoint(tuned):
    def by_trial(found):
        return Counter((line["otel"]["trial"], line["train_step"]) for line in found)

    assert by_trial(tuned.spans("train.step")) == {(trial, n): 1 for trial in tuned.numbers for n in (1, 2)}
    first_refits = [line for line in tuned.spans("refit.cycle") if attrs(line)["rl.refit.version"] == "0"]
    assert len({line["otel"]["trace"] for line in first_refits}) == 2
    assert by_trial(tuned.spans("checkpoint")) == {(trial, 2): 1 for trial in tuned.numbers}
    assert by_trial(tuned.trained(2)) == {
        (trial, 2): each["episodes"] for trial, each in tuned.numbers.items()
    }


def test_the_figures_of_each_step_are_those_that_rllib_logs(ppo):
    for logged in ppo.numbers["iterations"]:
        (ours,) = map(attrs, ppo.spans("metrics", logged["iteration"]))
        assert [ours[name] for name in ("loss", "entropy", "kl")] == pytest.approx(
            list(logged["learner"].values())
        )


@pytest.mark.thorough
def test_a_run_that_learns_is_not_said_to_have_stopped(tmp_path):
    job = run(tmp_path, "--runners=0", "--iterations=30", "--lr=0.03")
    returns = [each["return_mean"] for each in job.numbers["iterations"]]
    assert returns[-1] > returns[0] + 0.5
    assert [each["text"] for each in ask("report", job.folder)["diagnoses"] if each["code"] in CODES] == []
