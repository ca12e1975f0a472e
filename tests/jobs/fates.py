"""Forks a process for each fate that is named, prints their pids, and waits to be killed."""

import asyncio
import json
import multiprocessing
import os
import re
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

import otel_rl_trace as rl


def span(name):
    return rl.trace_span({"uid": name}, name)


def waits():
    with suppress(RuntimeError), span("fails"):
        try:
            {}["answer"]
        except KeyError as error:
            raise RuntimeError("no verdict") from error
    with span("waits"):
        threading.Event().wait()  # for ever


def blocks():
    async def client():
        with span("blocks"):
            await asyncio.sleep(0)
            time.sleep(1000)  # a synchronous client

    async def victim():
        with span("victim"):
            await asyncio.sleep(1000)

    async def main():
        await asyncio.gather(client(), victim())

    asyncio.run(main())


def freezes():
    def bystander():
        with span("bystander"):
            time.sleep(1000)

    with span("freezes"):
        threading.Thread(target=bystander).start()
        time.sleep(0.3)
        os.nice(10)
        re.fullmatch(r"(1+)+2", "1" * 60)


def stops():
    with span("stops"):
        os.kill(os.getpid(), signal.SIGSTOP)


def leaks():
    with span("leaks"):
        kept = []
        for size in (0, 100_000_000):
            kept.append(b"x" * size)
            wait_for_heartbeats()
        os.kill(os.getpid(), signal.SIGKILL)


def cannot_write():
    with span("cannot_write"):
        wait_for_heartbeats()
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        time.sleep(1000)


def ahead():
    on_a_host("ahead", 300)


def behind():
    on_a_host("behind", -300)


def on_a_host(name, off_s):
    real = time.time
    time.time = lambda: real() + off_s
    sys.modules["otel_rl_trace.tracing.clock"].time_ns = lambda: int(time.time() * 1e9)
    socket.gethostname = lambda: name
    with span(name):
        time.sleep(1000)


def wait_for_heartbeats():
    writer = rl.get_tracer().pipeline.writer
    enough = writer.series[1].appends + 5
    while writer.series[1].appends < enough:
        time.sleep(0.05)


if __name__ == "__main__":
    forking = multiprocessing.get_context("fork")
    workers = {name: forking.Process(target=globals()[name]) for name in sys.argv[1:] if name in globals()}
    with rl.trace_step(0):
        pass
    for worker in workers.values():
        worker.start()
    wait_for_heartbeats()
    if "--then-close" in sys.argv:
        rl.close_trace()
        for worker in workers.values():
            worker.terminate()
            worker.join()
    print(json.dumps({name: worker.pid for name, worker in workers.items()}), flush=True)
    time.sleep(1000)
