"""The oldest TRL that we declare, held to the checks of test_trl.py."""

import pytest
import test_trl as newest

from support.common import ends, lines, name_of
from support.programs import environment_python

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module", params=["with_tools", pytest.param("rloo", marks=pytest.mark.thorough)])
def job(request, tmp_path_factory):
    return newest.traced(tmp_path_factory.mktemp("trl"), request.param, [environment_python("trl-1.4")])


def test_steps_rewards_and_tokens_are_those_that_trl_logs(job, cli):
    newest.test_steps_rewards_and_tokens_are_those_that_trl_logs(job, cli)


def test_every_row_attaches_and_nothing_is_left_open(job):
    assert "otel-rl-trace:" not in job.stderr and "Attached to trl 1.4.0" in job.stderr
    every = lines(job.folder) + lines(job.folder, "rl_trace_")
    started = {line["otel"]["span"] for line in every if line["otel"]["kind"] == "start"}
    assert started == {line["otel"]["span"] for line in ends(job.folder) if name_of(line) != "metrics"}


@pytest.mark.parametrize("job", ["with_tools"], indirect=True)
def test_each_tool_call_is_in_its_own_rollout(job):
    newest.test_each_tool_call_is_in_its_own_rollout_which_then_generates_again(job)
