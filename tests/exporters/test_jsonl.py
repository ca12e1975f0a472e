"""The files, and what each write mode promises."""

import asyncio
import itertools
import json
import os
import shutil
import signal
import threading
import time
from contextlib import suppress

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import otel_rl_trace as rl
from otel_rl_exporters import JsonlSpanExporter, JsonlSpanProcessor
from otel_rl_exporters.format.schema import Otel, RolloutLine
from otel_rl_exporters.jsonl import disks, modes, shards
from otel_rl_exporters.jsonl.writer import JsonlWriter
from otel_rl_trace.analysis import Run, load_trace_jsonl
from support.common import BIG_UID, XTUNER_FILES, State, eventually, lines, records, script, tracing_on

SPANS = """
    import os, signal, sys, time, otel_rl_trace as rl
    for uid in range(400):
        with rl.trace_span({"uid": uid}, "x"): pass
"""


def line(uid=1):
    return RolloutLine(f"t:{uid}", "x", 1.0, otel=Otel(1, "point"))


def balanced():
    stats = rl.trace_stats()
    return stats["events"] == stats["events_written"] + stats["events_dropped"]


@pytest.fixture
def slow_disk(monkeypatch):
    """A stand-in: writes to trace files wait while `gate` is clear, and then take `delay_s`."""
    append, disk = shards.Shards.append, threading.Event()
    disk.delay_s = 0
    disk.set()

    def slow(*arguments):
        disk.wait()
        time.sleep(disk.delay_s)
        append(*arguments)

    monkeypatch.setattr(shards.Shards, "append", slow)
    yield disk
    disk.set()


def test_a_line_is_xtuners_with_one_more_key(configure, folder):
    configure()
    with rl.trace_step(1), rl.trace_span(State(BIG_UID, "数学", session_uid="7"), "x"):
        pass
    rl.close_trace()
    (file,) = folder.glob("producer_trace_*_000000.jsonl")
    text = file.read_text(encoding="utf-8").splitlines()[1]
    ours = json.loads(text)
    assert list(ours) == [*lines(XTUNER_FILES)[0], "otel"]
    assert text.startswith(f'{{"trace_id":"数学:{BIG_UID}","stage":"x.end","timestamp_s":')
    assert (ours["uid"], ours["session_uid"], ours["worker_rank"]) == (BIG_UID, "7", None)
    assert ours["otel"].items() >= {"v": 1, "kind": "end", "outcome": "ok"}.items()
    assert [event.to_dict() | {"otel": event.otel} for event in load_trace_jsonl(folder)] == lines(folder)
    assert [each["stage"] for each in lines(folder, "rl_trace_") if "stage" in each] == [
        "train.step.start",
        "train.step.end",
    ]
    numbers = sorted(each["otel"]["seq"] for each in lines(folder) + lines(folder, "rl_trace_"))
    assert numbers == list(range(1, len(numbers) + 1))
    assert records(folder, "close") == [{"events": 4, "open": 0}]


def test_heartbeats_go_on_during_a_hang_and_name_a_blocked_loop(configure, folder):
    configure(heartbeat_interval_s=0.05)

    def blocked():
        return [beat for beat in records(folder, "heartbeat") if "blocked" in beat]

    async def main():
        async with rl.trace_span(State(), "hang"):
            eventually(blocked)  # a synchronous wait on the loop

    asyncio.run(main())
    beat = blocked()[0]
    assert beat["open"] == 1 and beat["blocked"][0]["loop"] == lines(folder)[0]["otel"]["loop"]
    assert any("common.py" in place or "pathlib" in place for place in beat["blocked"][0]["at"])


def test_shards_rotate_between_whole_lines(folder):
    writer = JsonlWriter(folder, mode="direct", shard_bytes=1000, min_free_bytes=0)
    for uid in range(30):
        writer.write(line(uid))
    assert writer.close() and len(list(folder.glob("producer_trace_*"))) > 3
    assert [each["trace_id"] for each in lines(folder)] == [f"t:{uid}" for uid in range(30)]


