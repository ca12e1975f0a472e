"""What a process records of itself: stacks, failures' places, memory, and its disk."""

import asyncio
import gc
import inspect
import os
import threading
import time
import weakref

import pytest

import otel_rl_trace as rl
from otel_rl_exporters.format.frames import MOST_FRAMES, frames_of
from otel_rl_exporters.jsonl import disks, stacks
from otel_rl_exporters.jsonl.memory import MemoryGauge
from otel_rl_exporters.owners import acting_for, current_owner
from support.common import ends, eventually, lines, records


def sighted(folder):
    """The latest stack of each span, by its id."""
    seen = records(folder, "seen")
    frames = {stack["id"]: stack["frames"] for stack in records(folder, "stack")}
    return {span: frames[name] for each in seen for name, spans in each["stacks"].items() for span in spans}


def users_functions(folder, uid):
    spans = [line["otel"]["span"] for line in lines(folder) if line["uid"] == uid]
    frames = sighted(folder).get(spans[0], []) if spans else []
    return [frame["function"] for frame in frames if frame["user"]]


async def forever():
    await asyncio.Event().wait()


async def streaming():
    yield await forever()


async def by_gather(_):
    await asyncio.gather(asyncio.sleep(0), asyncio.gather(forever()))


async def by_task(_):
    await asyncio.create_task(forever())


async def by_wait_for(_):
    await asyncio.wait_for(forever(), 1000)


async def by_wait(_):
    await asyncio.wait([asyncio.create_task(forever())])


async def by_generator(_):
    async for _ in streaming():
        pass


async def by_task_group(_):
    async with asyncio.TaskGroup() as group:
        group.create_task(forever())


async def by_thread(release):
    def forever():
        release.wait()

    await asyncio.to_thread(forever)


def test_a_stack_follows_what_its_task_awaits(configure, folder):
    configure(heartbeat_interval_s=0.02)
    ways = [by_gather, by_task, by_wait_for, by_wait, by_generator, by_thread]
    ways += [by_task_group] if hasattr(asyncio, "TaskGroup") else []
    release = threading.Event()

    @rl.trace_function("tool")
    async def rollout(sample, way):
        await way(release)

    def all_are_seen():
        return all(users_functions(folder, way.__name__)[:1] == ["forever"] for way in ways)

    async def main():
        tasks = [asyncio.create_task(rollout({"uid": way.__name__}, way)) for way in ways]
        try:
            await asyncio.to_thread(eventually, all_are_seen)
            return {way: users_functions(folder, way.__name__) for way in ways}, len(tasks)
        finally:
            release.set()

    found, _ = asyncio.run(main())
    for way, functions in found.items():
        assert [name for name in functions if name != "streaming"] == ["forever", way.__name__, "rollout"]
    assert not any("otel_rl_" in frame["file"] for stack in sighted(folder).values() for frame in stack)
    assert rl.trace_stats()["faults"] == 0


def test_equal_stacks_are_written_once_and_hold_no_values(configure, folder):
    configure(heartbeat_interval_s=0.02)
    release = threading.Event()

    def verify(uid, answer):
        with rl.trace_span({"uid": uid}, "verify"):
            release.wait()

    threads = [threading.Thread(target=verify, args=(uid, "the secret")) for uid in range(8)]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: all(users_functions(folder, uid) == ["verify"] for uid in range(8)))
        beats = len(records(folder, "heartbeat"))
        eventually(lambda: len(records(folder, "heartbeat")) > beats + 3)
        found = {stack["id"]: stack["frames"] for stack in records(folder, "stack")}
        (name,) = [name for name, frames in found.items() if frames[0]["function"] == "wait"]
    finally:
        release.set()
    assert [stack["id"] for stack in records(folder, "stack")].count(name) == 1
    assert sum(len(each["stacks"].get(name, ())) for each in records(folder, "seen")) <= 8 + 1
    (own,) = [frame for frame in found[name] if frame["user"]]
    assert own == {
        "file": __file__,
        "line": verify.__code__.co_firstlineno + 2,
        "function": "verify",
        "user": True,
    }
    assert not any(b"the secret" in file.read_bytes() for file in folder.iterdir())


