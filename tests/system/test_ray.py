import json

import pytest

from support.common import ancestry, ends, free_port, lines, name_of, records, tracing_on


def last_json(done):
    return json.loads(
        [line for line in done.stdout.splitlines() if line[:1] in "[{" and line[1:2] in '["'][-1]
    )


THOROUGH_JOBS = {"shutdown", "silent driver", "out of scope"}


@pytest.fixture(scope="module")
def parents(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parents") / "with $HOME in it"
    done = cluster.run("parents.py", folder)
    assert "otel-rl-trace:" not in done.stderr + done.stdout
    return folder, last_json(done)


@pytest.mark.parametrize(
    "path",
    [
        ["task"],
        ["task with options"],
        ["task without arguments"],
        ["task generator"],
        ["constructor"],
        ["sync"],
        ["static"],
        ["sync stream", "sync generator"],
        ["sync method of an async actor"],
        ["async generator"],
        ["middle", "third process"],
    ],
    ids=lambda path: path[-1],
)
def test_the_parent_crosses_remote(parents, path):
    assert ancestry(parents[0], path[-1]) == [["root", *path]]


@pytest.mark.quick
def test_a_rollout_is_one_trace_over_several_processes_with_its_step(parents):
    rollout = [line for line in lines(parents[0]) if line["uid"] == 1]
    assert {(line["otel"]["trace"], line["train_step"]) for line in rollout} == {
        (rollout[0]["otel"]["trace"], 4)
    }
    assert len({line["otel"]["writer"] for line in rollout}) >= 3


def test_a_call_with_no_arguments_never_sees_the_previous_parent(parents):
    assert ancestry(parents[0], "bare") == [["root", "bare"]] * 2


def test_concurrent_calls_keep_their_own_parents(parents):
    found = [
        line for line in ends(parents[0]) if name_of(line).startswith(("threaded ", "async 1", "async 2"))
    ]
    assert len(found) == 40 and all(name_of(line).endswith(f" {line['uid']}") for line in found)


def test_a_call_for_one_sample_of_a_list_carries_that_one(parents):
    assert [line["uid"] for line in lines(parents[0]) if line["stage"] == "one of a list"] == [250]
    assert ancestry(parents[0], "one of a list") == [["batch", "one of a list"]]


def test_a_step_goes_on_in_an_actor(parents):
    assert ancestry(parents[0], "step phase") == [["train.step", "step phase"]]


def test_arguments_signatures_and_ray_method_are_unchanged(parents):
    seen = parents[1]
    assert seen["arguments"] == [[1, "two"], {"key": 3}] and seen["two"] == [[1, 2], [1, 2]]
    assert seen["echoed"]
    assert (seen["signature"][:2], seen["hints"]) == (["self", "sample"], "Episode")
    assert "name" in seen["error"] or "wrong" in seen["error"]


def test_each_process_records_its_ray_ids(parents):
    resources = [record["attrs"] for record in records(parents[0], "resource")]
    assert all({"ray.job.id", "ray.node.id", "ray.worker.id"} <= set(each) for each in resources)
    assert {"Sync", "Async"} <= {each.get("ray.actor.class") for each in resources}


def test_calls_to_workers_without_our_package_or_with_tracing_off_are_unharmed(cluster, folder, tmp_path):
    for package in ("otel_rl_trace", "otel_rl_exporters"):
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError('not installed here')")
    results = last_json(cluster.run("strangers.py", folder, tmp_path))
    assert results == [[[1], {"a": 2}, False], [[], {}, False]] * 2 + [[[3], {}, False]] * 2


@pytest.mark.parametrize(("why", "warnings"), [("off", 0), ("changed", 1)])
def test_without_the_hook_spans_still_share_the_trace(cluster, folder, why, warnings):
    done = cluster.run("unhooked.py", folder, why)
    assert ancestry(folder, "child") == [["child"]]
    assert len({line["otel"]["trace"] for line in lines(folder)}) == 1
    assert done.stderr.count("this version of Ray has no") == warnings


def test_variables_alone_give_each_job_one_run_and_direct_events_survive_ray_kill(cluster, folder):
    for _ in range(2):
        cluster.run("by_variables.py", 200, "kill", env=tracing_on(folder, write_mode="direct"))
    resources = [record["attrs"] for record in records(folder, "resource")]
    assert len({(each["ray.job.id"], each["rl.run.id"], each["rl.launch.id"]) for each in resources}) == 2
    assert len({each["rl.run.id"] for each in resources}) == 2
    assert len({line["otel"]["trace"] for line in lines(folder) if line["uid"] == 0}) == 2
    assert len(lines(folder)) == 2 * (2 * 2 * 201 + 1)


@pytest.mark.parametrize("ending", ["exit", "shutdown", "silent driver", "out of scope"])
def test_a_job_that_ends_normally_loses_no_otlp_span(cluster, folder, receiver, ending):
    receiver.delay_s = 0.2  # so that the workers have a backlog that outlasts Ray's own pause at exit
    cluster.run("by_variables.py", 3000, ending, env=tracing_on(folder, otlp_endpoint=receiver.url))
    assert len(receiver.named("work")) == 2 * 3001


@pytest.mark.thorough
def test_a_job_ends_although_its_workers_collector_is_dead(cluster, folder):
    env = tracing_on(folder, otlp_endpoint=f"http://127.0.0.1:{free_port()}", write_mode="direct")
    cluster.run("by_variables.py", 10, "exit", env=env | {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"})
    assert len(lines(folder)) == 2 * 2 * 11 + 1
