"""What `/metrics` and OTLP give, beside what `report` says of the same files."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from otel_rl_trace.analysis import Run, step_metrics
from otel_rl_trace.analysis.ingest import following
from otel_rl_trace.watch import tally
from support.common import XTUNER_FILES
from support.scripted import Script
from support.watching import samples, values, watching
from support.webhook import Hook

pytestmark = pytest.mark.slow
TOKENS = "gen_ai.usage.output_tokens"


def mixed_run(folder, steps=12):
    """Rollouts that complete, fail, are cancelled, or are aborted. Some are resumed, and one is open."""
    script = Script(folder, length_s=steps * 10)
    driver, worker = script.process(dropped={"disk": 3}), script.process("Engine")
    for step in range(steps):
        at = step * 10
        driver.step(step, at, at + 9.5)
        worker.refit(step, at + 8, at + 9, step=step)
        for uid in range(step * 100, step * 100 + 20):
            fate = [{}, {"error": "E: x"}, {"outcome": "cancelled"}, {"status": "aborted"}, {}][uid % 5]
            known = {"step": step, "model_step": step - uid % 3}
            root = driver.span("rollout", at, at + 5, uid=uid, attrs={TOKENS: 30}, **known, **fate)
            for turn in range(2):
                worker.span("engine", at + turn, at + turn + 0.7, root, attrs={TOKENS: 15})
        if step:
            driver.span("rollout", at, at + 4, uid=step * 100 - 97, step=step, status="completed")
    driver.span("rollout", steps * 10 - 1, uid=9999, step=steps - 1)
    return script.write()


def assert_as_report(found, folder):
    with Run.open(folder) as run:
        report = run.report()
        steps = [step for step in run.steps()["steps"] if not step["open"]]
        refits = run.refits()["versions"]
    totals = report["totals"]
    assert values(found, "rl_rollouts_in_flight") == {None: totals.pop("running")}
    reopened = values(found, "rl_rollouts_reopened")
    assert {
        state: count - reopened[state] for state, count in values(found, "rl_rollouts_total").items()
    } == totals
    stages = [stage for stage in report["stages"] if stage["count"]]
    assert values(found, "rl_stage_duration_seconds_count") == {
        each["stage"]: each["count"] for each in stages
    }
    sums = {each["stage"]: each["total_s"] for each in stages}
    assert values(found, "rl_stage_duration_seconds_sum") == pytest.approx(sums)
    assert values(found, "rl_errors_total") == {each["stage"]: each["errors"] for each in stages}
    assert values(found, "rl_output_tokens_total") == {None: report["budget"]["output_tokens"] or 0}
    assert values(found, "rl_refit_duration_seconds_count") == {None: len(refits)}
    assert values(found, "rl_step_duration_seconds_sum")[None] == pytest.approx(
        sum(step["duration_s"] for step in steps)
    )
    return report


@pytest.mark.parametrize("source", ["ours", "xtuner's"])
def test_counts_are_reports(folder, source):
    path = mixed_run(folder) if source == "ours" else shutil.copytree(XTUNER_FILES, folder)
    with watching(path, metrics_port=0) as watcher:
        watcher.look(is_last=True)
        found = samples(watcher)
    report = assert_as_report(found, path)
    assert set(values(found, "rl_rollouts_reopened").values()) == {0}
    if source == "ours":
        stale = sum(row["staleness"] * row["rollouts"] for row in report["staleness"])
        assert values(found, "rl_rollout_staleness_sum") == {None: stale}
        assert values(found, "rl_trace_losses_total")["disk"] == 3


def test_they_are_across_rotation_torn_and_late_lines_and_forgotten_steps(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "FOLLOWED_ROWS", 200)
    whole = mixed_run(tmp_path / "whole", steps=16)
    files = {file.name: file.read_bytes() for file in sorted(whole.iterdir())}
    given = dict.fromkeys(files, 0)
    numbers = dict.fromkeys(files, 0)
    chance = random.Random(1)
    folder.mkdir()
    counters = []
    with watching(folder, metrics_port=0) as watcher:
        for turn in range(1, 9):
            for late, (name, data) in enumerate(files.items()):
                # Each file ends in the middle of a line, and some are two steps behind.
                until = len(data) if turn == 8 else len(data) * (turn - late % 2) // 8
                cut = data.find(b"\n", given[name], until) + 1 if chance.random() < 0.5 else 0
                for end in filter(None, (cut, until)):
                    with (folder / name.replace("000000", f"{numbers[name]:06}")).open("ab") as shard:
                        shard.write(data[given[name] : end])
                    given[name] = end
                    numbers[name] += end == cut
            watcher.look(is_last=turn == 8)
            found = samples(watcher)
            counters.append(values(found, "rl_rollouts_total"))
        assert watcher._follower.source.summary.skips_history and max(numbers.values()) > 1
    assert_as_report(found, whole)
    for state in counters[0]:
        assert [each[state] for each in counters] == sorted(each[state] for each in counters)


def test_a_rollout_between_two_stages_is_not_counted_early(folder):
    script = Script(folder, length_s=10)
    script.process().span("generate", 1, 9, uid=1)
    with watching(script.write(), metrics_port=0) as watcher:
        watcher.look()
        script.process().span("judge", 9, 10, uid=1, error="E: x")
        script.write()
        watcher.look(is_last=True)
        counted = values(samples(watcher), "rl_rollouts_total")
    assert (counted["completed"], counted["failed"]) == (0, 1)


def test_labels_are_bounded_and_exemplars_lead_to_traces(folder, cli):
    script = Script(folder)
    process = script.process()
    for uid in range(3 * tally.MOST_STAGES):
        process.span(f"tool.{uid}", 0, 1 + uid % 7, uid=uid, **({"error": "E: x"} if uid == 1 else {}))
    with watching(script.write(), metrics_port=0) as watcher:
        watcher.look(is_last=True)
        found = samples(watcher)
    counts = values(found, "rl_stage_duration_seconds_count")
    assert len(counts) == tally.MOST_STAGES + 1 and sum(counts.values()) == 3 * tally.MOST_STAGES
    leads = [each for each in found if each.exemplar and each.labels.get("stage") == "tool.1"]
    assert {each.name for each in leads} == {"rl_errors_total", "rl_stage_duration_seconds_bucket"}
    (trace_id,) = {each.exemplar.labels["trace_id"] for each in leads}
    assert cli("show", trace_id, folder, "--json")["rollout"] == "t:1"


def test_a_folder_that_is_deleted_and_filled_again_is_counted_anew(folder):
    with watching(mixed_run(folder, steps=3), metrics_port=0) as watcher:
        watcher.look(is_last=True)
        shutil.rmtree(folder)
        mixed_run(folder, steps=1)
        watcher.look(is_last=True)
        assert_as_report(samples(watcher), folder)


class Collector(metrics_service_pb2_grpc.MetricsServiceServicer):
    def __init__(self, got):
        self.got = got

    def Export(self, request, context):
        self.got.append(request)
        return metrics_service_pb2.ExportMetricsServiceResponse()


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_they_go_over_otlp(folder, cli, monkeypatch, protocol):
    server = grpc.server(ThreadPoolExecutor(1))
    with Hook(parse=metrics_service_pb2.ExportMetricsServiceRequest.FromString) as hook:
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(Collector(hook.got), server)
        over_grpc = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", over_grpc if protocol == "grpc" else hook.address)
        cli("watch", mixed_run(folder, steps=2), "--once")
        server.stop(0)
    sent = {metric.name: metric for metric in hook.got[-1].resource_metrics[0].scope_metrics[0].metrics}
    rollouts = sent["rl.rollouts"].sum
    counts = {point.attributes[0].value.string_value: point.as_int for point in rollouts.data_points}
    assert rollouts.is_monotonic and counts["failed"] == 8 and set(hook.paths) <= {"/v1/metrics"}
    (steps,) = sent["rl.step.duration"].histogram.data_points
    assert (steps.count, steps.sum, len(steps.exemplars[0].trace_id)) == (2, 19, 16)


def test_trackers_get_each_finished_steps_budget(folder, cli, tmp_path):
    steps = cli("steps", mixed_run(folder, steps=3), "--json")["steps"]
    flat = step_metrics(folder, 1)
    parts = {key: value for key, value in flat.items() if key.startswith("rl/budget/")}
    assert list(parts.values()) == pytest.approx(list(steps[1]["budget"]["parts"].values()))
    assert sum(parts.values()) == pytest.approx(flat["rl/wall_s"]) and flat["rl/output_tokens"] == 600
    assert step_metrics(folder, 7) == step_metrics(tmp_path / "nowhere", 1) == {}
    for _ in range(2):
        cli("export", folder, "--format", "tensorboard", "-o", tmp_path / "logs")
    read = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert {tag: read.Scalars(tag)[1].value for tag in read.Tags()["scalars"]} == pytest.approx(flat)
    assert [event.step for event in read.Scalars("rl/wall_s")] == [0, 1, 2]
