"""Against the real verl 0.9.1, in an environment of its own."""

import json
import os
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from otel_rl_trace.analysis import Run
from support.common import ROOT, ancestry, ends, eventually, lines, name_of, python, script, tracing_on
from support.programs import environment_python

pytestmark = pytest.mark.timeout(400)

MODEL = ROOT / ".tools" / "smollm"


@contextmanager
def verl_job(cluster, work, env):
    command = [environment_python("verl"), ROOT / "tests" / "jobs" / "verl_job.py", MODEL, work]
    log = work / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, env=os.environ | cluster.env | env, cwd=work, stdout=output, stderr=output
        ) as driver,
    ):
        try:
            yield driver
            (work / "release").touch()
            assert driver.wait(240) == 0, log.read_text()[-8000:]
        finally:
            driver.kill()


@pytest.fixture(scope="module")
def traced(cluster, tmp_path_factory):
    """The job with tracing on, and what `stuck` said while two of its tool calls hung."""
    work = tmp_path_factory.mktemp("on")
    folder, stuck = work / "traces", None

    def hanging():
        every = b"".join(file.read_bytes() for file in folder.glob("producer_trace_*"))
        return every.count(b'"tool.wait_for.start"') == 2 and every.count(b'"rollout.end"') == 12

    with verl_job(cluster, work, tracing_on(folder)) as driver:
        if eventually(lambda: hanging() or driver.poll() is not None, 240) and hanging():
            stuck = python("-m", "otel_rl_trace", "stuck", folder, "--json").stdout
    outputs = json.loads((work / "outputs.json").read_text())
    return SimpleNamespace(folder=folder, stuck=json.loads(stuck), outputs=outputs, log=work / "log")


def named(folder, name):
    return [line for line in ends(folder) if name_of(line) == name]


def attribute(line, name):
    return line["otel"].get("attrs", {}).get(name)


def test_outputs_are_the_same_with_tracing_off(cluster, traced, tmp_path):
    with verl_job(cluster, tmp_path, tracing_on(tmp_path / "traces", enabled=0)):
        pass
    assert json.loads((tmp_path / "outputs.json").read_text()) == traced.outputs
    assert [len(batch) for batch in traced.outputs["v1"]] == [4, 4]
    assert not (tmp_path / "traces").exists()


def test_every_hook_attaches_with_no_warning(traced):
    assert [line for line in traced.log.read_text().splitlines() if "otel-rl-trace:" in line] == []


def test_each_rollout_is_one_tree(traced):
    paths = Counter(tuple(path) for name in ("generate", "reward") for path in ancestry(traced.folder, name))
    assert paths == {
        ("group", "rollout", "generate"): 16,
        ("group", "rollout", "reward"): 8,
        ("batch", "rollout", "generate"): 12,
        ("batch", "rollout", "reward"): 6,
    }
    rollouts = named(traced.folder, "rollout")
    assert len({line["otel"]["trace"] for line in rollouts}) == 14
    groups = Run.open(traced.folder).sql(
        "SELECT count(*) AS members FROM spans WHERE name = 'rollout' GROUP BY group_id"
    )
    assert groups == [{"members": 2}] * 7


def test_no_span_is_an_orphan_or_left_open(traced):
    ended = {(line["otel"]["trace"], line["otel"]["span"]) for line in ends(traced.folder)}
    every = [line["otel"] for line in lines(traced.folder) + lines(traced.folder, "rl_trace_")]
    spans = [otel for otel in every if otel["kind"] in ("start", "end")]
    assert {(otel["trace"], otel["span"]) for otel in spans} == ended
    parents = {(otel["trace"], otel["parent"]) for otel in spans if otel.get("parent")}
    assert parents and parents <= ended


def test_tokens_rewards_and_versions_are_those_of_the_job(traced):
    generations, rollouts = named(traced.folder, "generate"), named(traced.folder, "rollout")
    for side, total in traced.outputs["tokens"].items():
        assert sum(attribute(line, f"gen_ai.usage.{side}_tokens") for line in generations) == total
    for spans in (generations, rollouts):
        assert {(line["train_step"], line["model_step"]) for line in spans} == {(1, 0), (2, 1), (5, 4)}
    given = [sum(sample[2]) for batch in traced.outputs["v1"] for sample in batch]
    given += map(sum, traced.outputs["classic"]["rm_scores"])
    assert set(given) == {0, 1}
    assert sorted(attribute(line, "rl.reward") for line in rollouts) == sorted(given)


def test_spans_carry_their_roles(traced):
    roles = {}
    for line in ends(traced.folder):
        roles.setdefault(attribute(line, "rl.role"), set()).add(name_of(line))
    assert {name.partition(".")[0] for name in roles.pop("weight_sync")} == {"refit"}
    assert roles == {
        None: {"group", "batch", "rollout", "train.step", "train.wait_for_rollouts"},
        "generation": {"generate"},
        "tool": {"tool.divide", "tool.unknown", "tool.wait_for"},
        "reward": {"reward"},
        "training": {"train.old_log_prob", "train.advantage", "train.update"},
    }


