import json
from collections import Counter

import pytest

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
def test_bad_input_is_one_line_and_exit_2(arguments, cli):
    assert cli(*arguments, code=2).startswith("otel-rl-trace: ")


def test_the_weights_are_sent_in_a_timed_refit(demo, cli):
    versions = cli("refit", demo[0], "--json")["versions"]
    assert [(v["version"], v["ranks"], v["bytes"], v["train_step"]) for v in versions] == [
        (str(step + 1), 2, 16 * 2**20, step) for step in range(STEPS)
    ]


def test_ship_sends_what_live_export_sent(demo, cli, receiver, tmp_path):
    cli("ship", demo[0], "--endpoint", receiver.url, "--state", tmp_path / "sent")
    assert {span.span: span for span in receiver.spans} == {span.span: span for span in demo[2].spans}


def test_stuck_names_the_sample_that_hangs(faulty, cli):
    answer = cli("stuck", faulty("hang"), "--json", "--fail-after", 4, code=1)
    first, *others = answer["stuck"]
    assert answer["diagnoses"][0]["severity"] == "warning"
    assert (first["stage"], first["actor"], first["verdict"]) == (
        "engine.generate",
        "RolloutWorker",
        "slow but alive",
    )
    assert [(row["verdict"], row["waits_for"]) for row in others] == [
        ("waiting for its group", first["rollout"])
    ] * 7


def test_stuck_names_the_worker_that_crashed(faulty, cli):
    rows = cli("stuck", faulty("crash"), "--json")["stuck"]
    assert {(row["verdict"], row["actor"], row["pid"]) for row in rows} == {
        ("process dead", "RolloutWorker", rows[0]["pid"])
    }


@pytest.mark.thorough
def test_refit_names_the_slow_rank(faulty, cli):
    result = cli("refit", faulty("slow-rank"), "--json")
    assert {(v["slowest_rank"], v["slowest_stage"]) for v in result["versions"]} == {(1, "wire_transfer")}
    assert "rank 1" in result["findings"][0]


@pytest.mark.thorough
def test_steps_names_the_slow_judge(faulty, cli):
    result = cli("steps", faulty("slow-judge"), "--json")
    assert result["steps"][-1]["straggler"]["stage"] == "judger.judge"
    assert result["findings"][0].startswith("judger.judge")
    first = cli("report", faulty("slow-judge"), "--json")["diagnoses"][0]
    assert (first["code"], first["culprits"][0]["stage"]) == ("stalled_calls", "judger.judge")
