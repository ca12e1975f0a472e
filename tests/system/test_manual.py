"""The commands in the tutorial and the how-to pages run, and print what the pages show."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.common import ROOT
from support.programs import environment_python

pytestmark = pytest.mark.timeout(600)

THOROUGH_JOBS = {"slow"}
EXIT_CODES = {
    "--fail-after 15 -- python trl_tutorial.py": 86,
    "faulty_job.py crash": 1,
    "faulty_job.py leak": 128 + signal.SIGKILL,
    "faulty_job.py gpu": 1,
}


def sessions(page):
    """Each command of the page's console blocks, with the pieces of output that it shows."""
    for block in re.findall(r"```console\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        for session in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, output = session.partition("\n")
            yield command, output.split("...\n")


def constant(text):
    """Without what differs between runs and machines: figures, their units, ids, paths and hosts."""
    text = re.sub(r"^otel-rl-trace: ", "", text, flags=re.MULTILINE)  # on each line, wherever it is wrapped
    return re.sub(r"\S+,\s+pid|\S*(\d|/|\.py)\S*(\s+(us|ms|s|min|kB|MB)\b)?", "", text)


def words(text):
    return " ".join(re.findall(r"[A-Za-z_]+", text))


def exit_code(command):
    return next((code for ending, code in EXIT_CODES.items() if command.endswith(ending)), 0)


def run(command, shown, folder, python=sys.executable):
    env = {
        "PATH": f"{Path(python).parent}:{os.environ['PATH']}",
        "MODEL": str(ROOT / ".tools" / "smollm"),
        "HF_HUB_OFFLINE": "1",
        "TQDM_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "OTEL_RL_TRACE_MIN_FREE_MB": "0",
    }
    done = subprocess.run(
        f"{command} 2>&1", shell=True, cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == exit_code(command), done.stdout
    printed = words(constant(done.stdout))
    lines = [line for piece in shown for line in constant(piece).splitlines()]
    assert [line for line in lines if words(line) not in printed] == [], done.stdout
    return done.stdout


def test_the_tutorial_and_the_readmes_excerpt_of_it(tmp_path):
    shutil.copy(ROOT / "examples" / "trl_tutorial.py", tmp_path)
    python = environment_python("trl")
    first, *others = [run(*session, tmp_path, python) for session in sessions("docs/tutorial.md")]
    assert "trl_tutorial.py:21" in first and "20 completed" in others[-1]
    ((_, shown),) = sessions("README.md")
    assert set("".join(shown).splitlines()) <= set((ROOT / "docs/tutorial.md").read_text().splitlines())


def test_the_page_on_hangs(faulty, cli, tmp_path):
    shutil.copytree(faulty("hang"), tmp_path / "traces")
    culprit = cli("report", tmp_path / "traces", "--json")["diagnoses"][0]["culprits"][0]["rollout"]
    for command, shown in sessions("docs/hung.md"):
        run(re.sub(r"next-token:\d+", culprit, command), shown, tmp_path)


@pytest.mark.parametrize("page", ["crashed", "slow", "learning", "memory"])
def test_the_pages_that_use_the_toy_job(page, tmp_path):
    shutil.copy(ROOT / "examples" / "faulty_job.py", tmp_path)
    printed = [run(*session, tmp_path) for session in sessions(f"docs/{page}.md")]
    places = re.findall(r"faulty_job\.py:\d+", (ROOT / "docs" / f"{page}.md").read_text())
    assert printed and [place for place in places if place not in "".join(printed)] == []


def test_compacting(faulty, tmp_path):
    shutil.copytree(faulty("hang"), tmp_path / "traces")
    ((command, shown),) = sessions("docs/archive.md")
    assert "Compacted" in run(command, shown, tmp_path)
