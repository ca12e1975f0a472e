"""Runs a framework's job in tests/jobs, and holds its trace against the framework's own numbers.

A job writes `logged.jsonl` (what the framework gave its tracker), `generated.jsonl` (what the stand-in
engine made) and `requests.json` (what the stand-in server was sent).
"""

import json
import os
import re
import subprocess
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import mean

import pytest

from support.common import ROOT, ends, lines, name_of
from support.programs import environment_python

USUAL_ROLES = {
    "train.step": None,
    "train.wait_for_rollouts": None,
    "train.advantage": "training",
    "train.update": "training",
    "validation": "validation",
    "checkpoint": "checkpoint",
    "rollout": None,
    "generate": "generation",
    "refit.sync": "weight_sync",
    "refit.cycle": "weight_sync",
    "refit.wire_transfer": "weight_sync",
}
PAUSING = {"refit.pause": "weight_sync", "refit.resume": "weight_sync"}


@dataclass
class Span:
    name: str
    line: dict

    def __getitem__(self, key):
        """A key of its end line, or an attribute."""
        otel = self.line["otel"]
        return (otel.get("attrs", {}) | otel | self.line).get(key)

    @property
    def step(self):
        return self.line.get("train_step", self.line["otel"].get("train_step"))

    def holds(self, other):
        return self._start() - 0.01 <= other._start() and other["timestamp_s"] <= self["timestamp_s"] + 0.01

    def _start(self):
        return self["timestamp_s"] - self["elapsed_s"]


class Job:
    """One finished run, by default under `otel-rl-trace run`."""

    def __init__(self, framework, work, arguments="", is_traced=True):
        self.work = work
        self.folder = work / "traces"
        executable = environment_python(framework)
        command = [executable, ROOT / "tests" / "jobs" / f"{framework}_job.py", *arguments.split()]
        if is_traced:
            command = [executable, "-m", "otel_rl_trace", "run", "--output-dir", self.folder, "--", *command]
        env = os.environ | {"HF_HUB_OFFLINE": "1", "OTEL_RL_TRACE_MIN_FREE_MB": "0"}
        log = work / "log"
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=work, env=env, stdout=output, stderr=output)
        try:
            process.wait()
        finally:  # after pytest's time limit too. `run` passes this signal on, as it could not a kill
            process.terminate()
        self.output = log.read_text()
        assert process.returncode == 0, self.output[-8000:]
        self.generated = self._read("generated.jsonl")
        self.requests = json.loads((work / "requests.json").read_text())
        self.logged = defaultdict(dict)
        for row in self._read("logged.jsonl"):
            self.logged[row.pop("step")] |= row

    @cached_property
    def spans(self):
        return [Span(name_of(line), line) for line in ends(self.folder)]

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def rollouts(self, is_validation=False):
        return [span for span in self.named("rollout") if bool(span["rl.validation"]) == is_validation]

    def trained_in(self, step):
        """The rollouts of a step's batch. An asynchronous trainer says which it has taken."""
        if consumed := self.named("consumed"):
            taken = {event["uid"] for event in consumed if event.step == step}
            return [span for span in self.rollouts() if span["uid"] in taken]
        filtered = {event["uid"] for event in self.named("filtered")}
        return [span for span in self.rollouts() if span.step == step and span["uid"] not in filtered]

    def results(self):
        """All that the framework logged, but for its timings."""
        return {
            (step, name): value
            for step, row in self.logged.items()
            for name, value in row.items()
            if not any(word in name for word in ("tim", "per_second"))
        }

    def _read(self, name):
        return [json.loads(line) for line in (self.work / name).read_text().splitlines()]