@pytest.mark.parametrize(("at_start", "stages_while_open"), [(True, ["generate.start"]), (False, [])])
@pytest.mark.slow
def test_the_exporters_work_on_a_plain_sdk_provider(folder, at_start, stages_while_open):
    options = {"write_mode": "direct", "min_free_mb": 0}
    provider = TracerProvider(resource=Resource({"service.name": "plain"}), shutdown_on_exit=False)
    provider.add_span_processor(
        JsonlSpanProcessor(folder, **options)
        if at_start
        else SimpleSpanProcessor(JsonlSpanExporter(folder, **options))
    )
    tracer = provider.get_tracer("app")
    attributes = {"rl.rollout.uid": "5", "rl.task.name": "t", "rl.train_step": 2, "other": 1}
    with pytest.raises(KeyError), tracer.start_as_current_span("generate", attributes=attributes):
        assert [each["stage"] for each in lines(folder)] == stages_while_open
        tracer.start_span("no rollout").end()
        raise KeyError("k")
    provider.shutdown()
    assert [(e.trace_id, e.stage, e.train_step) for e in load_trace_jsonl(folder)] == [
        ("t:5", "generate.start", 2),
        ("t:5", "generate.error", 2),
    ]
    stages = {row["stage"]: (row["count"], row["errors"], row["open"]) for row in Run.open(folder).stages()}
    assert stages == {"generate": (1, 1, 0), "no rollout": (1, 0, 0)}
    assert records(folder, "resource")[0]["attrs"]["service.name"] == "plain"


def test_the_sdk_finds_the_exporter_by_its_name(folder):
    code = """
        import sys
        from opentelemetry import trace
        from opentelemetry.sdk._configuration import _OTelSDKConfigurator
        _OTelSDKConfigurator().configure()  # what opentelemetry-instrument runs
        trace.get_tracer("app").start_span("x", attributes={"rl.rollout.uid": "1"}).end()
        assert "otel_rl_trace" not in sys.modules
    """
    script(code, env={"OTEL_TRACES_EXPORTER": "rl_jsonl", "OTEL_RL_TRACE_OUTPUT_DIR": folder})
    assert [each["stage"] for each in lines(folder)] == ["x.start", "x.end"]


@pytest.mark.parametrize(("mode", "pause_s"), [("direct", 0), ("buffered", 2)])
@pytest.mark.slow
def test_events_survive_sigkill(folder, mode, pause_s):
    code = f"{SPANS}\n    time.sleep({pause_s}); os.kill(os.getpid(), signal.SIGKILL)"
    assert script(code, env=tracing_on(folder, write_mode=mode), check=False).returncode == -signal.SIGKILL
    assert len(lines(folder)) == 800 and records(folder, "close") == []


def test_a_buffer_is_written_at_exit(folder):
    script(SPANS, env=tracing_on(folder, write_mode="buffered"))
    assert len(lines(folder)) == 800 and records(folder, "close") == [{"events": 800, "open": 0}]


def test_buffered_never_waits_for_the_disk_and_counts_what_does_not_fit(folder, slow_disk, warnings_given):
    slow_disk.clear()
    writer = JsonlWriter(folder, mode="buffered", buffer_bytes=10_000, min_free_bytes=0)
    for uid in range(1000):
        writer.write(line(uid))
    assert writer.flush(0.01) is False
    slow_disk.set()
    writer.close()
    assert 0 < len(lines(folder)) == 1000 - records(folder, "close")[0]["dropped"]["buffer"] < 100
    assert len(warnings_given()) == 1


def test_auto_goes_buffered_on_a_slow_disk_and_back_and_records_both(
    configure, folder, slow_disk, monkeypatch
):
    monkeypatch.setattr(modes, "_FIRST_CALM_S", 0.05)
    configure()
    uids = itertools.count()

    def reaches(mode):
        eventually(lambda: rl.trace_event(State(next(uids)), "x") and rl.trace_stats()["write_mode"] == mode)

    slow_disk.delay_s = 0.02
    reaches("buffered")
    slow_disk.delay_s = 0
    reaches("direct")
    rl.close_trace()
    assert [record["mode"] for record in records(folder, "mode")][:3] == ["direct", "buffered", "direct"]
    assert [each["uid"] for each in lines(folder)] == list(range(next(uids)))


def test_auto_goes_buffered_beside_a_cpu_bound_thread(configure):
    configure()
    done = threading.Event()

    def spin():
        while not done.is_set():
            pass

    def switched():
        for uid in range(200):
            rl.trace_event(State(uid), "x")
        return rl.trace_stats()["write_mode"] == "buffered"

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        eventually(switched)
    finally:
        done.set(), thread.join()
    assert rl.flush_trace(10) and balanced()


def test_network_file_systems_are_recognised_from_the_mount_table(tmp_path):
    table = tmp_path / "mounts"
    table.write_text("a / ext4 rw\nb /my\\040data nfs4 rw\nc /my\\040data/local xfs rw\nd /s3 fuse.s3fs rw\n")
    paths = ["/home/x", "/my data/run", "/my data/local/run", "/s3/run", "/s3x"]
    assert [disks.disk_of(path, table).is_network for path in paths] == [False, True, False, True, False]
    assert modes.ModeChooser("auto", network_disk=True).name == "buffered"