def test_a_tool_failure_that_verl_swallows_is_an_error(traced):
    tools = Counter(line["stage"] for line in ends(traced.folder) if line["stage"].startswith("tool."))
    assert tools == {
        "tool.divide.end": 8,
        "tool.divide.error": 2,
        "tool.unknown.error": 2,
        "tool.wait_for.end": 2,
    }
    assert not any("a_secret" in file.read_text() for file in traced.folder.glob("*.jsonl"))


def test_stuck_names_the_tool_that_hangs(traced):
    blamed = {(row["rollout"], row["stage"], row["actor"]) for row in traced.stuck["stuck"] if row["blamed"]}
    assert blamed == {(f"classic:{uid}", "tool.wait_for", "AgentLoopWorker") for uid in ("c_0_4", "c_1_5")}
    assert traced.stuck["counts"]["lost"] == 0


def test_the_trainers_steps_have_their_phases(traced):
    assert [line["train_step"] for line in named(traced.folder, "train.step")] == [1, 2]
    for phase in ("wait_for_rollouts", "old_log_prob", "advantage", "update"):
        assert ancestry(traced.folder, f"train.{phase}") == [["train.step", f"train.{phase}"]] * 2
    assert all(line["otel"]["links"] for line in named(traced.folder, "group"))


def test_weight_sync_has_its_drain_apart_from_its_transfer(traced, cli):
    versions = {row["version"]: row for row in cli("refit", traced.folder, "--json")["versions"]}
    assert {version: (row["backend"], row["failed"]) for version, row in versions.items()} == {
        **dict.fromkeys("012", ("verl.naive", 0)),
        **dict.fromkeys("34", ("verl.loopback", 0)),
        "99": ("verl.loopback", 1),
    }
    assert list(versions["3"]["phases"]) == ["sync", "drain", "release_kv_cache"]
    of_three = [line for line in ends(traced.folder) if attribute(line, "rl.refit.version") == "3"]
    assert [name_of(line).removeprefix("refit.") for line in of_three] == [
        *("drain", "release_kv_cache", "setup_registration", "wire_transfer"),
        *("rollout_readiness", "rollout_readiness", "cycle", "sync"),
    ]
    assert sum(line["stage"] == "refit.wire_transfer.error" for line in ends(traced.folder)) == 1


def test_a_hook_that_has_moved_costs_one_span_and_one_warning(folder):
    code = """
        import json, sys
        import otel_rl_trace as rl
        from otel_rl_trace.integrations import attach
        import verl.trainer.ppo.v1
        from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop as Loop
        from verl.experimental.agent_loop.agent_loop import AgentLoopWorker as Worker

        assert "otel_rl_trace.integrations.verl.plugin" in sys.modules
        assert "/verl/" in Worker._run_agent_loop.__code__.co_filename, "wrapped with tracing off"
        Loop._call_tools = Loop._call_tool
        del Loop._call_tool
        Worker._compute_score = lambda self, results: None
        rl.configure_trace(rl.TraceConfig(enabled=True))
        print(json.dumps(attach.status(import_modules=True)))
    """
    done = script(code, executable=environment_python("verl"))
    rows = json.loads(done.stdout.splitlines()[-1])
    assert {row["stage"]: row["detail"] for row in rows if row["state"] != "attached"} == {
        "tool": "ToolAgentLoop has no _call_tool (near matches: _call_tools)",
        "reward": "it has no parameter outputs",
    }
    assert done.stderr.count("otel-rl-trace:") == 2
    page = (ROOT / "docs" / "verl.md").read_text()
    assert [row["name"] for row in rows if row["name"].rpartition(".")[2] + "`" not in page] == []


def test_a_module_that_has_moved_is_warned_of_when_the_plugin_loads(tmp_path, folder):
    real = next(Path(environment_python("verl")).parents[1].glob("lib/*/site-packages/verl"))
    for file in real.rglob("*.py"):  # the same layout, with empty files
        copy = tmp_path / file.relative_to(real.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.with_name(copy.name.replace("llm_server", "llm_servers")).touch()
    code = "import os, otel_rl_trace.integrations.verl.plugin; os._exit(0)"
    (warning,) = script(code, env=tracing_on(folder), cwd=tmp_path).stderr.splitlines()
    assert "LLMServerClient.generate is not traced" in warning and "near matches: llm_servers" in warning


def test_the_example_with_a_real_model(cluster, folder):
    command = ["run", "--output-dir", folder, "--", environment_python("verl")]
    command += [ROOT / "examples" / "verl_smollm.py", MODEL]
    done = python("-m", "otel_rl_trace", *command, env=cluster.env | {"OTEL_RL_TRACE_MIN_FREE_MB": 0})
    printed = [float(line[7]) for line in done.stdout.splitlines() if line.startswith("reward ")]
    assert sorted(attribute(line, "rl.reward") for line in named(folder, "rollout")) == sorted(printed)
    tokens = [attribute(line, "gen_ai.usage.output_tokens") for line in named(folder, "generate")]
    assert len(tokens) == 4 and all(0 < count <= 12 for count in tokens)
