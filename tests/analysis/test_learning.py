"""A run that has stopped learning: each fault alone and beside an unrelated one, and runs that are sound."""

import math
import re

import pytest

from support.learning import CODES, Learning, healthy
from support.watching import watching

pytestmark = pytest.mark.slow

TWO_TASKS = {"math": lambda done: 0.5, "code": lambda done: 0.6}
FORMAT = {"format": lambda lot, done: lot.random()}


def since(step, when=lambda each: True, **changes):
    def spoil(each):
        if each.step >= step and when(each):
            for name, value in changes.items():
                value = value(each) if callable(value) else value
                (each.scores if name in each.scores else vars(each))[name] = value

    return spoil


def figure(name, value):
    return lambda step, figures: figures.update({name: value(step, figures[name])})


FAULTS = {
    "loss": (
        Learning(spoil_figures=figure("loss", lambda step, usual: "nan" if step >= 17 else usual)),
        "not_finite",
        "The loss is NaN in step 17, and in 2 later steps.",
    ),
    "gradient": (
        Learning(spoil_figures=figure("grad_norm", lambda step, usual: "inf" if step >= 15 else usual)),
        "not_finite",
        "The gradient norm is infinite in step 15, and in 4 later steps.",
    ),
    "one reward": (
        Learning(
            tasks=TWO_TASKS, extra=FORMAT, spoil=since(19, lambda each: each.task == "code", format=math.nan)
        ),
        "not_finite",
        'The reward function format is NaN in the task "code" in step 19.',
    ),
    "verifier": (
        Learning(spoil=since(12, accuracy=0, judging_s=0.001)),
        "reward_constant",
        "for all 256 rollouts since step 12, after a mean of 0.",
    ),
    "verifier beside truncation": (
        Learning(limit=200, spoil=since(0, accuracy=0)),
        "reward_constant",
        "The reward has been 0 for every one of 640 rollouts",
    ),
    "one function in one task": (
        Learning(
            groups=16,
            tasks=TWO_TASKS,
            extra=FORMAT,
            spoil=since(10, lambda each: each.task == "code", accuracy=0),
        ),
        "reward_constant",
        'The reward function accuracy in the task "code" has been 0',
    ),
    "everything passes": (
        Learning(tasks={"math": lambda done: 0.4}, spoil=since(10, accuracy=1)),
        "reward_constant",
        "The reward has been 1 for all 320 rollouts since step 10",
    ),
    "one worker": (
        Learning(workers=4, spoil=since(8, lambda each: each.worker == 2, accuracy=0)),
        "reward_constant",
        "Every reward from Worker (node1, pid 1002) has been 0 since step",
    ),
    "sandbox": (
        Learning(
            spoil=since(0, lambda each: each.tokens % 5 == 0, accuracy=0, error="ConnectionError: refused")
        ),
        "failures_rewarded",
        "Failures of sandbox",
    ),
    "seed": (
        Learning(
            spoil=since(9, tokens=lambda each: 100 + each.group % 97, accuracy=lambda each: each.group % 2)
        ),
        "rollouts_copied",
        "since step 9: in 88 groups",
    ),
    "old weights": (
        Learning(tasks={"math": lambda done: 0.3}, gap=lambda done: 0.01 + done / 2),
        "sync_has_no_effect",
        "The reward has not risen",
    ),
    "another policy": (Learning(gap=lambda done: 0.6), "logprob_gap_large", "do not run the same policy"),
    "schedule": (
        Learning(spoil_figures=figure("learning_rate", lambda step, usual: usual * (step < 9))),
        "updates_do_nothing",
        "The learning rate has been 0 since step 9, so the last 11 steps taught nothing.",
    ),
    "importance": (
        Learning(spoil_figures=figure("importance_ratio", lambda step, usual: 0.001)),
        "updates_do_nothing",
        "scales the gradient, has been 0.001 since step 0",
    ),
    "mask": (
        Learning(spoil_figures=figure("grad_norm", lambda step, usual: 0)),
        "updates_do_nothing",
        "The gradient norm has been 0",
    ),
    "end token": (
        Learning(spoil=since(0, is_truncated=True)),
        "false_truncation",
        "100% of the rollouts count as",
    ),
    "wrong weights": (
        Learning(gap=lambda done: 0.01 if done < 0.5 else 0.4),
        "logprob_gap_jumped",
        "at step 10",
    ),
    "reward": (
        Learning(tasks={"math": lambda done: 0.3 + done if done < 0.6 else 0.04}),
        "reward_collapsed",
        "at step 12",
    ),
    "entropy": (
        Learning(tasks={"math": lambda done: 0.3}, entropy=lambda done: 1 if done < 0.5 else 0.02),
        "entropy_collapsed",
        "at step 10",
    ),
    "length": (
        Learning(tasks={"math": lambda done: 0.3}, length=lambda done: 300 if done < 0.5 else 6),
        "length_collapsed",
        "at step 10",
    ),
    "truncation": (
        Learning(length=lambda done: 300 if done < 0.5 else 1900),
        "truncation_jumped",
        "at step 10",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_the_one_finding_of_its_kind_and_comes_first(folder, name):
    shape, code, words = FAULTS[name]
    found = shape.findings(folder)
    assert [each["code"] for each in found if each["code"] in CODES] == [code] == [found[0]["code"]]
    assert words in found[0]["text"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", FAULTS)
def test_beside_checkpoints_that_fail(folder, name):
    shape, code, _ = FAULTS[name]
    script = shape.write(folder)
    for step in range(20):
        failure = {"error": "OSError: No space left on device"} if step > 3 else {}
        script.processes[-1].span(
            "checkpoint", 10 * step + 9, 10 * step + 9.1, step=step, subject="step", key=step, **failure
        )
    with script.open() as run:
        codes = {each["code"] for each in run.report()["diagnoses"] if each["severity"] != "info"}
    assert {code, "errors_began"} <= codes


def test_it_says_what_else_changed_at_that_step(folder):
    (found, *_) = FAULTS["verifier"][0].findings(folder)
    assert found["text"].endswith("At that step, reward became 100x as fast, from 100 ms.")


def test_a_flat_reward_is_no_finding_and_is_shown(folder):
    with Learning(spoil=since(0, accuracy=lambda each: each.tokens % 2)).write(folder).open() as run:
        assert re.fullmatch(
            r"the reward \(0.[45]\d* at first and 0.[45]\d* lately\)", run.report()["checked"][-1]
        )


def test_an_error_that_the_models_own_code_raises_is_a_fair_zero(folder):
    spoil = since(0, lambda each: each.tokens % 5 == 0, accuracy=0, error="NameError: x")
    assert not CODES & {each["code"] for each in Learning(spoil=spoil).findings(folder)}


def test_one_count_of_tokens_for_a_whole_group_shows_no_copies(folder):
    script = Learning(steps=0).write(folder)
    for uid in range(160):
        group = uid // 4
        own = {"uid": uid, "group": group, "step": group // 4, "call": group + 1}
        script.processes[0].span(
            "generate", group, group + 1, attrs={"gen_ai.usage.output_tokens": 900 + group}, **own
        )
    with script.open() as run:
        assert not CODES & {each["code"] for each in run.report()["diagnoses"]}


@pytest.mark.parametrize("seed", range(12))
def test_ordinary_learning_is_left_alone(folder, seed):
    assert [each["text"] for each in healthy(seed)[1].findings(folder) if each["code"] in CODES] == []


def test_watch_alerts_on_it(folder):
    with watching(FAULTS["verifier"][0].write(folder).write()) as watcher:
        watcher.look(is_last=True)
    assert "reward_constant" in [each["code"] for each in watcher.shown]