class Looks:
    """A recorder whose looks the test takes, and whose records it keeps."""

    def __init__(self, writer):
        self.records = []
        self.recorder = stacks.StackRecorder(
            writer, lambda kind, data: self.records.append((kind, data)), lambda *stay: None
        )

    def spans(self):
        seen = [data["stacks"].values() for kind, data in self.records if kind == "seen"]
        return [span for groups in seen for spans in groups for span in spans if span != stacks.PROCESS]


@pytest.fixture
def looks(configure):
    return Looks(configure(heartbeat_interval_s=1000).pipeline.writer)


@pytest.mark.slow
def test_thousands_of_open_spans_are_all_seen_a_few_at_a_time(looks, monkeypatch):
    monkeypatch.setattr(stacks, "_CPU_S_A_LOOK", 0.001)

    async def rollout(uid):
        with rl.trace_span({"uid": uid}, "generate"):
            await forever()

    async def main():
        tasks = [asyncio.create_task(rollout(uid)) for uid in range(2000)]
        await asyncio.sleep(0)
        taken = 0
        while len(looks.spans()) < len(tasks) and taken < len(tasks):
            looks.recorder.look()
            taken += 1
        return taken

    assert asyncio.run(main()) > 3
    assert len(looks.spans()) == len(set(looks.spans())) == 2000
    assert [kind for kind, _ in looks.records].count("stack") <= 2  # the other is the process's


def test_a_span_that_keeps_moving_is_recorded_seldom_and_at_once_when_it_stays(looks):
    def look_from(line):
        exec(compile("\n" * line + "look()", "/job/train.py", "exec"), {"look": looks.recorder.look})

    with rl.trace_span({"uid": 1}, "update"):
        for line in range(50):
            look_from(line)
        assert len(looks.spans()) <= 2
        before = len(looks.spans())
        for _ in range(5):
            look_from(99)
    assert len(looks.spans()) == before + 1
    assert next(frame.line for frame in looks.records[-2][1]["frames"] if frame.user) == 100


def test_stacks_stop_at_their_allowance_of_bytes(configure, monkeypatch):
    monkeypatch.setattr(stacks, "_BURST_BYTES", 1)
    monkeypatch.setattr(stacks, "_BYTES_A_SECOND", 0)
    looks = Looks(configure(heartbeat_interval_s=1000).pipeline.writer)
    with rl.trace_span([{"uid": uid} for uid in range(20)], "generate"):
        for _ in range(30):
            looks.recorder.look()
    assert [kind for kind, _ in looks.records] == ["stack", "seen"]


def test_a_span_begun_for_another_thread_has_that_threads_stack(configure, folder):
    configure()
    owner = current_owner()

    def begin():
        with acting_for(owner), rl.trace_span({"uid": 1}, "for another"):
            pass
        with rl.trace_span({"uid": 2}, "its own"):
            pass

    helper = threading.Thread(target=begin)
    helper.start()
    helper.join()
    rl.flush_trace(10)
    threads = [line["otel"]["thread"] for line in lines(folder) if line["otel"]["kind"] == "start"]
    assert threads == [threading.get_native_id(), helper.native_id]


def test_a_task_is_not_kept_alive_by_its_span(configure):
    configure()

    async def rollout():
        with rl.trace_span({"uid": 1}, "generate"):
            return weakref.ref(asyncio.current_task())

    task = asyncio.run(rollout())
    gc.collect()
    assert task() is None


@pytest.mark.parametrize(
    ("file", "is_users"),
    [
        ("/job/train.py", True),
        ("/tmp/ray/session/runtime_resources/working_dir_files/_ray_pkg_1/reward.py", True),
        ("/src/otel_rl_trace/demo/actors.py", True),
        ("/venv/lib/python3.12/site-packages/torch/nn/module.py", False),
        ("/usr/lib/python3/dist-packages/requests/api.py", False),
        ("/usr/lib64/python3.13t/threading.py", False),
        ("<frozen importlib._bootstrap>", False),
        ("python/ray/_raylet.pyx", False),
    ],
)
def test_a_frame_is_the_users_unless_its_file_is_installed(file, is_users):
    assert [frame.user for frame in frames_of([(file, 1, "f")])] == [is_users]


