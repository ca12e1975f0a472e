"""Calls every kind of Ray callee from inside a span. Its classes are in `__main__`, so they go by value."""

import asyncio
import inspect
import json
import sys
import time
import typing
from dataclasses import dataclass

import ray

import otel_rl_trace as rl


@dataclass
class Episode:
    index: int


rl.register_sample_type(Episode, uid="index")


@ray.remote
def task(name, *args, **kwargs):
    rl.trace_event(None, name)
    return args, kwargs


@ray.remote
def task_without_arguments():
    rl.trace_event(None, "task without arguments")


@ray.remote
def task_generator():
    yield 1
    rl.trace_event(None, "task generator")


class Sync:
    def __init__(self):
        rl.trace_event(None, "constructor")

    def call(self, name, pause_s=0):
        time.sleep(pause_s)
        rl.trace_event(None, name)

    def bare(self):
        rl.trace_event(None, "bare")

    @staticmethod
    def static(value):
        rl.trace_event(None, "static")

    @rl.trace_function("sync stream")
    def stream(self):
        yield 1
        rl.trace_event(None, "sync generator")

    @ray.method(num_returns=2)
    @rl.trace_function("two")
    def two(self, sample: "Episode") -> tuple:
        return 1, 2

    @rl.trace_function("two")
    @ray.method(num_returns=2)
    def two_below(self):
        return 1, 2

    def echo(self, *values):
        return list(values)

    def one_of(self, sample):
        rl.trace_event(None, "one of a list")


class Async:
    async def call(self, name, pause_s=0):
        await asyncio.sleep(pause_s)
        rl.trace_event(None, name)

    async def bare(self):
        rl.trace_event(None, "bare")

    def not_async(self):
        rl.trace_event(None, "sync method of an async actor")

    async def stream(self):
        yield 1
        await asyncio.sleep(0.01)
        rl.trace_event(None, "async generator")

    @rl.trace_function("middle")
    async def relay(self, sample, last):
        await last.call.remote("third process")


rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=sys.argv[1], min_free_mb=0))
ray.init(runtime_env=rl.trace_runtime_env())
threaded, concurrent = ray.remote(max_concurrency=4)(Sync).remote(), ray.remote(Async).remote()
seen = {}

with rl.trace_step(4), rl.trace_span(Episode(1), "root"):
    sync = ray.remote(Sync).remote()
    seen["arguments"] = ray.get(task.remote("task", ray.put(1), "two", key=3))
    ray.get([task_without_arguments.remote(), task.options(name="named").remote("task with options")])
    ray.get([sync.call.remote(name="sync"), sync.static.remote(1), concurrent.not_async.remote()])
    for stream in (task_generator.remote(), sync.stream.remote(), concurrent.stream.remote()):
        ray.get(list(stream))
    seen["two"] = [ray.get(sync.two.remote(Episode(1))), ray.get(sync.two_below.remote())]
    ray.get(concurrent.relay.remote(Episode(1), sync))
    ray.get([sync.bare.remote(), concurrent.bare.remote()])
    try:
        sync.call.remote(wrong=1)
    except TypeError as error:
        seen["error"] = str(error)

# Outside any span, after calls that had a parent: these must record nothing.
ray.get([sync.bare.remote(), concurrent.bare.remote(), task_without_arguments.remote()])

calls = []
for index in range(10, 30):
    with rl.trace_span(Episode(index), "many"):
        calls += [
            threaded.call.remote(f"threaded {index}", 0.01),
            concurrent.call.remote(f"async {index}", 0.05),
        ]
ray.get(calls)

with rl.trace_span(batch := [Episode(index) for index in range(100, 300)], "batch"):
    ray.get(sync.one_of.remote(batch[150]))

with rl.trace_step(5):
    ray.get(sync.call.remote("step phase"))

with rl.trace_span(Episode(2), "sizes"):
    # Some serialize to the length of our hidden marker, which a worker knows without unpickling it.
    texts = ["x" * size for size in range(1000, 4000)]
    seen["echoed"] = ray.get(sync.echo.remote(*texts)) == texts

seen["signature"] = list(inspect.signature(Sync.two).parameters)
seen["hints"] = typing.get_type_hints(Sync.two)["sample"].__name__
print(json.dumps(seen))
