"""A process, a thread or a task dies, and others fall with it or wait for it."""

import asyncio
import ctypes
import itertools
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

from otel_rl_trace import close_trace, trace_span, trace_step

from .incident import fault, healthy, names_the_culprit, warnings_in
from .jobs import forking, in_process, next_line, started, train_in_threads


def alone(answer, truth):
    """One crash is one warning."""
    found = warnings_in(answer)
    return names_the_culprit(answer, truth) or (f"{len(found)} warnings" if len(found) > 1 else None)


def launched_ranks(plan, misbehave):
    """As under torchrun: ranks pass messages round a ring, and their launcher ends all once one fails."""
    pipes = [forking.Pipe(duplex=False) for _ in range(plan.ranks)]

    def run(rank):
        os.environ["RANK"] = str(rank)
        inbox, outbox = pipes[rank][0], pipes[(rank + 1) % plan.ranks][1]
        for end in {*itertools.chain(*pipes)} - {inbox, outbox}:
            end.close()
        for step in itertools.count():
            with trace_step(step):
                for sample in plan.samples(step * plan.ranks + rank, size=2):
                    plan.blocking_stage(plan.generate, units=0.3, sample=sample)
                with trace_span(None, plan.collective):
                    outbox.send(step)
                    inbox.recv()
            if (rank, step) == (plan.bad_rank, plan.bad_step):
                misbehave()

    ranks = [in_process(run, rank) for rank in range(plan.ranks)]
    for end in itertools.chain(*pipes):
        end.close()
    while all(rank.is_alive() for rank in ranks):
        time.sleep(0.05)
    for rank in ranks:
        rank.terminate()
        rank.join()
    raise RuntimeError("a worker exited with an error")


@fault(alone, ripe_s=2, quick=True)
def rank_raises_between_steps(scene):
    plan = started(scene)

    def fail():
        plan.blame_rank(code="process_dead", says=["KeyError", "After that", *next_line()])
        raise KeyError("ground_truth")

    launched_ranks(plan, fail)


@fault(alone, command="report", ripe_s=2, quick=True)
def rank_crashes_in_native_code(scene):
    plan = started(scene)

    def crash():
        plan.blame_rank(code="process_dead", says=["SIGSEGV", *next_line()])
        ctypes.string_at(0)

    launched_ranks(plan, crash)


@fault(alone, ripe_s=2)
def rank_is_killed(scene):
    plan = started(scene)

    def die():
        plan.blame_rank(code="process_dead", says=["SIGKILL"])
        os.kill(os.getpid(), signal.SIGKILL)

    launched_ranks(plan, die)


@fault(alone, ripe_s=2)
def rank_exits_with_a_code(scene):
    plan = started(scene)

    def leave():
        plan.blame_rank(code="process_dead", says=["code 3"])
        os._exit(3)

    launched_ranks(plan, leave)


@fault(alone, command="report", ripe_s=2)
def driver_turns_its_exception_into_an_exit_code(scene):
    """As Hydra does."""
    plan = started(scene)
    try:
        for step in itertools.count():
            with trace_step(step):
                plan.blocking_stage(plan.generate, sample=plan.samples(step))
            if step == plan.bad_step:
                plan.blame_this_process(code="process_dead", says=["ZeroDivisionError", *next_line()])
                print(step / 0)
    except ZeroDivisionError:
        sys.exit(1)


@fault(alone, ripe_s=2)
def exception_hidden_by_an_exit_in_a_finally(scene):
    plan = started(scene)
    try:
        for step in itertools.count():
            with trace_step(step):
                plan.blocking_stage(plan.generate, sample=plan.samples(step))
                if step == plan.bad_step:
                    plan.blame_this_process(code="process_dead", says=["AttributeError", *next_line()])
                    plan.train()
    finally:
        os._exit(0)


@fault(alone)
def helper_of_a_rank_dies(scene):
    """It has its parent's `RANK`, and is no rank."""
    os.environ["RANK"] = "1"
    plan = started(scene)
    saved = forking.JoinableQueue()

    def save():
        plan.blame_this_process(code="process_dead", says=["The process started by rank 1", "OSError"])
        raise OSError("the tensor cannot be shared")

    for step in itertools.count():
        with trace_step(step), trace_span(None, plan.update):
            if step == plan.bad_step + 3:
                saved.put(step)
                in_process(save)
            saved.join()


@fault(alone)
def engine_raises_outside_any_span(scene):
    """Its caller keeps both ends of the pipe, and so is never told."""
    plan = started(scene)
    ours, theirs = forking.Pipe()

    def serve():
        while True:
            sample = theirs.recv()
            if plan.is_bad(sample):
                plan.blame_this_process(code="process_dead", says=["ValueError", *next_line()])
                raise ValueError("the prompt is too long")
            theirs.send(None)

    in_process(serve)
    for step in itertools.count():
        with trace_step(step):
            for sample in plan.samples(step):
                with trace_span(sample, plan.generate):
                    ours.send(sample)
                    ours.recv()


