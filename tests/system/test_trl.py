"""The real GRPO and RLOO trainers of TRL 1.20, with no configuration, against their own logs."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import pytest

from support.common import ROOT, ancestry, ends, lines, name_of, python, records
from support.engines import VLLM_VARIABLES
from support.programs import environment_python, installed_version, torchrun

pytestmark = pytest.mark.timeout(600)

JOB = ROOT / "tests" / "jobs" / "trl_job.py"
ENV = {"HF_HUB_OFFLINE": 1, "OTEL_RL_TRACE_MIN_FREE_MB": 0, "OTEL_RL_TRACE_HEARTBEAT_INTERVAL_S": 0.2}
NAMED = "trl_task:verify=verify,trl_task:simplify=simplify"


@dataclass
class Job:
    folder: Path
    results: dict
    logs: list
    requests: list
    stderr: str

    def spans(self, name, step=None, validation=False):
        found = [line for line in ends(self.folder) if name_of(line) == name]
        found = [line for line in found if str(line.get("uid")).startswith("val") == validation]
        return [line for line in found if step in (None, line["train_step"])]

    def steps(self):
        return [log for log in self.logs if "loss" in log]


def attrs(line):
    return line["otel"].get("attrs", {})


def traced(work, scenario, launcher, *flags):
    run = ["-m", "otel_rl_trace", "run", *flags, "--", *launcher, JOB, "traced.json", scenario]
    done = python(*run, cwd=work, env=ENV)
    return Job(
        work / "traces", **json.loads((work / "traced.json").read_text())[scenario], stderr=done.stderr
    )


def untraced(work, launcher, *scenarios):
    python(*launcher[1:], JOB, "untraced.json", *scenarios, executable=launcher[0], cwd=work, env=ENV)
    observed = json.loads((work / "untraced.json").read_text())
    return {scenario: found["results"] for scenario, found in observed.items()}


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    return traced(
        tmp_path_factory.mktemp("trl"), "with_tools", [environment_python("trl")], "--functions", NAMED
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("trl"), "with_a_server", [environment_python("trl")])


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return traced(tmp_path_factory.mktemp("trl"), "rloo", torchrun(environment_python("trl"), 2))


@pytest.fixture(params=["tools", "server", "two_ranks"])
def job(request):
    return request.getfixturevalue(request.param)


def test_losses_weights_rewards_tool_output_and_random_states_are_the_same(tools, server, tmp_path):
    alone = untraced(tmp_path, [environment_python("trl")], "with_tools", "with_a_server")
    assert {"with_tools": tools.results, "with_a_server": server.results} == alone
    assert tools.results["weights"] != tools.results["first_weights"]
    assert set(tools.results["verdicts"]) == {"right", "wrong", "out of time"}
    assert {tuple(output) for output in tools.results["tool_outputs"]} == {("42\n", "")}


@pytest.mark.thorough
def test_two_ranks_give_the_same_results(two_ranks, tmp_path):
    assert two_ranks.results == untraced(tmp_path, torchrun(environment_python("trl"), 2), "rloo")["rloo"]


@pytest.mark.thorough
@pytest.mark.parametrize(("scenario", "ranks"), [("rloo", 1), ("with_tools", 2), ("with_a_server", 2)])
def test_each_trainer_also_runs_the_other_way(tmp_path, cli, scenario, ranks):
    trl = environment_python("trl")
    job = traced(tmp_path, scenario, [trl] if ranks == 1 else torchrun(trl, ranks))
    test_steps_rewards_and_tokens_are_those_that_trl_logs(job, cli)
    test_a_healthy_run_has_no_warning_and_no_open_span(job, cli)
    if scenario == "with_a_server":  # only the main rank sends, and is not slow for that
        refits = cli("refit", job.folder, "--json")
        assert {row["stage"]: row["cycles"] for row in refits["stages"]} == {
            "source_preparation": len(refits["versions"]),
            "wire_transfer": len(refits["versions"]),
        }
        assert refits["diagnoses"] == []


def test_steps_rewards_and_tokens_are_those_that_trl_logs(job, cli):
    assert [step["step"] for step in cli("steps", job.folder, "--json")["steps"]] == [1, 2, 3]
    for log in job.steps():
        rollouts = job.spans("rollout", log["step"])
        assert set(Counter(line["otel"]["group"] for line in rollouts).values()) == {4}
        assert mean(attrs(line)["rl.reward"] for line in rollouts) == pytest.approx(log["reward"], rel=1e-5)
        truncated = mean(line["status"] == "truncated" for line in rollouts)
        assert truncated == log["completions/clipped_ratio"]
        assert {line["model_step"] for line in rollouts} == {log["step"] - 1}
        assert {line["task_name"] for line in rollouts} <= {"odd", "even"}
        tokens = Counter()
        for line in job.spans("generate", log["step"]):
            tokens[line["uid"]] += attrs(line)["gen_ai.usage.output_tokens"]
        assert len(tokens) == len(rollouts)
        assert mean(tokens.values()) == log["completions/mean_length"]
        assert max(tokens.values()) == log["completions/max_length"]


def test_a_step_holds_the_time_that_trl_measures(server):
    for log in server.steps():
        (step,) = server.spans("train.step", log["step"])
        inside = [*server.spans("train.forward", log["step"]), server.spans("rollout", log["step"])[0]]
        inside_s = sum(line["elapsed_s"] for line in inside)
        assert inside_s <= log["step_time"] <= step["elapsed_s"]
        # The backward pass lasts until the update begins, which is after TRL has stopped its clock.
        backward_s = sum(line["elapsed_s"] for line in server.spans("train.backward", log["step"]))
        assert inside_s < inside_s + backward_s <= step["elapsed_s"]


def test_a_healthy_run_has_no_warning_and_no_open_span(job, cli):
    assert "otel-rl-trace:" not in job.stderr and f"Attached to trl {installed_version('trl')}" in job.stderr
    every = lines(job.folder) + lines(job.folder, "rl_trace_")
    started = {line["otel"]["span"] for line in every if line["otel"]["kind"] == "start"}
    assert started == {line["otel"]["span"] for line in ends(job.folder) if name_of(line) != "metrics"}
    report = cli("report", job.folder, "--json")
    assert report["totals"]["completed"] == report["rollouts"]
    assert [row["staleness"] for row in report["staleness"]] == [0]
    assert cli("stuck", job.folder, "--json")["diagnoses"] == []


def test_each_tool_call_is_in_its_own_rollout_which_then_generates_again(tools):
    ran = tools.spans("tool.run_code")
    failed = tools.spans("tool.look_up")
    assert {line["error_msg"] for line in failed} == {"ConnectionError: the service is down"}
    assert len(ran + failed) == sum(8 * log["tools/call_frequency"] for log in tools.steps())
    assert len(ran) == len(tools.results["tool_outputs"]) > 0
    calls = Counter(line["uid"] for line in ran + failed)
    turns = Counter(line["uid"] for line in tools.spans("generate"))
    assert len(turns) == 24 and turns == {uid: calls[uid] + 1 for uid in turns}
    assert {tuple(path) for path in ancestry(tools.folder, "tool.look_up")} == {("rollout", "tool.look_up")}


def test_a_batch_counts_its_time_once(server, cli):
    stages = {stage["stage"]: stage for stage in cli("report", server.folder, "--json")["stages"]}
    spans = server.spans("generate") + server.spans("generate", validation=True)
    calls = {line["otel"]["call"]: line["elapsed_s"] for line in spans}
    assert stages["generate"]["count"] == len(calls) == len(spans) / 4
    assert stages["generate"]["total_s"] == pytest.approx(sum(calls.values()))


def test_named_functions_are_inside_the_reward_function_that_calls_them(tools):
    assert {tuple(path) for path in ancestry(tools.folder, "verify")} == {
        ("rollout", "reward.reward", "verify")
    }


def test_each_reward_function_has_its_span_and_its_score(server):
    for log in server.steps():
        scores = defaultdict(list)
        for line in server.spans("rollout", log["step"]):
            for key, value in attrs(line).items():
                scores[key].append(value)
        for name in ("reward", "remote_judge"):
            assert mean(scores[f"trl.reward.{name}"]) == pytest.approx(log[f"rewards/{name}/mean"], rel=1e-5)
        assert len(server.spans("reward.shortness", log["step"])) == 4
        assert all(line["elapsed_s"] >= 0.02 for line in server.spans("reward.remote_judge", log["step"]))


def test_phases_validation_and_checkpoints_have_their_roles(server):
    phases = [line for line in ends(server.folder) if line["otel"].get("subject") == "step"]
    assert Counter(
        (name_of(line), attrs(line).get("rl.role")) for line in phases if line["train_step"] == 2
    ) == {
        ("train.step", None): 1,
        ("train.load_batch", None): 1,
        ("metrics", None): 1,
        ("train.forward", "training"): 2,
        ("train.backward", "training"): 2,
        ("train.update", "training"): 1,
        ("validation", "validation"): 1,
        ("checkpoint", "checkpoint"): 1,
    }
    validating = server.spans("rollout", 2, validation=True)
    assert len(validating) == 8 and all(attrs(line)["rl.validation"] for line in validating)
    logged = next(log["eval_reward"] for log in server.logs if "eval_reward" in log)
    assert mean(attrs(line)["rl.reward"] for line in validating) == pytest.approx(logged, rel=1e-5)
    assert not any("rl.validation" in attrs(line) for line in server.spans("rollout"))


def test_each_sync_is_a_refit_and_the_engine_is_told_the_trace(server, cli):
    versions = cli("refit", server.folder, "--json")["versions"]
    syncs = [request for request in server.requests if request["path"] == "/update_weights"]
    assert [version["version"] for version in versions] == [str(number) for number in range(len(syncs))]
    for path, name in (("/v1/completions", "generate"), ("/update_weights", "refit.wire_transfer")):
        spans = [line["otel"] for line in ends(server.folder) if name_of(line) == name]
        sent = {request["traceparent"] for request in server.requests if request["path"] == path}
        assert len(sent) >= 3 and sent <= {f"00-{span['trace']}-{span['span']}-01" for span in spans}


def test_each_rank_has_its_share_and_its_collectives(two_ranks, cli):
    query = "SELECT pid, count(*) AS n FROM spans WHERE name = 'rollout' AND uid NOT LIKE 'val%' GROUP BY pid"
    assert [row["n"] for row in cli("sql", query, two_ranks.folder, "--json")] == [12, 12]
    assert {record["attrs"]["rl.process.rank"] for record in records(two_ranks.folder, "resource")} == {0, 1}
    groups = [
        beat["collectives"][0] for beat in records(two_ranks.folder, "heartbeat") if "collectives" in beat
    ]
    assert {group["rank"] for group in groups if group["seq"]} == {0, 1}
    waits = two_ranks.spans("train.wait_for_ranks", step=1)
    assert len({line["otel"]["writer"] for line in waits}) == 2 and len(waits) == 4
    assert len(two_ranks.spans("train.log_probs")) == 2 * 24  # the old policy and the reference


def test_doctor_lists_what_it_would_attach_where_the_framework_is(cli):
    doctor = ["doctor", "--local", "--json"]
    there = json.loads(
        python("-m", "otel_rl_trace", *doctor, executable=environment_python("trl"), check=False).stdout
    )
    for checkup, expected in (
        (there, (installed_version("trl"), "would attach")),
        (cli(*doctor, code=1), (None, "not installed")),
    ):
        (row,) = [row for row in checkup["frameworks"] if row["framework"] == "trl"]
        assert (row["version"], row["state"]) == expected


@pytest.mark.thorough
def test_the_asynchronous_trainer_has_its_rollouts_steps_and_syncs(tmp_path, cli):
    job = traced(tmp_path, "asynchronous", [environment_python("trl")])
    assert [line["train_step"] for line in job.spans("train.step")] == [log["step"] for log in job.steps()]
    generated = {line["uid"]: attrs(line)["gen_ai.usage.output_tokens"] for line in job.spans("generate")}
    assert {line["uid"] for line in job.spans("rollout")} == set(generated)
    scored = job.spans("reward")
    assert len(scored) > 24  # the first token adds under a tenth
    assert all(0 < attrs(line)["rl.reward"] - generated[line["uid"]] / 4 < 0.1 for line in scored)
    assert [each["version"] for each in cli("refit", job.folder, "--json")["versions"]] == list("0123")


@pytest.mark.thorough
def test_run_says_that_another_trainer_is_not_traced(tmp_path):
    said = traced(tmp_path, "preferences", [environment_python("trl")]).stderr
    assert "DPOTrainer" in said and "no framework" not in said.lower()


@pytest.mark.thorough
@pytest.mark.not_on_pypi
def test_a_colocated_vllm_gives_finish_reasons_and_the_bytes_of_a_refit(tmp_path, cli, monkeypatch):
    for name, value in VLLM_VARIABLES.items():
        monkeypatch.setenv(name, value)
    job = traced(tmp_path, "colocated", [environment_python("vllm")])
    generated = [attrs(line) for line in job.spans("generate")]
    assert len(generated) == len(job.spans("rollout")) > 0
    assert all(
        each["rl.engine.kind"] == "vllm" and each["gen_ai.response.finish_reasons"] for each in generated
    )
    assert all(each["bytes"] > 100_000 for each in cli("refit", job.folder, "--json")["versions"])
