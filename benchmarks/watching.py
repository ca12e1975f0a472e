"""What `watch` costs with 20,000 events a second and its metrics on, and how soon it tells of a hang.

python benchmarks/watching.py [SECONDS] [ROLLOUTS_A_STEP]

It writes 13 MB a second, for 450 s unless told otherwise. The baseline is one core for the same time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request

import psutil

from synthetic import EVENTS_A_ROLLOUT, Synthetic

EVENTS_A_SECOND = 20_000
SETTLING_S = 15


def main(length_s=450, rollouts=8192):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        folder = os.path.join(scratch, "traces")
        command = [sys.executable, "-m", "otel_rl_trace", "watch", folder, "--json", "--metrics-port", "0"]
        watch = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        url = watch.stderr.readline().split()[-1]
        step_s = rollouts * EVENTS_A_ROLLOUT / EVENTS_A_SECOND
        run = Synthetic(folder, rollouts=rollouts, epoch=time.time() + 2, step_s=step_s)
        steps = round(length_s / step_s)
        process = psutil.Process(watch.pid)
        cpu_before_s = sum(process.cpu_times()[:2])
        memory = play(run, steps, process)
        share = (sum(process.cpu_times()[:2]) - cpu_before_s) / (time.time() - run.epoch)
        time.sleep(SETTLING_S)
        with urllib.request.urlopen(url) as response:
            metrics = dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines())
        watch.terminate()
        printed, complaints = watch.communicate(timeout=60)
    notices = list(map(json.loads, printed.splitlines()))
    print(complaints, end="")
    counted = float(metrics['rl_rollouts_total{status="completed"}'])
    print(f"following {EVENTS_A_SECOND:,} events a second: {share:.2f}x one core")
    size = len(memory) // 10
    peaks = [round(max(memory[tenth * size : (tenth + 1) * size])) for tenth in range(10)]
    print(f"peak MB in each tenth: {peaks}; the last is {peaks[-1] / peaks[0]:.2f}x the first")
    print(f"counted {counted:,.0f} of {steps * rollouts - 1:,} completed rollouts")
    print("alerts:", ", ".join(f"{notice['code']} {notice['state']}" for notice in notices))
    hang = next(notice for notice in notices if notice["code"] == "slow_but_alive")
    overdue_s = run.epoch + steps * 2 // 3 * step_s + hang["evidence"]["first"]["limit_s"]
    print(f"the hang was announced {hang['timestamp_s'] - overdue_s:.1f} s after it was overdue")


def play(run, steps, process):
    """Write each line when it is due, with a hang two thirds through. Returns the watcher's megabytes."""
    memory = []
    beat_s = run.epoch
    for step in range(steps):
        run.plan_step(hang=step == steps * 2 // 3)
        while True:
            now_s = time.time()
            for writer in run.writers:
                if now_s >= beat_s:
                    writer.record(now_s, "heartbeat", {})
                writer.flush(now_s)
            if now_s >= beat_s:
                beat_s += 5
            memory.append(process.memory_info().rss / 2**20)
            # The next step's lines take a while to make, so that begins early.
            if now_s >= run.epoch + (step + (0.7 if step + 1 < steps else 1)) * run.step_s:
                break
            time.sleep(0.1)
    return memory


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
