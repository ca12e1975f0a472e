"""How long the commands and the viewer take on large made-up runs, beside a baseline in the same run.

python benchmarks/reading.py [report] [xtuner] [processes] [archive] [history] [viewer]

The data takes 10 GB and some minutes to make. Set BENCHMARK_DATA to a folder to keep it and use it
again. `compact` is timed only where that folder has no archive yet.
"""

import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

from otel_rl_trace.viewer import start_trace_viewer
from otel_rl_trace.viewer.settings import Settings
from otel_rl_trace.viewer.views import Views
from synthetic import as_xtuner_writes, write_run

COMMAND = [sys.executable, "-m", "otel_rl_trace"]
LOOP = """
import glob, json, sys
for name in glob.glob(sys.argv[1] + "/*.jsonl"):
    for line in open(name, encoding="utf-8"):
        json.loads(line)
"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    megabytes: float  # at its peak


def measure(*command):
    """What a fresh process costs."""
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def written(folder, events, **options):
    """In a process of its own, since a child's peak memory starts from its parent's."""
    code = f"import synthetic; synthetic.write_run({str(folder)!r}, {events}, **{options})"
    if not folder.exists():
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)
    os.sync()
    time.sleep(2)
    return folder


def report(scratch):
    against_a_loop("report, 1M events", written(scratch / "1m", 1_000_000))


def xtuner(scratch):
    if not (scratch / "xtuner").exists():
        as_xtuner_writes(written(scratch / "1m", 1_000_000), scratch / "xtuner")
    against_a_loop("report, 1M of XTuner's events", written(scratch / "xtuner", 0))


def against_a_loop(label, folder):
    rounds = [
        (measure(*COMMAND, "report", folder), measure(sys.executable, "-c", LOOP, folder)) for _ in range(5)
    ]
    seconds = statistics.median(ours.wall_s for ours, _ in rounds)
    ratio = statistics.median(ours.wall_s / loop.wall_s for ours, loop in rounds)
    megabytes = max(ours.megabytes for ours, _ in rounds)
    print(f"{label}: {seconds:.1f} s, {ratio:.2f}x a json.loads loop, {megabytes:.0f} MB")


def processes(scratch):
    """The same 200,000 events from 1,000 processes and from 10,000."""
    folders = [written(scratch / f"p{n}", 200_000, rollouts=20_000, writers=n) for n in (1000, 10_000)]
    rounds = [[measure(*COMMAND, "report", folder).cpu_s for folder in folders] for _ in range(3)]
    few_s = statistics.median(few for few, _ in rounds)
    ratio = statistics.median(many / few for few, many in rounds)
    print(f"report, 1,000 processes: {few_s:.1f} s of CPU; from 10,000, {ratio:.1f}x that")


def archive(scratch):
    """One round of each, on 10M events. Each question starts with an empty cache, as on another machine."""
    folder = written(scratch / "10m", 10_000_000)
    compacted = scratch / "10m-archive"
    jsonl_s, _, megabytes = measure(*COMMAND, "report", folder)
    print(f"report on the JSONL: {jsonl_s:.1f} s, {megabytes:.0f} MB")
    if not compacted.exists():
        took_s, _, megabytes = measure(*COMMAND, "compact", folder, "--to", compacted)
        print(f"compact: {took_s:.0f} s, {took_s / jsonl_s:.1f}x that, {megabytes:.0f} MB")
    before, after = (sum(file.stat().st_size for file in each.iterdir()) for each in (folder, compacted))
    zipped = gzip_ratio(written(scratch / "1m", 1_000_000))
    print(f"{before / 1e6:,.0f} MB became {after / 1e6:.0f} MB: {before / after:.1f}x; gzip {zipped:.1f}x")
    with next(folder.glob("producer*")).open() as lines:
        rollout = json.loads(lines.readline())["trace_id"]
    for arguments in (["report"], ["stuck"], ["steps", "--step", "60"], ["show", rollout]):
        shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "otel-rl-trace"), ignore_errors=True)
        took_s, _, megabytes = measure(*COMMAND, *arguments, compacted)
        print(f"{arguments[0]} on the archive: {took_s:.1f} s, {took_s / jsonl_s:.3f}x, {megabytes:.0f} MB")


def gzip_ratio(folder):
    shards = list(folder.iterdir())
    zipped = sum(len(subprocess.run(["gzip", "-c", shard], capture_output=True).stdout) for shard in shards)
    return sum(shard.stat().st_size for shard in shards) / zipped


def history(scratch):
    folders = [written(scratch / f"h{n}", n * 3 * 1999 * 10, rollouts=1999, writers=2000) for n in (1, 100)]
    for label, arguments in (("stuck", ["stuck"]), ("steps --step 1", ["steps", "--step", "1"])):
        for folder in folders:
            measure(*COMMAND, *arguments, folder)  # makes the summary
        rounds = [[measure(*COMMAND, *arguments, folder).wall_s for folder in folders] for _ in range(3)]
        ratio = statistics.median(long / short for short, long in rounds)
        print(f"{label}, 2,000 writers: {rounds[-1][0]:.1f} s; with 100x the history {ratio:.2f}x that")
    short, long = (first_screen(folder) for folder in folders)
    print(
        f"viewer's first answer, 2,000 writers: {short:.1f} s; with 100x the history {long / short:.2f}x that"
    )


def get(url):
    began = time.perf_counter()
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})) as response:
        body = response.read()
    assert b'"view"' in (gzip.decompress(body) if body[:1] == b"\x1f" else body)
    return time.perf_counter() - began, len(body) / 1000


def first_screen(folder):
    began = time.perf_counter()
    with start_trace_viewer(folder) as handle:
        get(f"{handle.url}/api/view?name=now")
        return time.perf_counter() - began


def viewer(scratch):
    run = write_run(scratch / "live", 1_000_000)
    os.sync()
    time.sleep(2)
    loop_s, first_s = (
        measure(sys.executable, "-c", LOOP, scratch / "live").wall_s,
        first_screen(scratch / "live"),
    )
    print(
        f"viewer, 1M events: first answer {first_s:.1f} s after its start, {first_s / loop_s:.2f}x a "
        f"json.loads loop"
    )
    with start_trace_viewer(scratch / "live") as handle:
        for _ in range(6):  # until it has let go of the history
            get(f"{handle.url}/api/view?name=now")
            time.sleep(1)
        views = Views(Settings(str(scratch / "live")))
        for view in ("now", "steps", "hotspots", "timeline"):
            refreshes = []
            for _ in range(7):
                run.trickle(100)
                time.sleep(1)
                refreshes.append(get(f"{handle.url}/api/view?name={view}"))
            took_s, kilobytes = map(statistics.median, zip(*refreshes, strict=True))
            work_s = statistics.median(worked_out(run, views, view) for _ in range(5))
            print(f"  {view}: worked out anew in {work_s * 1e3:.0f} ms")
            print(f"  refresh of {view} after 1,000 new events: {took_s * 1e3:.0f} ms, {kilobytes:.0f} kB")
        zoom(handle.url)


def worked_out(run, views, view):
    run.trickle(100)
    time.sleep(0.3)
    began = time.perf_counter()
    views.get(view)
    return time.perf_counter() - began


def zoom(url):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.programs import browser

    frames = """async (key) => {
        const canvas = document.querySelector("canvas"), began = performance.now();
        for (let n = 0; n < 120; n++) {
            if (key) canvas.dispatchEvent(new KeyboardEvent("keydown", { key: n % 20 < 10 ? "+" : "-" }));
            await new Promise(requestAnimationFrame);
        }
        return (performance.now() - began) / 120;
    }"""
    with browser() as chromium:
        page = chromium.new_page()
        page.goto(f"{url}/#/steps")
        page.wait_for_selector("canvas[data-window]")
        idle_ms, zooming_ms = page.evaluate(frames, False), page.evaluate(frames, True)
    print(
        f"  a frame while zooming 8,192 rollouts: {zooming_ms:.1f} ms, {zooming_ms / idle_ms:.2f}x an idle "
        f"frame"
    )


CASES = {
    "report": report,
    "xtuner": xtuner,
    "processes": processes,
    "archive": archive,
    "history": history,
    "viewer": viewer,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            os.environ["PYTHONDONTWRITEBYTECODE"] = ""  # as after `pip install`
            CASES[name](Path(folder if name == "viewer" else os.getenv("BENCHMARK_DATA", folder)))
