"""A Ray job that suffers faults in the middle of its steps. It resumes from its last whole step.

Each process keeps its own tally of the events that it makes, in a file that tracing knows nothing of.
"""

import asyncio
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import ray

import otel_rl_trace as rl

plan = json.loads(sys.argv[1])
FOLDER, STATE = Path(plan["folder"]), Path(plan["state"])
ROLLOUTS, WORKERS = 24, 2


def tally(what, events=0):
    with open(STATE / f"tally-{os.getpid()}", "a") as file:
        print(json.dumps([what, events, time.monotonic()]), file=file)


@contextmanager
def span(uids, name):
    tally("making", len(uids))
    with rl.trace_span([{"uid": uid} for uid in uids], name):
        tally("made", len(uids))
        try:
            yield
        finally:
            tally("making", len(uids))
    tally("made", len(uids))
    for uid in uids:
        tally(f"ended {uid} {name}")


def in_a_child():
    with span(["child"], "forked"):
        pass


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Worker:
    async def work(self, uid):
        with span([uid], "work"):
            await asyncio.sleep(random.Random(uid).uniform(0, 0.5))
            random.seed(uid)
            with span([uid], "draw"):  # the result shows if tracing has used the global generator
                pass
            result = random.random()
            if uid % 7 == 0:
                raise ValueError(result)
            return result

    def pid(self):
        return os.getpid()

    def fork(self):
        child = multiprocessing.get_context("fork").Process(target=in_a_child)
        child.start()
        child.join()
        assert child.exitcode == 0

    def step_clock_back(self):
        time_ns = time.time_ns
        time.time_ns = rl.tracing.clock.time_ns = lambda: time_ns() - 5 * 10**9
        time.time = lambda: time.time_ns() / 1e9

    def reconfigure(self):
        rl.configure_trace(rl.TraceConfig(max_events=rl.get_tracer().store.config.max_events + 1))

    def finish(self):
        faults = rl.trace_stats()["faults"]
        rl.close_trace()
        tally("closed")
        return faults


@contextmanager
def full_disk():
    ballast = FOLDER.with_name("ballast")
    with suppress(OSError):
        ballast.write_bytes(bytes(shutil.disk_usage(FOLDER).total))
    yield
    ballast.unlink()


@contextmanager
def read_only_disk():
    subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "none", FOLDER], check=True)
    yield
    subprocess.run(["umount", "--lazy", FOLDER], check=True)


def remove_folder(pids):
    """Writers count what goes with a file that they have open. The others are kept for the test to count."""
    in_use = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(OSError):
            in_use.add(link.readlink())
    for file in list(FOLDER.iterdir()):
        if file not in in_use:
            shutil.copy(file, STATE / "removed")
        elif file.name.startswith("rl_trace"):
            data = file.read_bytes()  # its writer may be half way through a heartbeat
            (STATE / "removed" / file.name).write_bytes(data[: data.rfind(b"\n") + 1])
        file.unlink()
    with suppress(OSError):  # a writer has already begun anew
        FOLDER.rmdir()


async def strike(fault, workers, chance):
    victim = chance.choice(workers)
    pids = {worker: await worker.pid.remote() for worker in workers}
    await asyncio.sleep(chance.uniform(0.02, 0.3))
    if fault == "kill_actor":
        if chance.random() < 0.5:
            ray.kill(victim, no_restart=False)
        else:
            os.kill(pids[victim], signal.SIGKILL)
    elif fault == "kill_driver":
        (STATE / "driver-killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault in ("fill", "revoke"):
        with full_disk() if fault == "fill" else read_only_disk():
            await asyncio.sleep(chance.uniform(0.3, 0.6))
    elif fault == "remove":
        remove_folder([os.getpid(), *pids.values()])
    else:
        await getattr(victim, fault).remote()


async def rollouts(step, workers):
    uids = [step * 100 + n for n in range(ROLLOUTS)]
    with span(uids, "group"):
        calls = (workers[n % WORKERS].work.remote(uid) for n, uid in enumerate(uids))
        results = await asyncio.gather(*calls, return_exceptions=True)
    return [repr(getattr(result, "cause", result)) for result in results]


async def train():
    workers = [Worker.remote() for _ in range(WORKERS)]
    await asyncio.gather(*(worker.pid.remote() for worker in workers))
    for step, fault in enumerate(plan["faults"]):
        checkpoint = STATE / f"step-{step:03}.json"
        if checkpoint.exists():
            continue
        work = asyncio.create_task(rollouts(step, workers))
        if fault != "none" and not (fault == "kill_driver" and (STATE / "driver-killed").exists()):
            await strike(fault, workers, random.Random(f"{plan['seed']} {step}"))
        checkpoint.write_text(json.dumps(await work))
        if fault in ("fill", "revoke", "remove"):
            # A killed process's last drops are not counted, so let heartbeats say them.
            await asyncio.sleep(1)
    assert await asyncio.gather(*(worker.finish.remote() for worker in workers)) == [0] * WORKERS


rl.configure_trace(rl.TraceConfig(output_dir=FOLDER, **plan["settings"]))
ray.init(runtime_env=rl.trace_runtime_env(), log_to_driver=False)
asyncio.run(train())
assert rl.trace_stats()["faults"] == 0
rl.close_trace()
tally("closed")
