"""Each table against the oldest and the newest version that it declares. The other files run their jobs."""

import json

import pytest
from packaging.specifiers import SpecifierSet

from support.common import python, tracing_on
from support.programs import environment_python

pytestmark = pytest.mark.timeout(600)

# The environments of the frameworks' tests, oldest first.
ENVIRONMENTS = {
    "areal": ["areal"],
    "openrlhf": ["openrlhf"],
    "ray[rllib]": ["rllib"],
    "skyrl": ["skyrl"],
    "trl": ["trl-1.4", "trl"],
    "verl": ["verl-0.8", "verl"],
}
BY_HAND = {"areal": "2.0.0"}  # newer than any on PyPI


def doctor(executable, folder, *flags):
    command = ["-m", "otel_rl_trace", "doctor", "--local", "--json", *flags]
    return json.loads(python(*command, executable=executable, env=tracing_on(folder), check=False).stdout)


@pytest.mark.parametrize("framework", ENVIRONMENTS)
def test_the_declared_range_ends_at_the_versions_that_the_tests_run(framework, folder):
    found = [
        row
        for name in ENVIRONMENTS[framework]
        for row in doctor(environment_python(name), folder)["frameworks"]
        if row["framework"] == framework
    ]
    oldest, newest = found[0]["version"], found[-1]["version"]
    newest = BY_HAND.get(framework, newest)
    tested = f"=={oldest}" if oldest == newest else f">={oldest},<={newest}"
    assert SpecifierSet(found[0]["written_for"]) == SpecifierSet(tested)


@pytest.mark.parametrize(
    "name",
    [
        "trl-1.4",
        *(pytest.param(name, marks=pytest.mark.thorough) for name in ("trl", "rllib", "verl-0.8", "verl")),
    ],
)
def test_doctor_finds_that_every_row_matches(name, folder):
    """These can be imported with no stand-in."""
    checkup = doctor(environment_python(name), folder, "--framework", name.partition("-")[0])
    assert len(checkup["functions"]) > 15
    assert [row for row in checkup["functions"] if row["state"] != "matches"] == []
    assert checkup["problems"] == []


@pytest.mark.thorough
def test_doctor_names_the_rows_that_an_older_verl_lacks(folder):
    rows = doctor(environment_python("verl-0.7"), folder, "--framework", "verl")["functions"]
    assert sorted(row["name"].rpartition(".")[2] for row in rows if row["state"] != "matches") == [
        *("_compute_score", "abort_replicas", "generate", "release_kv_cache_replicas"),
        *("resume_generation_replicas", "resume_kv_cache_replicas"),
    ]
