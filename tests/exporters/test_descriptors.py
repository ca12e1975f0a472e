"""A file that is not ours is never touched, and a loss that only `close` reports is counted."""

import errno
import os

import pytest

import otel_rl_trace as rl
from otel_rl_exporters import JsonlSpanProcessor
from support.common import State, ends, lines, records, script, tracing_on

CLOSES_ITS_DESCRIPTORS = """
    import os, sys
    import otel_rl_trace as rl

    def record(uids):
        with rl.trace_step(uids[0]):
            for uid in uids:
                rl.trace_event({"uid": uid}, "event")
        assert rl.flush_trace(30)

    def ours():
        links = {int(n): os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")}
        return [number for number, path in links.items() if path.endswith(".jsonl")]

    def go_on(taken):
        os.closerange(3, 4096)
        theirs = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
        for number in taken:  # the worst case: the job's file gets our very numbers
            os.dup2(theirs, number)
        if sys.argv[2] == "and forks" and os.fork():
            sys.exit(os.wait()[1])
        record([4, 5, 6])
        assert rl.trace_stats()["faults"] == rl.trace_stats()["events_dropped"] == 0
        rl.close_trace()
        for number in [theirs, *taken]:
            os.write(number, b"mine ")

    record([1, 2, 3])
    taken = ours()
    assert len(taken) == 2
    if sys.argv[2] == "in a child" and os.fork():
        sys.exit(os.wait()[1])
    go_on(taken)
"""


@pytest.mark.parametrize("mode", ["direct", "buffered"])
@pytest.mark.parametrize("where", ["itself", "in a child", "and forks"])
def test_a_process_that_closes_its_descriptors_keeps_its_files_and_its_trace(where, mode, folder, tmp_path):
    theirs = tmp_path / "results.txt"
    script(CLOSES_ITS_DESCRIPTORS, theirs, where, env=tracing_on(folder, write_mode=mode))
    assert theirs.read_text() == "mine " * 3
    assert sorted(line["uid"] for line in lines(folder)) == [1, 2, 3, 4, 5, 6]


@pytest.fixture
def quota(monkeypatch, folder):
    """A stand-in for NFS: writes succeed, and `close` then drops what is past the quota and says so."""
    limits = {}
    real_close = os.close

    def close(number):
        path = os.path.realpath(f"/proc/self/fd/{number}")
        real_close(number)
        is_limited = "bytes" in limits and path.startswith(str(folder / "producer_trace_"))
        if is_limited and os.path.getsize(path) > limits["bytes"]:
            os.truncate(path, limits["bytes"])
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "close", close)
    return limits


@pytest.mark.parametrize("room", [0, 1000])
def test_events_that_the_server_refuses_at_close_are_counted_and_warned_of(
    room, quota, configure, folder, warnings_given
):
    recorder = configure(write_mode="direct")
    quota["bytes"] = room
    for uid in range(10):
        rl.trace_event(State(uid), "event")
    rl.close_trace()
    writer = recorder.pipeline.writer
    kept = len(ends(folder))
    assert (kept > 0) == (room > 0)
    assert (writer.written, writer.dropped["disk"]) == (kept, 10 - kept)
    assert records(folder, "close")[-1]["dropped"] == {"disk": 10 - kept}
    assert "quota exceeded" in warnings_given()[0]


@pytest.mark.parametrize("url", ["s3://bucket/traces", "gs://bucket", "hdfs://node:8020/x", "file:///tmp/x"])
def test_a_url_is_refused_as_the_folder_with_what_to_do(url, tmp_path, monkeypatch, cli, warnings_given):
    monkeypatch.chdir(tmp_path)
    advice = "need a folder on a local or mounted disk"
    for start in (
        lambda: rl.TraceConfig(enabled=True, output_dir=url),
        lambda: rl.configure_trace(rl.TraceConfig(enabled=True), output_dir=url),
        lambda: rl.tracing_session(rl.TraceConfig(enabled=True), experiment_dir=url).__enter__(),
        lambda: JsonlSpanProcessor(url),
    ):
        with pytest.raises(ValueError, match=advice):
            start()
    assert advice in cli("demo", "--output-dir", url, code=2)
    os.environ.update(tracing_on(url))
    rl.trace_event(State(), "event")
    rl.close_trace()
    assert advice in warnings_given()[0]
    assert [path.name for path in tmp_path.iterdir() if ":" in path.name] == []
