"""verl's own `main_ppo` under `otel-rl-trace run`, checked against the metrics that verl logs."""

import json
import re
import textwrap
import threading
import time
from collections import Counter
from pathlib import Path
from statistics import mean

import pytest

from support.common import ROOT, ancestry, ends, eventually, lines, name_of, python, script, tracing_on
from support.programs import environment_python
from support.verl import MODEL, asking, cluster_with_gpus, main_ppo, set_up

pytestmark = pytest.mark.timeout(900)

TIMERS = {
    "step": "train.step",
    "gen": "train.wait_for_rollouts",
    "old_log_prob": "train.old_log_prob",
    "ref": "train.ref_log_prob",
    "values": "train.values",
    "adv": "train.advantage",
    "update_critic": "train.update_critic",
    "update_actor": "train.update",
    "save_checkpoint": "checkpoint",
}
SUMS = [asking("divide", a, a=2 * a, b=2) for a in range(10, 22)]
ROWS = [SUMS[0], asking("divide", a=1, b=0), asking("a_secret"), asking("divide", 3, "ramble", a=9, b=3)]
SLOW_ROWS = [SUMS[0], asking("divide", 2, "slow", a=4, b=2), SUMS[1], ROWS[3], *SUMS[2:]]

VALIDATING = {"trainer.val_before_train": True, "trainer.test_freq": 2, "trainer.save_freq": 2}
PPO = {
    "algorithm.adv_estimator": "gae",
    "critic.model.path": MODEL,
    "critic.ppo_mini_batch_size": 2,
    "critic.ppo_micro_batch_size_per_gpu": 2,
    "actor_rollout_ref.actor.use_kl_loss": True,
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 2,
}
REWARD_MODEL = {
    "reward.custom_reward_function.path": "null",
    "reward.reward_model.enable": True,
    "reward.reward_model.model_path": MODEL,
    "reward.reward_model.rollout.name": "vllm",
    "reward.reward_model.rollout.tensor_model_parallel_size": 1,
}
CLASSIC = VALIDATING | PPO | REWARD_MODEL | {"trainer.use_v1": False}
COLOCATE_ASYNC = {"trainer.v1.trainer_mode": "colocate_async", "trainer.total_training_steps": 3}
SEPARATE_ASYNC = {
    "trainer.v1.trainer_mode": "separate_async",
    "trainer.v1.separate_async.parameter_sync_step": 2,
    # So that the slow group is trained on, however quick the others are.
    "trainer.v1.sampler.max_off_policy_strategy": "wait",
    "trainer.v1.sampler.max_off_policy_threshold": 2,
    "trainer.total_training_steps": 3,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 1,
    "actor_rollout_ref.rollout.nnodes": 1,
    "actor_rollout_ref.rollout.n_gpus_per_node": 2,
    "actor_rollout_ref.rollout.checkpoint_engine.backend": "files",
    "actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module": "verl_engine",
    "algorithm.rollout_correction.bypass_mode": True,
    "++algorithm.filter_groups.enable": True,
    "++algorithm.filter_groups.metric": "reward",
}
THOROUGH_JOBS = {"separate_async"}


def thorough(*names):
    return [pytest.param(name, marks=pytest.mark.thorough) for name in names]


ON_POLICY = ["v1", "classic", *thorough("older")]
ASYNCHRONOUS = ["separate_async", *thorough("colocate_async")]
EVERY = ON_POLICY + ASYNCHRONOUS


@pytest.fixture(scope="module")
def gpus():
    environment_python("verl")
    with cluster_with_gpus() as variables:
        yield variables


@pytest.fixture(scope="module")
def verl(gpus):
    with set_up("verl", gpus) as setup:
        yield setup


def finished(*arguments, **options):
    with main_ppo(*arguments, **options) as job:
        return job


