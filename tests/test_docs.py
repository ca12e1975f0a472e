"""The manual keeps up with the code."""

import re
import runpy

import pytest

from support.common import ROOT

REFERENCE = ROOT / "docs" / "reference"


@pytest.fixture(scope="module")
def generator():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(REFERENCE)
        return runpy.run_path(str(REFERENCE / "generate.py"))


def test_the_reference_is_up_to_date(generator):
    outdated = [name for name, text in generator["pages"]().items() if (REFERENCE / name).read_text() != text]
    assert outdated == [], "run `make docs`"


def test_every_diagnosis_code_is_explained():
    """tests/analysis checks the codes that its tests get, and their examples. This finds the rest."""
    folders = [ROOT / "otel_rl_trace/analysis/diagnoses", ROOT / "otel_rl_trace/watch"]
    source = "".join(file.read_text() for folder in folders for file in folder.rglob("*.py"))
    codes = set(re.findall(r'(?:code(?:, [\w.]+)? ?= ?|declare\(\s*|finding\(\s*model,\s*)"(\w+)"', source))
    headings = set(re.findall(r"^### `(\w+)`$", (REFERENCE / "diagnoses.md").read_text(), re.MULTILINE))
    assert len(codes) > 70 and codes == headings


def test_every_flag_in_an_example_exists():
    commands = (REFERENCE / "commands.md").read_text().split("\n## ")
    flags = {section.split()[0]: re.findall(r"`(-[\w-]+)`", section) for section in commands[1:]}
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for command, rest in re.findall(r"^(?:\$ )?otel-rl-trace (\w+)(.*)", page.read_text(), re.MULTILINE):
            used = re.findall(r"[ \[](--?[a-z][\w-]*)", re.split(r" -- | \| |#|'|\"", rest)[0])
            assert set(used) <= set(flags[command]), f"{page.name}: {command}{rest}"
