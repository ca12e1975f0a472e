"""The real GRPOTrainer of TRL 1.20 gives the same results traced and untraced."""

import json
from collections import Counter

import pytest

from support.common import ROOT, ends, lines, name_of, python
from support.programs import environment_python

pytestmark = pytest.mark.timeout(400)

JOB = ROOT / "tests" / "jobs" / "trl_job.py"
TRAINER = "trl.trainer.grpo_trainer:GRPOTrainer"
FUNCTIONS = f"""
[[function]]
name = "{TRAINER}.training_step"
kind = "step"
train_step = "self.state.global_step"

[[function]]
name = "{TRAINER}._generate_single_turn"
stage = "generate"
"""
NAMED = "trl_task:run_code=tool,trl_task:verify=verify,trl_task:simplify=simplify"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work, trl = tmp_path_factory.mktemp("trl"), environment_python("trl")
    (work / "functions.toml").write_text(FUNCTIONS)
    options = {"cwd": work, "env": {"HF_HUB_OFFLINE": 1, "OTEL_RL_TRACE_MIN_FREE_MB": 0}}
    python(JOB, "untraced.json", executable=trl, **options)
    run = ["-m", "otel_rl_trace", "run", "--functions-file", "functions.toml", "--functions", NAMED]
    done = python(*run, "--", trl, JOB, "traced.json", **options)
    assert "otel-rl-trace:" not in done.stderr
    return work


def observed(work, name):
    return json.loads((work / f"{name}.json").read_text())


def test_losses_weights_rewards_tool_output_and_random_states_are_the_same(work):
    untraced = observed(work, "untraced")
    assert observed(work, "traced") == untraced
    assert untraced["weights"] != untraced["first_weights"] and len(untraced["steps"]) == 3
    assert set(untraced["verdicts"]) == {"right", "wrong", "out of time"}
    assert {tuple(output) for output in untraced["tool_outputs"]} == {("42\n", "")}


def test_the_trace_has_each_step_tool_call_and_verdict_and_no_open_span(work, cli):
    folder, job = work / "traces", observed(work, "traced")
    assert [step["step"] for step in cli("steps", folder, "--json")["steps"]] == [0, 1, 2]
    spans = Counter(name_of(line) for line in ends(folder))
    assert (spans["tool"], spans["verify"]) == (len(job["tool_outputs"]), len(job["verdicts"]))
    assert spans["generate"] >= 3 and spans["simplify"] > spans["verify"]
    started = {line["otel"]["span"] for line in lines(folder, "rl_trace_") if line["otel"]["kind"] == "start"}
    assert started == {line["otel"]["span"] for line in ends(folder)}