@pytest.fixture(scope="module")
def v1(verl, tmp_path_factory):
    """Two ranks, of which one is late with version 1. `stuck` is asked while two tool calls hang."""
    rows = [*ROWS, SUMS[1], asking("wait_for", "there", file="release")]
    first_is_done = threading.Event()

    def update(body):
        if body == {"rank": 0, "weight_version": 1}:
            first_is_done.set()
        elif body == {"rank": 1, "weight_version": 1} and first_is_done.wait(30):
            time.sleep(2)
        return {}

    def hanging():
        every = b"".join(file.read_bytes() for file in job.folder.glob("producer_trace_*"))
        return every.count(b'"tool.wait_for.start"') == 2 and every.count(b'"rollout.end"') == 14

    options = {"ranks": 2, "update": update, "driver": [environment_python("verl")]}
    with main_ppo(verl, tmp_path_factory.mktemp("v1"), rows, VALIDATING | PPO, **options) as job:
        eventually(lambda: time.sleep(0.2) or hanging() or job.process.poll() is not None, 600)
        job.stuck = python("-m", "otel_rl_trace", "stuck", job.folder, "--json", check=False).stdout
    return job


@pytest.fixture(scope="module")
def classic(verl, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_RL_TRACE_TRANSCRIPTS", "1")
        return finished(verl, tmp_path_factory.mktemp("classic"), ROWS, CLASSIC)


@pytest.fixture(scope="module")
def separate_async(verl, tmp_path_factory):
    return finished(verl, tmp_path_factory.mktemp("separate"), SLOW_ROWS, SEPARATE_ASYNC)


@pytest.fixture(scope="module")
def colocate_async(verl, tmp_path_factory):
    settings = COLOCATE_ASYNC | REWARD_MODEL
    return finished(verl, tmp_path_factory.mktemp("colocate"), SLOW_ROWS, settings)


@pytest.fixture(scope="module")
def older(gpus, tmp_path_factory):
    with set_up("verl-0.8", gpus) as setup:
        return finished(setup, tmp_path_factory.mktemp("older"), ROWS, VALIDATING, ranks=2)


@pytest.fixture
def job(request):
    return request.getfixturevalue(request.param)


def on(jobs):
    return pytest.mark.parametrize("job", jobs, indirect=True)


def attribute(line, name):
    return line["otel"].get("attrs", {}).get(name)


def trained(job):
    """verl's metrics of each step that trained."""
    return {step: metrics for step, metrics in job.logged.items() if "timing_s/step" in metrics}


def rollouts_trained_on(job, step):
    if consumed := job.named("consumed"):
        traces = {line["otel"]["trace"] for line in consumed if line["train_step"] == step}
        return [line for line in job.named("rollout") if line["otel"]["trace"] in traces]
    of_step = [line for line in job.named("rollout") if line["train_step"] == step]
    return [line for line in of_step if not attribute(line, "rl.validation")]


def rewards(job, rollouts):
    given = job.named("rollout") + job.named("scored")
    by_trace = {line["otel"]["trace"]: attribute(line, "rl.reward") for line in given}
    return [by_trace[line["otel"]["trace"]] for line in rollouts]


def warnings_of(log):
    return [line for line in log.splitlines() if "otel-rl-trace:" in line]


def results(job):
    """All that verl logged which is not a time or a size of memory."""
    found = {}
    for step, metrics in job.logged.items():
        for name, value in metrics.items():
            if not name.startswith("timing") and "perf/" not in name:
                found[step, name] = value
    return found


@on(EVERY)
def test_every_hook_attaches_with_no_warning(job):
    assert "Attached to verl" in job.log
    assert warnings_of(job.log) == []


@on(EVERY)
def test_steps_and_phases_are_those_that_verl_times(job):
    assert [line["train_step"] for line in job.named("train.step")] == list(trained(job))
    for step, metrics in trained(job).items():
        for timer, name in TIMERS.items():
            spans = [line["elapsed_s"] for line in job.named(name) if line["train_step"] == step]
            assert bool(spans) == (f"timing_s/{timer}" in metrics), name
            assert 0 <= sum(spans) - metrics.get(f"timing_s/{timer}", 0) + 0.001 < 0.25, name
    for name in TIMERS.values():
        assert all(path[0] == "train.step" for path in ancestry(job.folder, name))


@on(EVERY)
def test_each_step_holds_its_weight_sync(job):
    for step in job.named("train.step"):
        syncs = [line for line in job.named("refit.sync") if line["train_step"] == step["train_step"]]
        sync = min(syncs, key=lambda line: line["timestamp_s"])
        assert step["timestamp_s"] - step["elapsed_s"] < sync["timestamp_s"] - sync["elapsed_s"]
        assert sync["timestamp_s"] < step["timestamp_s"]
        assert step["otel"]["span"] in json.dumps(sync["otel"]["links"])
        assert sync["elapsed_s"] <= job.logged[step["train_step"]]["timing_s/update_weights"]


@on(EVERY)
def test_rewards_turns_and_truncation_are_those_that_verl_logs(job):
    for step, metrics in trained(job).items():
        rollouts = rollouts_trained_on(job, step)
        assert list(Counter(line["otel"]["group"] for line in rollouts).values()) == [2, 2]
        for name, summary in {"mean": mean, "min": min, "max": max}.items():
            assert summary(rewards(job, rollouts)) == pytest.approx(metrics[f"critic/score/{name}"])
        assert mean(attribute(line, "verl.turns") for line in rollouts) == metrics["num_turns/mean"]
        is_full = metrics["response_length/max"] == 200
        truncated = mean(line["status"] == "truncated" for line in rollouts)
        assert truncated == (metrics["response_length/clip_ratio"] if is_full else 0)
    assert any(metrics["critic/score/max"] > metrics["critic/score/min"] for metrics in trained(job).values())


@on(ON_POLICY)
def test_tokens_are_those_that_the_engine_counted(job):
    for side in ("input", "output"):
        traced = [attribute(line, f"gen_ai.usage.{side}_tokens") for line in job.named("generate")]
        assert sorted(traced) == sorted(row[side] for row in job.read("tokens.jsonl"))


@on(ON_POLICY)
def test_each_rollout_is_one_tree_and_nothing_is_left_open(job):
    rollouts = job.named("rollout")
    assert (
        len({line["otel"]["trace"] for line in rollouts})
        == len(rollouts)
        == 4 * len(trained(job)) + len([line for line in rollouts if attribute(line, "rl.validation")])
    )
    assert {line["otel"]["trace"] for line in lines(job.folder)} == {
        line["otel"]["trace"] for line in rollouts
    }
    assert ancestry(job.folder, "generate") == [["rollout", "generate"]] * 2 * len(rollouts)
    assert all(line["otel"]["links"] for line in rollouts)
    ended = {(line["otel"]["trace"], line["otel"]["span"]) for line in ends(job.folder)}
    every = [line["otel"] for line in lines(job.folder) + lines(job.folder, "rl_trace_")]
    spans = [otel for otel in every if otel["kind"] in ("start", "end", "point")]
    assert {(otel["trace"], otel["span"]) for otel in spans} == ended
    assert {(otel["trace"], otel["parent"]) for otel in spans if otel.get("parent")} <= ended


@on(ON_POLICY)
def test_an_on_policy_rollout_is_not_stale(job, cli):
    for step in trained(job):
        assert {line["model_step"] for line in rollouts_trained_on(job, step)} == {step - 1}
    counts = cli("report", job.folder, "--json")["staleness"]
    assert counts == [{"staleness": 0, "rollouts": len(job.named("rollout"))}]


@on(["v1", *ASYNCHRONOUS])
def test_staleness_is_verls_own(job):
    for step, metrics in trained(job).items():
        taken = [line for line in job.named("consumed") if line["train_step"] == step]
        oldest = [attribute(line, "rl.staleness") for line in taken]
        newest = [step - 1 - attribute(line, "verl.newest_model_step") for line in taken]
        for name, summary in {"mean": mean, "min": min, "max": max}.items():
            assert summary(oldest) == metrics[f"training/off_policy/trajectory_staleness_worst/{name}"]
            assert summary(newest) == metrics[f"training/off_policy/trajectory_staleness/{name}"]


@on(ASYNCHRONOUS)
def test_a_rollout_that_a_sync_interrupts_goes_on_with_newer_weights(job, cli):
    spanning = [
        line
        for line in job.named("consumed")
        if line["model_step"] < attribute(line, "verl.newest_model_step")
    ]
    assert spanning
    for taken in spanning:
        its = [line for line in ends(job.folder) if line["otel"]["trace"] == taken["otel"]["trace"]]
        generations = [(line["status"], line["model_step"]) for line in its if name_of(line) == "generate"]
        assert ("aborted", 0) in generations and generations[-1][1] > 0
        (root,) = [line for line in its if name_of(line) == "rollout"]
        assert (root["status"], root["model_step"]) == ("completed", 0)
    stalest = max(
        metrics["training/off_policy/trajectory_staleness_worst/max"] for metrics in trained(job).values()
    )
    assert cli("report", job.folder, "--json")["staleness"][-1]["staleness"] == stalest > 0


def test_a_group_that_the_trainer_filters_out_says_so(separate_async):
    evicted = [m.get("training/filter_groups/evicted_samples", 0) for m in trained(separate_async).values()]
    dropped = separate_async.named("dropped")
    assert [line["status"] for line in dropped] == ["filtered"] * 2 * int(sum(evicted)) != []
    assert {line["trace_id"] for line in dropped} <= {
        line["trace_id"] for line in separate_async.named("rollout")
    }


@on(ON_POLICY)
def test_validation_is_apart_from_training(job):
    logged = {
        step: [v for k, v in m.items() if k.endswith("/reward/mean@1")] for step, m in job.logged.items()
    }
    validated = {step: found[0] for step, found in logged.items() if found}
    assert [line["train_step"] for line in job.named("validation")] == list(validated)
    assert {0, 2} <= set(validated)
    for step, reward in validated.items():
        rollouts = [line for line in job.named("rollout") if attribute(line, "rl.validation")]
        rollouts = [line for line in rollouts if line["train_step"] == step]
        assert len(rollouts) == 2
        assert mean(rewards(job, rollouts)) == pytest.approx(reward)


def test_spans_carry_their_roles(v1, classic):
    roles = {}
    for line in ends(v1.folder) + ends(classic.folder):
        roles.setdefault(attribute(line, "rl.role"), set()).add(name_of(line))
    assert {name.partition(".")[0] for name in roles.pop("weight_sync")} == {"refit"}
    phases = ["old_log_prob", "ref_log_prob", "values", "advantage", "update_critic", "update"]
    assert roles == {
        None: {"rollout", "consumed", "scored", "metrics", "train.step", "train.wait_for_rollouts"},
        "generation": {"generate"},
        "tool": {"tool.divide", "tool.unknown", "tool.wait_for"},
        "reward": {"reward", "train.reward"},
        "training": {f"train.{phase}" for phase in [*phases, "rank.forward", "rank.update"]},
        "validation": {"validation"},
        "checkpoint": {"checkpoint", "checkpoint.rank"},
    }


@on(["classic", *thorough("colocate_async")])
def test_a_reward_for_the_whole_batch_is_timed_once(job):
    assert job.named("reward") == []
    in_steps = [path for path in ancestry(job.folder, "train.reward") if path[0] == "train.step"]
    assert len(in_steps) == len(trained(job))


def test_each_rank_has_its_share_of_a_phase(v1):
    names = {line["otel"]["span"]: name_of(line) for line in ends(v1.folder)}
    shares = [line for line in ends(v1.folder) if ".rank" in name_of(line) and line["train_step"] == 2]
    found = Counter((names[line["otel"]["parent"]], attribute(line, "rl.worker.rank")) for line in shares)
    phases = ["old_log_prob", "ref_log_prob", "values", "update_critic", "update"]
    once = {(f"train.{phase}", rank): 1 for phase in phases for rank in (0, 1)}
    assert found == once | {("checkpoint", 0): 2, ("checkpoint", 1): 2}  # the actor's and the critic's


def test_a_tool_failure_that_verl_swallows_is_an_error(v1):
    tools = Counter(line["stage"] for line in ends(v1.folder) if line["stage"].startswith("tool."))
    assert tools == {
        "tool.divide.end": 12,
        "tool.divide.error": 2,
        "tool.unknown.error": 2,
        "tool.wait_for.end": 2,
    }
    assert not any("a_secret" in file.read_text() for file in v1.folder.glob("*.jsonl"))


def test_stuck_names_the_tool_that_hangs(v1):
    stuck = json.loads(v1.stuck)
    blamed = {(row["rollout"], row["stage"], row["actor"]) for row in stuck["stuck"] if row["blamed"]}
    hung = [line["trace_id"] for line in v1.named("tool.wait_for")]
    assert blamed == {(rollout, "tool.wait_for", "AgentLoopWorkerTQ") for rollout in hung}
    assert stuck["counts"]["lost"] == 0


def test_the_late_rank_of_a_sync_stands_out_although_the_other_waits_for_it(v1, cli):
    versions = cli("refit", v1.folder, "--json")["versions"]
    assert [(row["version"], row["backend"], row["ranks"]) for row in versions] == [
        (version, "verl.naive", 2) for version in "0123"
    ]
    late = versions[1]
    assert (late["slowest_rank"], late["slowest_stage"]) == (1, "wire_transfer")
    assert late["slowest_s"] - late["others_p50_s"] > 1
    assert late["phases"]["resume"] > 1


def test_a_sync_to_separate_engines_has_its_drain_its_senders_and_its_receivers(separate_async, cli):
    versions = [
        row for row in cli("refit", separate_async.folder, "--json")["versions"] if row["version"] == "2"
    ]
    ranks = {row["backend"]: row["ranks"] for row in versions}
    assert ranks == {"verl.files": 1, "verl.files.send": 1, "verl.files.receive": 2}
    assert list(versions[0]["phases"]) == ["sync", "drain", "release_kv_cache"]
    of_two = [line for line in ends(separate_async.folder) if attribute(line, "rl.refit.version") == "2"]
    of_manager = [line for line in of_two if attribute(line, "rl.refit.rank") is None]
    assert [name_of(line).removeprefix("refit.") for line in of_manager] == [
        *("drain", "release_kv_cache", "setup_registration", "wire_transfer"),
        *("rollout_readiness", "rollout_readiness", "cycle", "sync"),
    ]
    received = [line for line in of_two if attribute(line, "rl.refit.backend") == "verl.files.receive"]
    assert {attribute(line, "rl.refit.rank") for line in received} == {1, 2}  # replica 0 is colocated


@on(["v1", "separate_async"])
def test_a_request_that_brings_an_engine_its_weights_names_its_span(job):
    transfers = {
        f"{line['otel']['trace']}-{line['otel']['span']}" for line in job.named("refit.wire_transfer")
    }
    sent = [request["traceparent"] for request in job.engine.requests if request["path"] == "/update_weights"]
    assert len(sent) >= 8 and all(header[3:-3] in transfers for header in sent)


@on(["classic", *thorough("older")])
def test_a_healthy_run_has_no_warning_in_any_report(job, cli):
    for command in ("report", "steps", "refit", "stuck"):
        findings = cli(command, job.folder, "--json")["diagnoses"]
        # The data holds a division by zero and an unknown tool.
        warned = [row for row in findings if row["severity"] == "warning" and "tool" not in row["text"]]
        assert warned == []


@pytest.mark.thorough
def test_results_are_the_same_with_tracing_off(verl, classic, tmp_path):
    untraced = finished(verl, tmp_path, ROWS, CLASSIC, traced=False)
    assert results(untraced) == pytest.approx(results(classic), rel=1e-4, abs=1e-6)
    assert results(classic)[2, "actor/grad_norm"] > 0
    assert not untraced.folder.exists()


@pytest.mark.thorough
def test_results_of_the_v1_trainer_are_the_same_with_tracing_off(verl, v1, tmp_path):
    untraced = finished(verl, tmp_path, v1.read("train.jsonl"), VALIDATING | PPO, ranks=2, traced=False)
    # These follow the order in which rollouts ended, and differ between two untraced runs too.
    by_order = {f"global_seqlen/{name}" for name in ("min", "max", "minmax_diff")}
    expected = {key: value for key, value in results(v1).items() if key[1] not in by_order}
    found = {key: value for key, value in results(untraced).items() if key[1] not in by_order}
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.thorough
def test_a_sync_that_fails_names_its_rank_and_ends_the_step(verl, tmp_path, cli):
    def update(body):
        if body["weight_version"] == 1:
            raise ConnectionError("the link is down")
        return {}

    job = finished(verl, tmp_path, ROWS, {"trainer.use_v1": False}, update=update, code=1)
    failed = [line["stage"] for line in ends(job.folder) if line["stage"].endswith(".error")]
    assert {"refit.wire_transfer.error", "refit.cycle.error", "refit.sync.error", "train.step.error"} <= {
        *failed
    }
    (finding,) = [
        row for row in cli("refit", job.folder, "--json")["diagnoses"] if row["code"] == "refit_failed"
    ]
    assert [(culprit["rank"], culprit["version"]) for culprit in finding["culprits"]] == [(0, "1")]


@pytest.mark.thorough
def test_a_verl_that_we_do_not_know_keeps_the_hooks_that_match_and_names_the_rest_once(gpus, tmp_path):
    settings = {
        "trainer.use_legacy_worker_impl": "disable",
        "actor_rollout_ref.rollout.agent.default_agent_loop": None,
        "actor_rollout_ref.rollout.multi_turn.function_tool_path": None,
    }
    with set_up("verl-0.7", gpus) as setup:
        job = finished(setup, tmp_path, ROWS, settings)
    lost = [re.search(r"\.(\w+) is not traced", line)[1] for line in warnings_of(job.log)]
    assert sorted(lost) == [
        *("_compute_score", "abort_replicas", "generate", "release_kv_cache_replicas"),
        *("resume_generation_replicas", "resume_kv_cache_replicas"),
    ]
    assert [line["train_step"] for line in job.named("train.step")] == list(trained(job)) == [1, 2]
    assert Counter(line["train_step"] for line in job.named("rollout")) == {1: 4, 2: 4}
    assert len(job.named("train.rank.update")) == 2
    assert len(job.named("refit.cycle")) == 3


def test_a_hook_that_has_moved_costs_one_span_and_one_warning(verl, tmp_path):
    code = """
        import asyncio, json, sys
        import otel_rl_trace as rl
        from otel_rl_trace.integrations import functions
        import verl.trainer.ppo.v1
        from verl.checkpoint_engine.base import CheckpointEngineConfig, CheckpointEngineManager
        from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop as Loop
        from verl.experimental.agent_loop.agent_loop import AgentLoopWorker as Worker

        assert "otel_rl_trace.integrations.verl.plugin" in sys.modules
        assert "/verl/" in Worker._run_agent_loop.__code__.co_filename, "wrapped with tracing off"
        Loop._call_tools = Loop._call_tool
        del Loop._call_tool
        Worker._compute_score = lambda self, results: None
        rl.configure_trace(rl.TraceConfig(enabled=True))

        async def drain():
            pending = CheckpointEngineManager(CheckpointEngineConfig(), None, []).abort_replicas()
            assert asyncio.iscoroutine(pending), "it blocked the event loop"
            await pending

        asyncio.run(drain())
        print(json.dumps(functions.status(import_modules=True)))
    """
    (tmp_path / "moved.py").write_text(textwrap.dedent(code))
    done = python(*verl.python[1:], tmp_path / "moved.py", executable=verl.python[0])
    rows = json.loads(done.stdout.splitlines()[-1])
    assert {row["stage"]: row["detail"] for row in rows if row["state"] != "attached"} == {
        "tool": "ToolAgentLoop has no _call_tool (near matches: _call_tools)",
        "reward": "it has no parameter outputs",
    }
    assert len(warnings_of(done.stderr)) == 2
    page = (ROOT / "docs" / "verl.md").read_text()
    assert [
        row["name"] for row in rows if row["name"].replace(":", ".").split(".")[-1] + "`" not in page
    ] == []


@pytest.mark.parametrize(
    ("allowed", "is_traced"),
    [("auto", True), ("other, otel_rl_trace", True), ("none", False), ("other", False)],
)
def test_verls_list_of_plugins_has_its_say(tmp_path, folder, allowed, is_traced):
    copy_layout(tmp_path)
    (tmp_path / "verl/utils/profiler/performance.py").write_text("def _timer(name, timing_raw): yield")
    code = "import verl.utils.profiler.performance as p, os; os._exit(hasattr(p._timer, '__wrapped__'))"
    env = tracing_on(folder) | {"VERL_USE_EXTERNAL_PLUGINS": allowed}
    assert script(code, env=env, cwd=tmp_path, check=False).returncode == is_traced


def copy_layout(folder, rename=lambda name: name):
    """verl's modules, as empty files."""
    real = next(Path(environment_python("verl")).parents[1].glob("lib/*/site-packages/verl"))
    for file in real.rglob("*.py"):
        copy = folder / file.relative_to(real.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.with_name(rename(copy.name)).touch()


def test_a_module_that_has_moved_is_warned_of_when_the_plugin_loads(tmp_path, folder):
    copy_layout(tmp_path, lambda name: name.replace("llm_server", "llm_servers"))
    code = "import os, otel_rl_trace.integrations.verl.plugin; os._exit(0)"
    (warning,) = script(code, env=tracing_on(folder), cwd=tmp_path).stderr.splitlines()
    assert "LLMServerClient.generate is not traced" in warning and "near matches: llm_servers" in warning


@pytest.mark.thorough
def test_the_example_with_a_real_model(cluster, folder):
    command = ["run", "--output-dir", folder, "--", environment_python("verl")]
    command += [ROOT / "examples" / "verl_smollm.py", MODEL]
    done = python("-m", "otel_rl_trace", *command, env=cluster.env | {"OTEL_RL_TRACE_MIN_FREE_MB": 0})
    printed = [float(line[7]) for line in done.stdout.splitlines() if line.startswith("reward ")]
    spans = {"rollout": [], "generate": [], "reward": []}
    for line in ends(folder):
        spans[name_of(line)].append(line)
    assert sorted(attribute(line, "rl.reward") for line in spans["rollout"]) == sorted(printed)
    tokens = [attribute(line, "gen_ai.usage.output_tokens") for line in spans["generate"]]
    assert len(tokens) == 4 and all(0 < count <= 12 for count in tokens)


@on(EVERY)
def test_the_figures_of_each_step_are_those_that_verl_logs(job):
    keys = {
        "loss": "pg_loss",
        "grad_norm": "grad_norm",
        "entropy": "entropy",
        "clip_share": "pg_clipfrac",
        "learning_rate": "lr",
    }
    ours = {
        line["train_step"]: {name: attribute(line, name) for name in keys} for line in job.named("metrics")
    }
    assert None not in {figures["loss"] for figures in ours.values()}
    assert ours == {
        step: pytest.approx({name: metrics.get(f"actor/{key}") for name, key in keys.items()})
        for step, metrics in trained(job).items()
    }


def test_transcripts_have_the_prompt_and_the_response(classic, cli):
    shown = (
        cli("show", line["otel"]["trace"], classic.folder, "--json") for line in classic.named("rollout")
    )
    prompt, response = next(each["transcript"] for each in shown if each["transcript"])["messages"]
    assert (
        (prompt["role"], response["role"]) == ("prompt", "response") and prompt["text"] and response["text"]
    )
