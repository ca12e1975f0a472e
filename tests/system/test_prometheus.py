"""The shipped dashboard and rules, against a real Prometheus that scrapes the demo with a planted fault."""

import json
import math
import subprocess
import time
from urllib.parse import urlencode

import pytest
import yaml

from otel_rl_trace.analysis import Run
from support.common import ROOT, eventually, free_port
from support.programs import fetch, program, running
from support.watching import watching

SHIPPED = ROOT / "examples" / "monitoring"
RULES = SHIPPED / "prometheus-rules.yml"


def copy_until(source, folder, until_s):
    for shard in source.glob("*.jsonl"):
        kept = []
        for line in shard.read_bytes().splitlines(keepends=True):
            if json.loads(line)["timestamp_s"] > until_s:
                break
            kept.append(line)
        (folder / shard.name).write_bytes(b"".join(kept))


@pytest.fixture(scope="module")
def scraped(faulty, tmp_path_factory):
    """The demo's files come in two parts, so that there are rates. Yields a way to ask, and `report`."""
    scratch = tmp_path_factory.mktemp("prometheus")
    folder = scratch / "traces"
    folder.mkdir()
    ours, its = free_port(), f"127.0.0.1:{free_port()}"
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "rl", "static_configs": [{"targets": [f"127.0.0.1:{ours}"]}]}],
    }
    (scratch / "config.yml").write_text(json.dumps(config))
    flags = ["--config.file=config.yml", "--storage.tsdb.path=data", "--enable-feature=exemplar-storage"]

    def ask(route, **query):
        return (fetch(f"http://{its}/api/v1/{route}?{urlencode(query)}") or {}).get("data")

    def has(steps):
        found = ask(
            "query", query=f"count_over_time((rl_step_duration_seconds_count == {steps})[5s:200ms]) > 2"
        )
        return found and found["result"]

    with (
        Run.open(faulty("crash")) as run,
        watching(folder, metrics_port=ours) as watcher,
        running([program("prometheus"), f"--web.listen-address={its}", *flags], cwd=scratch),
    ):
        steps = run.steps()["steps"]
        ended = sum(not step["open"] for step in steps)
        for until_s, count in ((steps[0]["end_s"] + 1e-5, 1), (math.inf, ended)):
            copy_until(faulty("crash"), folder, until_s)
            watcher.look(is_last=True)
            scraped_since = f"timestamp(up) > {time.time()}"  # one during the look may have only a part of it
            eventually(lambda query=scraped_since: (ask("query", query=query) or {}).get("result"), 60)
            eventually(lambda count=count: has(count), 60)
        yield ask, run


def test_every_panel_shows_the_right_values(scraped):
    ask, run = scraped
    shown = {}
    for panel in json.loads((SHIPPED / "grafana-dashboard.json").read_text())["panels"]:
        (target,) = panel["targets"]
        query = target["expr"].replace("$job", "rl").replace("$instance", ".*").replace("$window", "15m")
        series = ask("query", query=query)["result"]
        shown[panel["title"]] = {
            " ".join(each["metric"].values()): float(each["value"][1]) for each in series
        }
    report = run.report()
    steps = [step for step in run.steps()["steps"] if not step["open"]]
    refits = [version["slowest_s"] for version in run.refits()["versions"]]
    serious = {
        f"{each['code']} {each['severity']}" for each in report["diagnoses"] if each["severity"] != "info"
    }
    firing = {name for name, count in shown.pop("Diagnoses").items() if count}
    assert firing == serious and any(name.startswith("process_dead") for name in firing)
    assert shown.pop("Alerts firing")[""] >= len(firing)
    assert shown.pop("Step") == {"": steps[-1]["step"]}
    assert shown.pop("Rollouts in flight") == {"": report["totals"]["running"]}
    assert shown.pop("Completed rollouts") == {"": report["totals"]["completed"]}
    budget = steps[-1]["budget"]
    assert shown.pop("Time budget of the latest step") == pytest.approx(budget["parts"])
    idle = {"generators": budget["generator_idle_share"], "trainers": budget["trainer_idle_share"]}
    assert shown.pop("Idle share") == pytest.approx(idle)
    later = [step["duration_s"] for step in steps[1:]]
    assert shown.pop("Mean step duration")[""] == pytest.approx(sum(later) / len(later), rel=0.2)
    assert 0.5 * min(refits) <= shown.pop("Mean refit duration")[""] <= 1.5 * max(refits)
    assert shown.pop("Mean staleness")[""] <= max(row["staleness"] for row in report["staleness"])
    rates = shown.pop("Rollouts a second")
    assert {state for state in rates if rates[state]} == {state for state in rates if report["totals"][state]}
    errors = shown.pop("Errors a second")
    assert {stage for stage in errors if errors[stage]} == {
        s["stage"] for s in report["stages"] if s["errors"]
    }
    assert shown.pop("Output tokens a second")[""] > 0
    engine = next(stage for stage in report["stages"] if stage["stage"] == "engine.generate")
    assert (
        engine["p50_s"]
        < shown.pop("Stage duration, 95th percentile")["engine.generate"]
        < 5 * engine["max_s"]
    )
    # The demo has closed its trace.
    assert {title: set(series.values()) for title, series in shown.items()} == {
        title: {0} for title in ("Since the last line", "Events lost", "The oldest that is open", "Processes")
    }


def test_the_rules_for_the_fault_fire_and_no_others(scraped):
    ask, _ = scraped
    expected = {"RlCriticalDiagnosis", "RlRolloutsFailing"}  # one crash is one finding

    def rules():
        return ask("rules")["groups"][0]["rules"]

    eventually(lambda: {rule["name"] for rule in rules() if rule["alerts"]} == expected)
    assert {rule["health"] for rule in rules()} == {"ok"}


def test_prometheus_keeps_exemplars_that_lead_to_rollouts(scraped):
    ask, run = scraped
    series = ask("query_exemplars", query='rl_stage_duration_seconds_bucket{stage="engine.generate"}')
    exemplar = series[0]["exemplars"][-1]
    spans = run.show(exemplar["labels"]["trace_id"])["spans"]
    (span,) = [span for span in spans if span["span"] == exemplar["labels"]["span_id"]]
    assert (span["name"], span["duration_s"]) == ("engine.generate", float(exemplar["value"]))


def test_the_other_rules_fire_on_their_own_faults(scraped, tmp_path):
    ask, _ = scraped
    faults = {
        "RlRunSilent": ("rl_trace_silence_seconds", "0+60x20"),
        "RlTraceLosingEvents": ("rl_trace_losses_total", "0+1x20"),
        "RlAlertsNotDelivered": ("rl_alerts_lost_total", "0+1x20"),
        "RlWatchStalled": ("rl_watch_last_look_seconds", "1+0x20"),
    }
    described = ask("metadata")
    assert all(name in described or name.removesuffix("_total") in described for name, _ in faults.values())
    cases = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": series}],
            "promql_expr_test": [
                {
                    "expr": "count by (alertname) (ALERTS)",
                    "eval_time": "15m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
                }
            ],
        }
        for alert, (name, series) in faults.items()
    ]
    (tmp_path / "cases.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": cases}))
    done = subprocess.run([program("promtool"), "test", "rules", tmp_path / "cases.yml"], capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
