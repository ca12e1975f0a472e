import json
from collections import Counter

import pytest

from otel_rl_trace.cli import main
from support.common import ancestry, ends, lines, python
from support.otlp import Receiver
from support.programs import browser, jaeger

STEPS, ROLLOUTS = 6, 6 * 48
NESTING = ["producer.generate_group", "rollout", "controller.generate", "worker.generate", "engine.generate"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with Receiver() as receiver:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_RL_TRACE_MIN_FREE_MB": 0}
        done = python(
            "-m", "otel_rl_trace", "demo", "--steps", STEPS, "--output-dir", folder, "--json", env=env
        )
    assert "otel-rl-trace:" not in done.stderr
    return folder, json.loads(done.stdout), receiver


def test_the_reward_rises_and_the_table_is_read_from_the_files(demo):
    folder, result, _ = demo
    assert result["rewards"][-1] > result["rewards"][0] + 0.3
    stages = {row["stage"]: row for row in result["stages"]}
    for name in [*NESTING, "sampler.sample_group", "judger.judge"]:
        assert (stages[name]["count"], stages[name]["errors"], stages[name]["open"]) == (ROLLOUTS, 0, 0)
    times = [line["elapsed_s"] for line in lines(folder) if line["stage"] == "engine.generate.end"]
    assert stages["engine.generate"]["max_s"] == max(times)


def test_every_rollout_nests_and_runs_on_its_steps_weights(demo):
    assert ancestry(demo[0], "engine.generate") == [NESTING] * ROLLOUTS
    generated = [line for line in lines(demo[0]) if line["stage"] == "worker.generate.end"]
    assert {(line["train_step"], line["model_step"]) for line in generated} == {(n, n) for n in range(STEPS)}
    assert {line["worker_rank"] for line in generated} == {0, 1}


def test_otlp_gets_every_span_once(demo):
    folder, _, receiver = demo
    assert Counter(span.span for span in receiver.spans) == Counter(e["otel"]["span"] for e in ends(folder))


def test_jaeger_shows_a_rollout_with_its_nesting(demo, tmp_path):
    folder, _, receiver = demo
    trace_id = lines(folder)[0]["otel"]["trace"]
    with jaeger() as server, browser() as chromium:
        server.take(receiver.requests)
        found = server.trace(trace_id, sum(span.trace == trace_id for span in receiver.spans))
        page = chromium.new_page(viewport={"width": 1400, "height": 600})
        page.goto(f"{server.url}/trace/{trace_id}")
        page.wait_for_selector("text=engine.generate")
        shown = page.locator(".endpoint-name").all_inner_texts()
        page.screenshot(path=tmp_path / "jaeger.png")
    by_id = {span["spanID"]: span for span in found["spans"]}

    def path(span):
        parents = [by_id[ref["spanID"]] for ref in span["references"] if ref["refType"] == "CHILD_OF"]
        return [*(path(parents[0]) if parents else []), span["operationName"]]

    assert NESTING in [path(span) for span in found["spans"]]
    assert [name for name in shown if name in NESTING] == NESTING
    assert not any(span["warnings"] for span in found["spans"])


@pytest.mark.parametrize(
    "arguments", [["demo", "--steps", "0"], ["demo", "--output-dir", __file__], ["nope"]]
)
def test_bad_input_is_one_line_and_exit_2(arguments, capsys):
    assert main(arguments) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