class EveryRun:
    """What holds for any healthy run. A subclass says what to run, and what to expect."""

    framework: str
    arguments = ""
    steps = (1, 2, 3)
    versions = (1, 2, 3)
    ranks = (0,)
    reward: str  # the name under which the framework logs a step's mean reward
    figures: dict  # from our name for each of a step's figures to the framework's
    timers: dict  # from the name of a span to that of the framework's timer
    roles: dict  # from the name of every span to its role

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, tmp_path_factory):
        return Job(cls.framework, tmp_path_factory.mktemp(cls.framework), cls.arguments)

    def test_the_steps_are_those_that_it_logged(self, job):
        logged = [step for step, row in job.logged.items() if self.reward in row]
        assert [span.step for span in job.named("train.step")] == logged == list(self.steps)

    def test_the_figures_of_each_step_are_those_that_it_logged(self, job):
        ours = {span.step: {name: span[name] for name in self.figures} for span in job.named("metrics")}
        assert ours == {
            step: pytest.approx({name: job.logged[step][key] for name, key in self.figures.items()})
            for step in self.steps
        }

    def test_each_span_has_its_name_and_role(self, job):
        found = {span.name: span["rl.role"] for span in job.spans if span["kind"] == "end"}
        assert found == self.roles

    def test_a_steps_rollouts_are_whole_groups_with_the_mean_reward_that_it_logged(self, job):
        for step in self.steps:
            rollouts = job.trained_in(step)
            assert list(Counter(span["group"] for span in rollouts).values()) == [4, 4]
            assert mean(span["rl.reward"] for span in rollouts) == pytest.approx(
                job.logged[step][self.reward]
            )

    def test_each_rollout_has_one_root_that_says_what_it_is(self, job):
        rollouts = [span for span in job.named("rollout") if span["outcome"] == "ok"]
        assert len({span["uid"] for span in rollouts}) == len(rollouts)
        assert {span["parent"] for span in rollouts} == {None}
        assert {span["task_name"] for span in rollouts} == {"even", "odd"}
        assert {span["status"] for span in rollouts} == {"completed", "truncated"}
        assert None not in {span[key] for span in rollouts for key in ("model_step", "rl.staleness")}

    def test_the_tokens_are_those_that_the_engine_took_and_made(self, job):
        requests = [span for span in job.named("generate") if span["outcome"] == "ok"]
        ours = Counter(
            (span["gen_ai.usage.input_tokens"], span["gen_ai.usage.output_tokens"]) for span in requests
        )
        theirs = Counter((len(row["prompt"]), len(row["tokens"])) for row in job.generated)
        assert ours <= theirs
        assert theirs.total() <= len(job.named("generate"))

    def test_the_phases_take_as_long_as_its_timers_say(self, job):
        for name, timer in self.timers.items():
            for step in self.steps:
                (span,) = [span for span in job.named(name) if span.step == step]
                assert span["elapsed_s"] == pytest.approx(job.logged[step][timer], rel=0.2, abs=0.3)

    def test_a_step_holds_its_phases_and_its_weight_sync(self, job):
        steps = {span.step: span for span in job.named("train.step")}
        for span in job.spans:
            if span.name.startswith(("train.", "refit.", "checkpoint")) and span.step in steps:
                assert steps[span.step].holds(span), span.name

    def test_each_rank_has_a_cycle_in_each_refit(self, job):
        cycles = job.named("refit.cycle")
        found = sorted((int(span["rl.refit.version"]), span["rl.refit.rank"]) for span in cycles)
        assert found == [(version, rank) for version in self.versions for rank in self.ranks]
        assert {span["trace"] for span in cycles} == {span["trace"] for span in job.named("refit.sync")}

    def test_validation_is_kept_apart_from_training(self, job):
        phases = job.named("validation")
        rollouts = job.rollouts(is_validation=True)
        assert Counter(span["group"] for span in rollouts).most_common(1)[0][1] == 2
        assert not {span["group"] for span in rollouts} & {span["group"] for span in job.rollouts()}
        for phase in phases:
            assert sum(phase.holds(span) for span in rollouts) == 4
        assert len(rollouts) == 4 * len(phases)

    def test_nothing_is_left_open_or_warned_of(self, job, cli):
        every = lines(job.folder) + lines(job.folder, "rl_trace_")
        kinds = Counter(line["otel"]["kind"] for line in every)
        assert kinds["start"] == kinds["end"]
        assert re.search(r"Attached to (openrlhf|skyrl|areal) \d", job.output)
        assert re.findall(r"otel-rl-trace: .*", job.output) == []
        for command in ("report", "steps", "refit", "stuck"):
            findings = cli(command, job.folder, "--json")["diagnoses"]
            assert [each["text"] for each in findings if each["severity"] != "info"] == []


def traces_sent_to(job, path):
    """The trace ids in the `traceparent` of the requests for one route. None stands for no header."""
    headers = [request["traceparent"] for request in job.requests if request["path"] == path]
    return Counter(header and header.split("-")[1] for header in headers)


def traces_of(job, name):
    return Counter(span["trace"] for span in job.named(name))
