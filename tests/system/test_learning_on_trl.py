"""Real TRL that learns, and the same with each fault of learning planted."""

import json

import pytest

from support.common import ROOT, ends, name_of, python
from support.learning import CODES
from support.programs import environment_python

pytestmark = pytest.mark.timeout(600)

ENV = {"HF_HUB_OFFLINE": 1, "OTEL_RL_TRACE_MIN_FREE_MB": 0}


@pytest.fixture
def train(tmp_path, folder, cli):
    def train(fault, *flags):
        job = [environment_python("trl"), ROOT / "tests/jobs/trl_learning.py", fault]
        python("-m", "otel_rl_trace", "run", *flags, "--", *job, cwd=tmp_path, env=ENV)
        return [each for each in cli("report", folder, "--json")["diagnoses"] if each["severity"] != "info"]

    return train


def test_a_run_that_learns_has_its_figures_its_transcripts_and_no_finding(train, tmp_path, folder, cli):
    assert not CODES & {each["code"] for each in train("none", "--transcripts")}
    logs = json.loads((tmp_path / "logs.json").read_text())
    assert logs[-1]["reward"] > 1.5 * logs[0]["reward"]
    keys = {
        "loss": "loss",
        "grad_norm": "grad_norm",
        "entropy": "entropy",
        "clip_share": "clip_ratio/region_mean",
        "learning_rate": "learning_rate",
    }
    ours = {line["train_step"]: line["otel"]["attrs"] for line in ends(folder) if name_of(line) == "metrics"}
    assert ours == {log["step"]: {name: log[key] for name, key in keys.items()} for log in logs}
    kept = [
        json.loads(line)
        for file in folder.glob("transcripts/*.transcripts")
        for line in file.read_text().splitlines()
    ]
    best = next(each for each in kept if each["kept_as"] == "best")
    prompt, completion = cli("show", best["rollout"], folder, "--json")["transcript"]["messages"]
    assert prompt == {"role": "user", "text": "7 "} and "42" in completion["text"]


def test_a_verifier_that_swallows_an_error(train):
    text = train("verifier")[0]["text"]
    assert text.startswith("The reward function accuracy has been 0 for all 192 rollouts since step 9")
    assert "reward.accuracy swallows ValueError: signal only works in main thread" in text


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("loss", "not_finite", "The loss is NaN in step 9"),
        ("infinite", "not_finite", "brevity is infinite in step 9"),
        ("schedule", "updates_do_nothing", "learning rate has been 0 since step 9"),
        ("copies", "rollouts_copied", "since step 9"),
        ("sync", "sync_has_no_effect", "has grown"),
        ("jump", "logprob_gap_jumped", "at step 9"),
        ("sandbox", "errors_began", "still got the reward 0"),
        ("reward", "reward_collapsed", "at step 9"),
        ("entropy", "entropy_collapsed", "at step 9"),
        ("length", "length_collapsed", "at step 9"),
        ("truncation", "truncation_jumped", "at step 9"),
    ],
)
def test_each_other_fault(train, fault, code, words):
    first = train(fault)[0]
    assert first["code"] == code and words in first["text"], first["text"]
