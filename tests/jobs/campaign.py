"""A Ray job that suffers a seeded series of faults, and keeps its own tally of the events that it makes."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import ray

import otel_rl_trace as rl
from otel_rl_trace.tracing import clock

folder, seed, endpoint, ending = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4]
faults = sys.argv[5:]


@ray.remote(max_restarts=-1, max_task_retries=-1)
class Worker:
    def __init__(self):
        random.seed(0)
        self.made, self.past = 0, []

    def work(self, sample):
        with rl.trace_span(sample, "work"):
            rl.trace_event(None, "inside")
            result = random.Random(sample["uid"]).random()
        self.made += 3
        return result

    def limit_files(self, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def fork(self):
        child = multiprocessing.get_context("fork").Process(
            target=rl.trace_event, args=({"uid": "child"}, "forked")
        )
        child.start()
        child.join()

    def step_clock_back(self):
        clock.time_ns = lambda: time.time_ns() - 5 * 10**9

    def reconfigure(self):
        with rl.trace_span({"uid": "long"}, "across"):
            self.past.append(rl.get_tracer().pipeline.writer)
            rl.configure_trace(rl.TraceConfig(max_events=1000 + len(self.past)))
        self.made += 2

    def finish(self):
        writers = [*self.past, rl.get_tracer().pipeline.writer]
        time.sleep(0.5)  # the disk works again
        rl.close_trace()
        counted = {writer.id: [writer.written, sum(writer.dropped.values())] for writer in writers}
        return {"made": self.made, "counted": counted, "faults": rl.trace_stats()["faults"]}


settings = {"write_mode": "direct", "heartbeat_interval_s": 0.1, "min_free_mb": 0, "otlp_endpoint": endpoint}
rl.configure_trace(rl.TraceConfig(enabled=ending != "untraced", output_dir=folder, **settings))
ray.init(runtime_env=rl.trace_runtime_env(), log_to_driver=False)
chance, workers, results = random.Random(seed), [Worker.remote() for _ in range(2)], []
chance.shuffle(faults)


def step(number):
    samples = [{"uid": number * 100 + n} for n in range(40)]
    with rl.trace_step(number), rl.trace_span(samples, "group"):
        results.extend(ray.get([workers[n % 2].work.remote(sample) for n, sample in enumerate(samples)]))


step(0)
for number, fault in enumerate(faults, 1):
    victim, away = chance.choice(workers), folder.with_name("away")
    if fault == "kill":
        ray.kill(victim, no_restart=False)
    elif fault == "fill":
        victim.limit_files.remote(chance.randrange(100, 3000))
    elif fault == "revoke":
        folder.rename(away), folder.touch()
    elif fault == "remove":
        shutil.rmtree(folder, ignore_errors=True)
    elif fault != "none":
        getattr(victim, fault).remote()
    time.sleep(0.25)
    step(number)
    victim.limit_files.remote(resource.RLIM_INFINITY)
    if fault == "revoke":
        folder.unlink(), shutil.copytree(away, folder, dirs_exist_ok=True), shutil.rmtree(away)
    time.sleep(0.3)

tallies = [] if ending == "untraced" else ray.get([worker.finish.remote() for worker in workers])
print(json.dumps({"results": results, "tallies": tallies}), flush=True)
if ending == "killed":
    rl.flush_trace(1)
    os.kill(os.getpid(), signal.SIGKILL)
