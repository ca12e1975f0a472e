"""The incident suite's jobs that ask `stuck`: the quick ones in CI, and the rest on request."""

import sys

import pytest

from support.common import ROOT
from support.programs import environment_python

sys.path.append(str(ROOT))
from benchmarks.incidents.incident import all_incidents
from benchmarks.incidents.runner import run, run_all

SEED = 1
OF_STUCK = [incident for incident in all_incidents() if incident.command == "stuck"]
QUICK = [incident for incident in OF_STUCK if incident.quick]


@pytest.fixture(scope="module")
def quick_outcomes(tmp_path_factory):
    outcomes = run_all(QUICK, [SEED], tmp_path_factory.mktemp("incidents"), at_once=5)
    return {outcome.incident: outcome for outcome in outcomes}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("incident", QUICK, ids=lambda incident: incident.name)
def test_a_quick_incident_gets_the_right_answer(quick_outcomes, incident):
    assert quick_outcomes[incident].problem is None


@pytest.mark.thorough
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "incident", [each for each in OF_STUCK if not each.quick], ids=lambda each: each.name
)
def test_any_other_incident_gets_the_right_answer(incident, tmp_path):
    if incident.environment is not None:
        environment_python(incident.environment)
    assert run(incident, SEED, tmp_path).problem is None