def score_or_die(is_bad):
    if is_bad:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.01)


@fault(alone)
def pool_worker_is_killed(scene):
    """`multiprocessing.Pool` starts another, and never gives the result."""
    plan = started(scene)
    with forking.Pool(2) as pool:
        for step in itertools.count():
            with trace_step(step), trace_span(plan.samples(step), plan.reward):
                if step == plan.bad_step + 2:
                    scene.planted(culprit={}, victims=[{"pid": os.getpid()}], says=["SIGKILL"])
                pool.map(score_or_die, [step == plan.bad_step + 2, False, False])


@fault(alone, quick=True)
def feeder_thread_dies_outside_any_span(scene):
    plan = started(scene)
    prompts = queue.Queue(2)

    def feed():
        for step in itertools.count():
            if step == plan.bad_step + 2:
                plan.blame_this_process(code="thread_dead", says=['"feeder"', "OSError", *next_line()])
                raise OSError("the shard is damaged")
            prompts.put(plan.samples(step))

    threading.Thread(target=feed, name="feeder", daemon=True).start()
    for step in itertools.count():
        with trace_step(step):
            with trace_span(None, plan.load):
                samples = prompts.get()
            plan.blocking_stage(plan.generate, sample=samples)


@fault(alone)
def engine_loop_task_dies_unseen(scene):
    """The job keeps the task, so asyncio logs nothing."""
    plan = started(scene)

    async def engine_loop(requests):
        while True:
            sample, done = await requests.get()
            if plan.is_bad(sample):
                plan.blame_this_process(code="thread_dead", says=["engine_loop", "IndexError", *next_line()])
                raise IndexError("no block is free")
            await asyncio.sleep(0.002)
            done.set()

    async def rollout(requests, sample):
        with trace_span(sample, plan.generate):
            requests.put_nowait((sample, done := asyncio.Event()))
            await done.wait()

    async def run():
        requests = asyncio.Queue()
        kept = asyncio.create_task(engine_loop(requests))
        for step in itertools.count():
            with trace_step(step):
                await asyncio.gather(*(rollout(requests, sample) for sample in plan.samples(step)))
        await kept

    asyncio.run(run())


@fault(alone, quick=True)
def thread_holds_the_exit(scene):
    plan = started(scene)
    threading.Thread(target=queue.Queue().get, name="engine-output").start()
    for step in range(3):
        with trace_step(step):
            plan.blocking_stage(plan.generate, sample=plan.samples(step))
    plan.blame_this_process(code="hung_at_exit", says=['"engine-output"'])


def run_program(sample):
    """What a model wrote."""
    [lambda: 1 / 0, lambda: ctypes.string_at(0), lambda: time.sleep(9), lambda: None][sample["uid"] % 4]()


@healthy(fail_after_s=15, quick=True)
def sandboxes_that_crash_and_are_killed(scene):
    plan = started(scene)

    def rollout(sample):
        with trace_span(sample, plan.reward):
            child = in_process(run_program, sample)
            child.join(0.3)
            child.kill()
            child.join()

    for step in plan.steps():
        with trace_step(step):
            for sample in plan.samples(step, size=4):
                rollout(sample)


@healthy(fail_after_s=15)
def helpers_that_fail_and_are_not_missed(scene):
    plan = started(scene)
    subprocess.run([sys.executable, "-c", "raise SystemExit('no flash-attn here')"], check=False)
    threading.Thread(target=lambda: {}["telemetry"]).start()
    with suppress(SystemExit):
        sys.exit(2)
    with trace_span(None, "load_model"):
        time.sleep(6)
    with forking.Pool(2) as pool:  # its end terminates the workers
        train_in_threads(plan, lambda sample: pool.apply(time.sleep, [0.01]))


@healthy(fail_after_s=15, quick=True)
def helpers_that_exit_with_a_code_as_the_job_ends(scene):
    """As Ray's do."""
    plan = started(scene)
    code = "import signal, sys; signal.signal(15, lambda *_: sys.exit(15)); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    asked, left = (subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) for _ in range(2))
    train_in_threads(plan, lambda sample: plan.blocking_stage(plan.generate, sample=sample))
    asked.stdout.readline()
    asked.terminate()
    asked.wait()
    close_trace()
    left.communicate()


@healthy(fail_after_s=15)
def an_upload_that_outlasts_the_main_thread(scene):
    plan = started(scene)
    for step in range(3):
        with trace_step(step):
            plan.blocking_stage(plan.generate, sample=plan.samples(step))
    threading.Thread(target=time.sleep, args=[9]).start()


@healthy(fail_after_s=15)
def a_job_that_runs_in_its_other_threads(scene):
    plan = started(scene)

    def train():
        for step in plan.steps():
            with trace_step(step):
                plan.blocking_stage(plan.generate, sample=plan.samples(step))
            time.sleep(1)

    threading.Thread(target=train).start()
