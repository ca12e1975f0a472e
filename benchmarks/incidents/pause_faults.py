"""A whole process stands still."""

import gc
import os
import time

from otel_rl_trace import close_trace, trace_span, trace_step

from .incident import fault, healthy
from .jobs import in_process, started


def collecting_job(scene, *, is_frozen):
    """Returns the time that its collections took, each of which falls into one call of the engine."""
    plan = started(scene)
    cache = [[7] * 30_000 for _ in range(900)]
    gc.collect()
    if is_frozen:
        gc.freeze()
    lost_s = 0
    for step in range(10):
        with trace_step(step):
            with trace_span(plan.samples(step, size=1)[0], plan.generate):
                began = time.monotonic()
                if step % 2:
                    gc.collect()
                lost_s += time.monotonic() - began
                time.sleep(0.2)
            plan.blocking_stage(plan.update)
    del cache
    return lost_s


@fault(command="report", live=False, quick=True)
def garbage_collection(scene):
    lost_s = collecting_job(scene, is_frozen=False)
    scene.planted(culprit={"pid": os.getpid()}, code="gc_pauses", says=["generation 2"], seconds=lost_s)


@healthy(command="report", live=False, quick=True)
def a_frozen_heap(scene):
    collecting_job(scene, is_frozen=True)


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def computing_job(scene):
    plan = started(scene)
    began = time.monotonic()
    for step in plan.steps():
        with trace_step(step), trace_span(plan.samples(step, size=1)[0], plan.reward):
            spin(0.05)
        if time.monotonic() - began > 8:
            break
    close_trace()


@fault(command="report", live=False, heavy=True)
def all_on_one_core(scene):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for _ in range(4):
        in_process(spin, 60)
    computing_job(scene)
    scene.planted(culprit={"pid": os.getpid()}, code="cpu_starved")


@healthy(command="report", live=False, heavy=True)
def a_core_of_its_own(scene):
    computing_job(scene)
