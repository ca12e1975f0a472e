"""The framework of docs/architecture.md, built and installed as a third party's distribution."""

import json
import re
import subprocess
import sys
import sysconfig
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from otel_rl_trace.integrations import Integration, Known
from otel_rl_trace.integrations.patch import Patches
from otel_rl_trace.integrations.ray import table as ray_table
from support.common import ROOT, ancestry, ends, name_of, python, script, tracing_on

TRAIN = """
import toyrl
toyrl.Trainer().step(4, [{"id": "a", "answer": "x"}, {"id": "b", "answer": "yyy"}])
"""
WATCH = """
import os, sys

def watch(event, arguments):
    is_metadata = event == "open" and str(arguments[0]).endswith("entry_points.txt")
    if is_metadata and "otel_rl_trace" not in sys.modules:
        print("read", arguments[0])

if os.getenv("WATCH"):
    sys.addaudithook(watch)
"""
NO_FLOOR = {"OTEL_RL_TRACE_MIN_FREE_MB": 0}


def files_of_the_page():
    section = (ROOT / "docs" / "architecture.md").read_text().partition("### A framework\n")[2]
    return dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", section.partition("\n### ")[0], re.DOTALL))


FILES = files_of_the_page()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the integration."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("pyproject.toml", "toyrl_trace.py"):
        (source / name).write_text(FILES[name])
    python("-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", site, source)
    return site