def test_a_deep_library_does_not_crowd_out_the_users_frame():
    frames = frames_of([("/site-packages/deep.py", 1, "f")] * 150 + [("/job/train.py", 7, "main")])
    assert (len(frames), frames[-1].line) == (MOST_FRAMES + 1, 7)


def test_a_failed_span_keeps_where_it_was_raised_and_its_cause(configure, folder):
    configure()

    def parse():
        return {}["answer"]

    @rl.trace_function("judge")
    def judge(sample, hide):
        try:
            parse()
        except KeyError as error:
            raise ValueError("no verdict") from (None if hide else error)

    for hide in (False, True):
        with pytest.raises(ValueError, match="no verdict"):
            judge({"uid": 1}, hide)
    with pytest.raises(KeyboardInterrupt), rl.trace_span({"uid": 2}, "judge"):
        raise KeyboardInterrupt
    rl.flush_trace(10)
    caused, bare, cancelled = (line["otel"].get("raised") for line in ends(folder))
    assert [(frame["function"], frame["line"]) for frame in caused["frames"]] == [
        ("judge", inspect.unwrap(judge).__code__.co_firstlineno + 5)
    ]
    assert (caused["cause"], caused["cause_frames"][0]["function"]) == ("KeyError: 'answer'", "parse")
    assert (list(bare), cancelled) == (["frames"], None)


def test_memory_is_counted_from_after_the_start_and_a_leap_is_news():
    gauge = MemoryGauge()
    gauge.measure()
    at_first = gauge.report()["bytes"]
    model = b"x" * max(at_first // 2, 100_000_000)
    gauge.measure()
    assert gauge.has_leapt
    early = gauge.report()
    for _ in range(500):
        gauge.measure()
    late = gauge.report()
    gauge.close()
    assert early["from_bytes"] == at_first and early["bytes"] > at_first + len(model) * 0.8
    assert late["from_bytes"] > at_first + len(model) * 0.8 and not gauge.has_leapt


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    """Has the mount table say what the test's folder is."""

    def mount(source, kind):
        table = tmp_path / "mounts"
        table.write_text(f"/dev/sda / ext4 rw 0 0\n{source} {tmp_path} {kind} rw 0 0\n")
        monkeypatch.setattr(disks, "MOUNTS", table)

    return mount


@pytest.mark.parametrize(("kind", "synced"), [("nfs4", 2), ("virtiofs", 2), ("9p", 2), ("xfs", 0)])
def test_on_a_network_disk_our_thread_sends_each_heartbeat_to_the_server(
    configure, folder, mounted, monkeypatch, kind, synced
):
    calls = set()
    mounted("server:/export", kind)
    monkeypatch.setattr(
        os, "fsync", lambda fd: calls.add((threading.current_thread().name, os.fstat(fd).st_ino))
    )
    configure(heartbeat_interval_s=0.02)
    rl.trace_event({"uid": 1}, "made")
    eventually(lambda: len(records(folder, "heartbeat")) > 2 and len(calls) >= synced)
    assert [thread for thread, _ in calls] == ["otel-rl-trace-writer"] * synced
    assert records(folder, "mode")[0]["reason"] == ("network disk" if synced else "local disk")


@pytest.mark.parametrize(
    ("source", "kind", "driver"),
    [("bucket", "fuse.gcsfuse", "gcsfuse"), ("mountpoint-s3", "fuse", "mountpoint-s3"), ("a", "9p", None)],
)
def test_doctor_and_the_job_warn_of_a_mounted_bucket(
    configure, cli, mounted, warnings_given, source, kind, driver
):
    mounted(source, kind)
    configure()
    rl.trace_event({"uid": 1}, "made")
    checkup = cli("doctor", "--local", "--json", code=1 if driver else 0)
    findings = [problem["finding"] for problem in checkup["problems"]] + warnings_given()
    assert [f"mounted by {driver}" in finding for finding in findings] == ([True, True] if driver else [])
    assert f"network disk ({kind})" in checkup["notes"][0]


def test_a_writer_measures_its_clock_against_the_disks(configure, folder, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 30)
    configure()
    rl.trace_event({"uid": 1}, "made")
    (said,) = eventually(lambda: records(folder, "monitor"))
    assert said["ahead_of_disk_s"] == pytest.approx(30, abs=1)
