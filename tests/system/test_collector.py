"""The OpenTelemetry Collector's own code reads what we send and export."""

import json
import os

import pytest

import otel_rl_trace as rl
from support.common import (
    BIG_UID,
    XTUNER_FILES,
    State,
    eventually,
)
from support.otlp import both_protocols
from support.programs import otel_tui


@both_protocols
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_the_real_collector_receiver_takes_our_spans(configure, tmp_path_factory, protocol, compression):
    os.environ["OTEL_EXPORTER_OTLP_COMPRESSION"] = compression
    with otel_tui(tmp_path_factory.mktemp("tui")) as (endpoints, screen):
        configure(otlp_endpoint=endpoints[protocol], otlp_protocol=protocol, service_name="grpo-job")
        with rl.trace_span(State(BIG_UID), "engine.generate", reward=float("nan"), text="\ud800"):
            pass
        assert rl.flush_trace(30) and rl.trace_stats()["otlp_sent"] == 1
        eventually(lambda: "grpo-job" in screen() and "engine.generate" in screen())
        rl.trace_event([State(uid) for uid in range(100)], "large", **{f"k{n}": "x" * 2000 for n in range(9)})
        assert rl.flush_trace(30) and rl.trace_stats()["otlp_sent"] == 101


def test_otlp_json_has_hex_ids_and_the_real_collector_code_reads_it(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tui")
    cli("export", XTUNER_FILES, "-o", folder / "run.jsonl")
    span = json.loads((folder / "run.jsonl").read_bytes())["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
    assert (len(bytes.fromhex(span["traceId"])), len(bytes.fromhex(span["spanId"]))) == (16, 8)
    with otel_tui(folder, "--from-json-file", str(folder / "run.jsonl")) as (_, screen):
        eventually(lambda: "otel-rl-trace" in screen() and "xtuner." in screen())