@pytest.fixture
def job(site, tmp_path):
    """Runs a script beside the framework, in an environment whose site folder comes after ours."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (own / "both.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n{site}\n"
    )

    def job(code, framework=FILES["toyrl/__init__.py"], options=()):
        (tmp_path / "toyrl").mkdir(exist_ok=True)
        (tmp_path / "toyrl" / "__init__.py").write_text(framework)
        (tmp_path / "train.py").write_text(textwrap.dedent(code))
        command = [tmp_path / "env" / "bin" / "python", "train.py"]
        if options is None:
            return python(*command[1:], executable=command[0], env=NO_FLOOR, cwd=tmp_path)
        return python("-m", "otel_rl_trace", "run", *options, "--", *command, env=NO_FLOOR, cwd=tmp_path)

    return job


def warnings_in(done):
    return [line for line in done.stderr.splitlines() if line.startswith("otel-rl-trace: ")]


def spans(folder):
    return sorted(name_of(line) for line in ends(folder))


EVERY_SPAN = ["score", "score", "train.step", "train.update"]


def test_run_traces_it_with_no_configuration(job, folder):
    assert warnings_in(job(TRAIN)) == [] and spans(folder) == EVERY_SPAN
    scores = [line for line in ends(folder) if name_of(line) == "score"]
    assert [(line["uid"], line["train_step"], line["otel"]["attrs"]) for line in scores] == [
        ("a", 4, {"rl.role": "reward", "rl.reward": 1.0}),
        ("b", 4, {"rl.role": "reward", "rl.reward": 3.0}),
    ]
    (update,) = [line["otel"]["attrs"] for line in ends(folder) if name_of(line) == "train.update"]
    assert update.items() >= {"rl.role": "training", "batch_size": 2}.items()
    assert ancestry(folder, "train.update") == [["train.step", "train.update"]]


@pytest.mark.parametrize("first", ["import toyrl", "pass"])
def test_in_code_it_is_installed_once_and_removed_whole(job, folder, first):
    code = f"""
        {first}
        import otel_rl_trace as rl
        for size in (5, 6):
            rl.configure_trace(rl.TraceConfig(enabled=True, output_dir="traces", max_events=size))
        exec({TRAIN!r})
        rl.close_trace()
        rl.close_trace()
        assert toyrl.Trainer.score.__code__.co_filename == toyrl.__file__
    """
    assert job(code, options=None).stderr == "" and spans(folder) == EVERY_SPAN


def test_it_is_traced_although_it_loads_us_half_way_through_its_import(job, folder):
    assert warnings_in(job(TRAIN, "import otel_rl_trace\n" + FILES["toyrl/__init__.py"])) == []
    assert spans(folder) == EVERY_SPAN


def test_a_later_version_loses_only_the_hook_that_does_not_match(job, folder):
    (warning,) = warnings_in(job(TRAIN, FILES["toyrl/__init__.py"].replace("score", "judge")))
    assert "Trainer has no score" in warning and "toyrl >=1,<2" in warning
    assert spans(folder) == ["train.step", "train.update"]


def test_a_function_that_the_user_names_replaces_its_hook(job, folder):
    job(TRAIN, options=["--functions", "toyrl:Trainer.update=mine"])
    assert spans(folder) == ["mine", "score", "score", "train.step"]


@pytest.mark.parametrize(
    ("code", "said"),
    [("import no_such_module", "no_such_module"), ("INTEGRATION = []", "not an Integration")],
)
def test_a_broken_integration_is_one_warning(job, tmp_path, code, said):
    (tmp_path / "toyrl_trace.py").write_text(code)  # it hides the installed one
    (warning,) = warnings_in(job(TRAIN))
    assert "toyrl is not traced" in warning and said in warning


@pytest.mark.parametrize("in_code", [False, True])
def test_a_child_is_told_what_to_wait_for_and_reads_no_metadata(job, tmp_path, folder, in_code):
    (tmp_path / "child.py").write_text("import sys; print('otel_rl_trace' in sys.modules)" + TRAIN)
    (tmp_path / "env" / "watch.py").write_text(WATCH)
    own = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (own / "a.pth").write_text(f"{tmp_path / 'env'}\nimport watch\n")
    code = f"""
        import os, subprocess, sys
        if {in_code}:
            import otel_rl_trace as rl
            rl.configure_trace(rl.TraceConfig(enabled=True, output_dir="traces"))
        subprocess.run([sys.executable, "child.py"], env=os.environ | {{"WATCH": "1"}}, check=True)
    """
    assert job(code, options=None if in_code else ()).stdout == "False\n"
    assert spans(folder) == EVERY_SPAN


def test_wrappers_come_and_go_with_tracing_and_twice_is_once(folder):
    code = """
        import colorsys, json
        import otel_rl_trace as rl
        from otel_rl_trace.integrations import Integration, Known, registry

        calls, original = [], colorsys.rgb_to_yiq
        wrappers = {Known("colorsys:rgb_to_yiq", "r, g, b"): lambda original, *args: calls.append(args)}
        integration = Integration("Python", ">=3", module="colorsys", wrappers=wrappers)
        for _ in range(2):
            registry.add(integration)
            registry.install(rl.get_tracer().store.config)
        by_name = colorsys.rgb_to_yiq
        by_name(1, 1, 1)
        for _ in range(2):
            registry.uninstall()
        by_name(2, 2, 2)
        print(json.dumps([calls, colorsys.rgb_to_yiq is original]))
    """
    assert json.loads(script(code, env=tracing_on(folder)).stdout) == [[[1, 1, 1]], True]


def test_a_wrapper_under_someone_elses_stays_there_and_is_not_doubled():
    class Theirs:
        @staticmethod
        def size(text):
            return len(text)

    def doubled(original, text):
        return 2 * original(text)

    patches = Patches()
    patches.wrap(Theirs, "size", doubled)
    ours = Theirs.size
    Theirs.size = staticmethod(lambda text: ours(text) + 1)
    patches.undo()
    assert Theirs().size("abc") == 4
    patches.wrap(Theirs, "size", doubled)
    assert Theirs().size("abc") == 7


def test_wrappers_need_a_module():
    with pytest.raises(ValueError, match="needs the module"):
        Integration("toyrl", ">=1", wrappers={Known("toyrl:f"): print})


def test_the_ray_that_is_tested_is_in_the_stated_range():
    assert all(version("ray") in SpecifierSet(each.versions) for each in ray_table.INTEGRATIONS)