def test_an_unwritable_folder_is_one_warning_and_writing_resumes(configure, folder, warnings_given):
    folder.write_text("a file is in the way")
    configure()
    for uid in range(5):
        rl.trace_event(State(uid), "lost")
    assert rl.flush_trace() is False
    folder.unlink()
    eventually(lambda: rl.trace_event(State(), "kept") and lines(folder))
    assert rl.flush_trace(10) and balanced()
    dropped = rl.trace_stats()["events_dropped"]
    rl.close_trace()
    (warning,) = warnings_given()
    assert str(folder) in warning and records(folder, "close")[0]["dropped"] == {"disk": dropped}
    assert dropped >= 5 and {each["stage"] for each in lines(folder)} == {"kept"}


def test_a_write_that_the_system_cuts_short_leaves_no_torn_line(folder):
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    code = f"{limit}{SPANS}\n    print(rl.trace_stats()['events_dropped'])"
    done = script(code, env=tracing_on(folder, write_mode="direct"))
    assert 0 < len(lines(folder)) == 800 - int(done.stdout) < 800
    assert done.stderr.count("cannot write") == 1


def test_nothing_is_written_under_the_free_space_floor(configure, folder, warnings_given):
    configure(min_free_mb=(shutil.disk_usage(folder.parent).total >> 20) + 1)
    rl.trace_event(State(), "x")
    assert rl.trace_stats()["events_dropped"] == 1 and os.listdir(folder) == []
    assert "min_free_mb" in warnings_given()[0]


def test_a_folder_that_is_removed_comes_back(configure, folder):
    configure(heartbeat_interval_s=0.05)
    rl.trace_event(State(), "before")
    assert rl.flush_trace(10)
    shutil.rmtree(folder, ignore_errors=True)  # the writer may be quick enough to put a file back
    eventually(lambda: rl.trace_event(State(), "after") and lines(folder))
    assert rl.flush_trace(10) and balanced() and rl.trace_stats()["events_dropped"] >= 1


def test_a_finished_span_whose_end_was_dropped_is_not_shown_as_stuck(configure, folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    configure(write_mode="direct", heartbeat_interval_s=0.05)
    with rl.trace_span(State(1), "really open"):
        with rl.trace_span(State(2), "finished"):
            monkeypatch.setattr(shards.Shards, "append", full)
        monkeypatch.undo()
        eventually(lambda: records(folder, "open"))
        assert [row["stage"] for row in Run.open(folder).stuck()["stuck"]] == ["really open"]


@pytest.mark.slow
def test_a_disk_budget_removes_only_this_runs_oldest_shards_and_reports_say_so(configure, folder, cli):
    configure(run_id="other")
    rl.trace_event([State(uid) for uid in range(5000)], "not to be removed")
    rl.close_trace()
    others = set(folder.iterdir())
    configure(run_id="ours", max_disk_mb=1, heartbeat_interval_s=0.05)
    for uid in range(10_000):
        rl.trace_event(State(uid), "x")

    def within_budget():
        with suppress(FileNotFoundError):
            return sum(file.stat().st_size for file in set(folder.iterdir()) - others) <= 2**20 + 2**17

    rl.flush_trace(10)
    eventually(within_budget)
    rl.close_trace()
    kept = [each["uid"] for each in lines(folder) if each["stage"] == "x"]
    assert kept == list(range(kept[0], 10_000)) and kept[0] > 5000 and len(lines(folder)) == len(kept) + 5000
    assert "The disk budget removed the oldest" in cli("report", folder, "--run", "ours")


def test_an_operator_pauses_and_resumes_with_a_file_and_reports_show_the_gap(configure, folder, cli):
    configure(heartbeat_interval_s=0.05)
    with rl.trace_span(State(), "across"):
        (folder / "PAUSE").touch()
        eventually(lambda: rl.trace_stats()["paused"])
        rl.trace_event(None, "unseen")
    assert rl.get_trace_env_vars()
    (folder / "PAUSE").unlink()
    eventually(lambda: not rl.trace_stats()["paused"])
    rl.trace_event(State(), "after")
    rl.close_trace()
    assert [each["stage"] for each in lines(folder)] == ["across.start", "across.end", "after"]
    assert [pause["resumed"] for pause in cli("report", folder, "--json")["health"]["pauses"]] == [True]


def test_many_threads_lose_and_tear_nothing(configure, folder):
    configure()

    def work(number):
        for uid in range(500):
            with rl.trace_span(State(f"{number}-{uid}"), "x"):
                pass

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    rl.close_trace()
    assert len({each["otel"]["seq"] for each in lines(folder)}) == 8000
    assert records(folder, "close") == [{"events": 8000, "open": 0}]
