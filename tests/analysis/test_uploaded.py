"""A run that is read from its uploads, whose heartbeats come late."""

import gzip
import json

import pytest

from otel_rl_trace.analysis import Run
from support.scripted import Script


@pytest.mark.parametrize(("silent_s", "is_lost"), [(200, False), (900, True)])
def test_a_node_is_given_time_for_its_next_upload(folder, tmp_path, silent_s, is_lost):
    script = Script(folder)
    script.process()
    script.process("Engine", host="node2", until=1000 - silent_s).span("engine", 50, uid=1)
    lines = [json.loads(line) for file in script.write().iterdir() for line in file.read_text().splitlines()]
    for line in lines:
        if line["otel"]["kind"] == "resource":
            line["otel"]["data"]["upload_interval_s"] = 120
    uploaded = tmp_path / "rl_trace_upload-1_000000.jsonl.gz"
    uploaded.write_bytes(gzip.compress("".join(f"{json.dumps(line)}\n" for line in lines).encode()))
    with Run.open(uploaded) as run:
        assert run.stuck()["counts"]["lost"] == is_lost
