"""Functions of the script being run, and named functions that have no sample."""

import os
import sys
import textwrap

import pytest

from otel_rl_trace.cli import progress
from support.common import ancestry, ends, name_of, python, tracing_on

pytestmark = pytest.mark.slow

SCRIPT = """
import sys

try:
    import absent
except ImportError:
    pass

def reward(
    answer,
    scale=len("ab"),
):
    return scale * answer

scorers = [reward]

class Loop:
    def run(self):
        print(scorers[0](21), sys.gettrace())

if len(sys.argv) > 9:
    def never(): pass

Loop().run()
"""


@pytest.fixture
def work(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes" / "train.py").write_text(SCRIPT)
    return tmp_path


@pytest.mark.parametrize(
    ("module", "command"),
    [
        ("train", ["recipes/train.py"]),
        ("recipes.train", ["recipes/train.py", "--flag"]),
        ("recipes.train", ["-u", "-m", "recipes.train", "--flag"]),
        ("__main__", ["recipes/train.py"]),
    ],
)
def test_the_scripts_functions_are_traced_and_no_trace_function_stays(work, folder, module, command):
    env = tracing_on(folder, functions=f"{module}:reward,{module}:Loop.run=loop")
    done = python(*command, cwd=work, env=env)
    assert (done.stdout, done.stderr) == ("42 None\n", "")
    assert ancestry(folder, "reward") == [["loop", "reward"]]


def test_a_name_that_the_script_does_not_define_is_said_before_its_work_begins(work, folder):
    done = python("recipes/train.py", cwd=work, env=tracing_on(folder, functions="train:never,train:rewrad"))
    assert done.stdout == "42 None\n"
    assert sorted(line.split(": ", 2)[2] for line in done.stderr.splitlines()) == [
        "train has no never.",
        "train has no rewrad (near matches: reward).",
    ]


def test_a_script_that_fails_shows_only_its_own_frames(tmp_path, folder):
    (tmp_path / "train.py").write_text("1 / 0\ndef reward(): pass\n")
    untraced = python("train.py", cwd=tmp_path, check=False)
    traced = python("train.py", cwd=tmp_path, check=False, env=tracing_on(folder, functions="train:reward"))
    assert (traced.returncode, traced.stderr) == (1, untraced.stderr)


def test_doctor_reads_a_script_and_does_not_run_it(work, folder):
    env = tracing_on(folder, functions="train:reward,train:rewrad")
    done = python("-m", "otel_rl_trace", "doctor", "--local", cwd=work / "recipes", env=env, check=False)
    assert "42 None" not in done.stdout and "once train.py runs" in done.stdout
    assert "train:rewrad was not found. train.py has no rewrad (near matches: reward)" in done.stdout


def test_a_named_function_is_recorded_whatever_it_is_given(tmp_path, folder, cli):
    code = """
    import otel_rl_trace as rl
    def judge(item): pass
    judge("text")
    judge([])
    with rl.trace_step(1):
        judge({"uid": None})
        with rl.trace_span({"uid": 1}, "rollout"):
            judge({"uid": None})
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(code))
    python("train.py", cwd=tmp_path, env=tracing_on(folder, functions="train:judge"))
    assert sorted(ancestry(folder, "judge")) == [
        ["judge"],
        ["judge"],
        ["rollout", "judge"],
        ["train.step", "judge"],
    ]
    stages = cli("report", folder, "--json")["stages"]
    assert sum(stage["count"] for stage in stages if stage["stage"] == "judge") == 4


def test_run_says_what_it_attached_while_the_job_runs(work, folder, cli, monkeypatch):
    monkeypatch.setattr(progress, "UNATTACHED_AFTER_S", 60)
    flags = ["--output-dir", folder, "--run-id", "r", "--functions", "train:reward"]
    said = cli("run", *flags, "--", sys.executable, work / "recipes/train.py").splitlines()
    assert said[:3] == [
        f"Tracing run r into {folder}",
        "Attached to train:reward",
        f"Traces of run r are in {folder}",
    ]
    assert [name_of(line) for line in ends(folder)] == ["reward"]
    assert [name for name in os.listdir(folder) if name.startswith(".")] == []


@pytest.mark.parametrize(
    ("code", "why"),
    [("", "has imported no framework that we trace"), ("import colorsys", "No function that we attached to")],
)
def test_run_says_once_and_early_that_nothing_is_recorded(tmp_path, folder, cli, monkeypatch, code, why):
    stop = tmp_path / "stop"
    said = []

    def say(message, **options):
        said.append(message)
        if message.startswith("Nothing is being recorded"):
            stop.touch()

    monkeypatch.setattr(progress, "say", say)
    monkeypatch.setattr(progress, "UNCALLED_AFTER_S" if code else "UNATTACHED_AFTER_S", 0)
    job = f"{code}\nimport os, time\nwhile not os.path.exists({str(stop)!r}): time.sleep(0.05)"
    cli("run", "--output-dir", folder, "--functions", "colorsys:rgb_to_hls", "--", sys.executable, "-c", job)
    (early,) = [message for message in said if message.startswith("Nothing")]
    assert why in early and why in said[-1]
