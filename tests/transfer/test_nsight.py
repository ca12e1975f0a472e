"""`import` on a database with the tables of Nsight's export, and on an engine's spans."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

import otel_rl_trace as rl

PROCESS = (1 << 48) + (41 << 24)
MAIN, AUTOGRAD = PROCESS + 41, PROCESS + 42
MS = 10**6


@pytest.fixture
def export(tmp_path):
    """A kernel runs later than it is launched, and one is launched by another thread."""
    tables = {
        "TARGET_INFO_SESSION_START_TIME (utcEpochNs)": [(1_700_000_000 * 10**9,)],
        "StringIds (id, value)": [(1, "gemm"), (2, "ncclDevKernel_AllReduce"), (3, "aten::mm, op_id = 7")],
        "NVTX_EVENTS (start, end, eventType, text, textId, globalTid, domainId)": [
            (0, None, 75, "otel-rl-trace", None, MAIN, 1),
            (0, 100 * MS, 60, "train.backward math:7", None, MAIN, 1),
            (0, 10 * MS, 59, None, 3, MAIN, 0),
        ],
        "CUPTI_ACTIVITY_KIND_RUNTIME (start, globalTid, correlationId)": [
            (MS, MAIN, 1),
            (2 * MS, AUTOGRAD, 2),
        ],
        "CUPTI_ACTIVITY_KIND_KERNEL (start, end, globalPid, correlationId, shortName)": [
            (20 * MS, 50 * MS, PROCESS, 1, 1),
            (40 * MS, 60 * MS, PROCESS, 2, 2),
        ],
    }
    with closing(sqlite3.connect(tmp_path / "a #1?.sqlite")) as db, db:
        for table, rows in tables.items():
            db.execute(f"CREATE TABLE {table}")
            db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
    return tmp_path / "a #1?.sqlite"


def test_each_range_gets_its_kernel_communication_and_idle_time(export, folder, cli):
    totals = cli("import", export, "--output-dir", folder, "--json")["ranges"]["totals"]
    found = {
        each["name"]: [round(each[f"{key}_s"] * 1000) for key in ("kernel", "communication", "idle")]
        for each in totals
    }
    assert found == {"train.backward": [30, 20, 60], "aten::mm": [30, 0, 10]}
    query = """SELECT pid, start_s, (attrs ->> 'rl.gpu.idle_s')::DOUBLE AS idle FROM spans
        WHERE name = 'train.backward'"""
    assert cli("sql", folder, query, "--json") == [{"pid": 41, "start_s": 1_700_000_000, "idle": 0.06}]
    assert "2 NVTX ranges: 0 added" in cli("import", export, "--output-dir", folder)


def test_what_is_not_a_whole_export_is_refused_with_the_reason(export, folder, cli):
    with closing(sqlite3.connect(export)) as db:
        db.execute("DROP TABLE NVTX_EVENTS")
    assert "--trace=nvtx" in cli("import", export, "--output-dir", folder, code=2)
    os.truncate(export, 200)
    assert "not a whole export" in cli("import", export, "--output-dir", folder, code=2)
    assert "nsys export" in cli(
        "import", export.rename(export.with_suffix(".nsys-rep")), "--output-dir", folder, code=2
    )


def test_an_engines_span_joins_the_rollout_that_called_it(configure, folder, tmp_path, cli):
    configure()
    with rl.trace_step(3), rl.trace_span({"uid": 7, "task_name": "math"}, "generate"):
        _, trace, parent, _ = rl.inject_context()["traceparent"].split("-")
    rl.close_trace()
    start = round(cli("sql", folder, "SELECT max(start_s) AS s FROM spans", "--json")[0]["s"] * 1e9)
    times = {"startTimeUnixNano": str(start), "endTimeUnixNano": str(start + 1000)}
    queue = [{"key": "gen_ai.latency.time_in_queue", "value": {"doubleValue": 0.5}}]
    spans = [
        {
            "traceId": trace,
            "spanId": "a" * 16,
            "parentSpanId": parent,
            "name": "llm_request",
            "attributes": queue,
        },
        {"traceId": "b" * 32, "spanId": "b" * 16, "parentSpanId": "c" * 16, "name": "llm_request"},
    ]
    (tmp_path / "vllm.json").write_text(
        json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [each | times for each in spans]}]}]})
    )
    counts = cli("import", tmp_path / "vllm.json", "--output-dir", folder, "--json")["spans"]
    assert (counts["added"], counts["in_no_rollout"]) == (1, 1)
    query = "SELECT rollout, train_step, role FROM spans WHERE name = 'llm_request'"
    assert cli("sql", folder, query, "--json") == [
        {"rollout": "math:7", "train_step": 3, "role": "generation"}
    ]
    answer = cli("report", folder, "--json")
    assert (len(answer["runs"]), answer["rollouts"], answer["engines"][0]["queue_s"]) == (1, 1, 0.5)
