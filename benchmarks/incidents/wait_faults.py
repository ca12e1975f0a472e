"""A call waits at a socket, a child, a thread or a lock. Several hang at once, before anything is usual."""

import asyncio
import fcntl
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from otel_rl_trace import refit, trace_span, trace_step

from .incident import fault, healthy
from .jobs import forking, in_process, next_line, started, train, train_in_threads, write_for

SERVER = """
import socketserver, sys, time
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        time.sleep(float(self.rfile.readline()))
        self.wfile.write(b"ok\\n")
socketserver.ThreadingTCPServer.request_queue_size = 256
server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
server.daemon_threads = True
print(server.server_address[1], flush=True)
server.serve_forever()
"""


def start_server():
    """One that is not traced, and answers after the time that it is told."""
    server = subprocess.Popen([sys.executable, "-S", "-c", SERVER], stdout=subprocess.PIPE)
    return server, int(server.stdout.readline())


async def ask(port, seconds):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"%f\n" % seconds)
    await reader.readline()
    writer.close()


@fault(quick=True)
def stopped_server(scene):
    plan = started(scene)
    server, port = start_server()

    async def rollout(sample):
        if plan.is_bad(sample):
            server.send_signal(signal.SIGSTOP)
            says = [f"127.0.0.1:{port}", "stopped by a signal"]
            scene.planted(culprit={"pid": server.pid}, victims=[{"pid": os.getpid()}], says=says)
        with trace_span(sample, plan.generate):
            await ask(port, plan.length_s())

    asyncio.run(train(plan, rollout))


@fault(ripe_s=6)
def request_that_is_never_answered(scene):
    plan = started(scene)
    server, port = start_server()

    def rollout(sample):
        with trace_span(sample, plan.tool), socket.create_connection(("127.0.0.1", port), 3600) as connection:
            connection.sendall(b"%f\n" % (3600 if plan.is_bad(sample) else plan.length_s()))
            if plan.is_bad(sample):
                says = [f"127.0.0.1:{port} has not answered", f"Process {server.pid}"]
                plan.blame_rollout(plan.tool, code="no_answer", says=says)
            connection.recv(3)

    train_in_threads(plan, rollout)


@fault(ripe_s=6)
def reply_that_a_shared_connection_never_brings(scene):
    """One task reads all replies, and each rollout awaits only a future."""
    plan = started(scene)
    ours, theirs = socket.socketpair(socket.AF_UNIX)

    def serve():
        for line in theirs.makefile("rb"):
            if int(line) != plan.bad_uid:
                theirs.sendall(line)

    server = in_process(serve)
    theirs.close()

    async def run():
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        replies = {}

        async def receive():
            async for line in reader:
                replies.pop(int(line)).set_result(None)

        async def rollout(sample):
            with trace_span(sample, plan.tool):
                await asyncio.sleep(plan.length_s())
                if plan.is_bad(sample):
                    plan.blame_rollout(plan.tool, code="no_answer", says=[f"rocess {server.pid}"])
                replies[sample["uid"]] = reply = asyncio.get_running_loop().create_future()
                writer.write(b"%d\n" % sample["uid"])
                await reply

        await asyncio.gather(receive(), train(plan, rollout))

    asyncio.run(run())


@fault(ripe_s=6)
def child_that_never_ends(scene):
    plan = started(scene)

    def rollout(sample):
        with trace_span(sample, plan.reward):
            if plan.is_bad(sample):
                plan.blame_rollout(
                    plan.reward, code="no_answer", says=["(sleep) has not ended", "uses no CPU"]
                )
            subprocess.run(["sleep", "3600" if plan.is_bad(sample) else "0.02"], capture_output=True)

    train_in_threads(plan, rollout)


@fault(ripe_s=6)
def thread_that_never_finishes(scene):
    plan = started(scene)

    def verify(sample):
        if plan.is_bad(sample):
            plan.blame_rollout(plan.reward, code="no_answer", says=['"verifier"', *next_line()])
            time.sleep(3600)

    for step in itertools.count():
        for sample in plan.samples(step):
            with trace_span(sample, plan.reward, train_step=step):
                thread = threading.Thread(target=verify, args=[sample], name="verifier")
                thread.start()
                thread.join()


@fault(quick=True)
def child_fills_its_pipe(scene):
    """Its parent reads only once it has ended."""
    started(scene)
    scene.planted(culprit={"pid": os.getpid()}, code="circular_wait", says=["(head)", "a full pipe"])
    with trace_span(None, "start_engine"):
        subprocess.Popen(["head", "-c", "1000000", "/dev/zero"], stdout=subprocess.PIPE).wait()


@fault()
def joined_before_its_queue_is_read(scene):
    started(scene)
    results = forking.Queue()
    scene.planted(culprit={"pid": os.getpid()}, code="circular_wait", says=["a full pipe"])
    with trace_span({"uid": 1}, "reward"):
        in_process(results.put, bytes(10**6)).join()


@fault()
def forked_while_a_lock_is_held(scene):
    started(scene)
    lock = threading.Lock()
    with lock:
        child = in_process(lock.acquire)
    scene.planted(culprit={"pid": child.pid}, says=["waits for a lock"])
    with trace_span(None, "load_dataset"):
        child.join()


@fault()
def file_lock_held_by_a_stopped_process(scene):
    started(scene)
    path = scene.folder / "cache.lock"

    def hold():
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            os.kill(os.getpid(), signal.SIGSTOP)

    holder = in_process(hold)
    time.sleep(1)
    scene.planted(culprit={"pid": holder.pid}, says=["cache.lock"])
    with trace_span(None, "load_model"), path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


@fault()
def locks_taken_in_opposite_orders(scene):
    started(scene)
    weights, requests = threading.Lock(), threading.Lock()

    def update():
        with trace_span(None, "update_weights"), weights:
            time.sleep(0.3)
            with requests:
                pass

    threading.Thread(target=update).start()
    scene.planted(culprit={"stage": "update_weights"}, code="circular_wait", says=["the lock weights"])
    with trace_span({"uid": 1}, "generate"), requests:
        time.sleep(0.3)
        with weights:
            pass


@fault(ripe_s=6)
def lock_held_by_a_thread_with_no_span(scene):
    plan = started(scene)
    cache = threading.Lock()

    def refresh():
        with cache:
            plan.blame_this_process(code="lock_held", says=['"refresher"', *next_line()])
            time.sleep(3600)

    def rollout(sample):
        if plan.is_bad(sample):
            threading.Thread(target=refresh, name="refresher").start()
        with trace_span(sample, plan.reward), cache:
            time.sleep(0.002)

    train_in_threads(plan, rollout)


@fault()
def pool_whose_calls_wait_for_the_pool(scene):
    started(scene)
    pool = ThreadPoolExecutor(2)

    def rollout(uid):
        with trace_span({"uid": uid}, "reward"):
            time.sleep(0.3)
            pool.submit(time.sleep, 0).result()

    scene.planted(culprit={"stage": "reward"}, code="circular_wait", says=["a pool of threads"])
    list(pool.map(rollout, range(2)))


def leaky_job(plan, rollout):
    count = plan.random.randint(3, 5)
    slots = asyncio.Semaphore(count)
    bad = [plan.bad_uid + plan.size * number for number in range(count)]
    asyncio.run(train(plan, lambda sample: rollout(sample, slots, bad)))


@fault(ripe_s=6, quick=True)
def slots_lost_to_an_error(scene):
    plan = started(scene)

    async def rollout(sample, slots, bad):
        with suppress(TimeoutError), trace_span(sample, plan.root):
            await slots.acquire()
            with trace_span(None, plan.tool):
                await asyncio.sleep(0.002)
                if sample["uid"] == bad[-1]:
                    says = [f"{len(bad)} rollouts took", "They all failed", "TimeoutError"]
                    scene.planted(culprit={"rollout": f"{plan.task}:{bad[0]}"}, code="pool_held", says=says)
                if sample["uid"] in bad:
                    raise TimeoutError("the sandbox did not answer")
            slots.release()

    leaky_job(plan, rollout)


@fault(ripe_s=6)
def slots_lost_to_an_early_return(scene):
    """They are taken before the rollout's span begins, so the ledger does not know by whom."""
    plan = started(scene)

    async def rollout(sample, slots, bad):
        await slots.acquire()
        with trace_span(sample, plan.root):
            await plan.stage(plan.generate, units=0.1)
            if sample["uid"] == bad[-1]:
                says = [f"They all ended without {plan.reward}"]
                scene.planted(culprit={"rollout": f"{plan.task}:{bad[0]}"}, code="pool_held", says=says)
            if sample["uid"] in bad:
                return
            await plan.stage(plan.reward, units=0.1)
        slots.release()

    leaky_job(plan, rollout)


def resumed_job(scene, *, sends_first):
    """The engine wants a version before it generates, and the trainer sends one after it has trained."""
    plan = started(scene)
    weights, batches = forking.SimpleQueue(), forking.SimpleQueue()

    def engine():
        for version in plan.steps():
            with refit.refit_phase("receive", version):
                weights.get()
            plan.blocking_stage(plan.generate, sample=plan.samples(version))
            batches.put(version)

    def trainer():
        if sends_first:
            time.sleep(8)  # it reads its checkpoint
            weights.put(0)
        for step in plan.steps():
            with trace_step(step), trace_span(None, "wait_for_rollouts"):
                batches.get()
            weights.put(step)

    for part in (engine, trainer):
        in_process(part)
    while not scene.enough_file.exists():
        time.sleep(0.5)


@fault(quick=True)
def deadlock_on_resume(scene):
    scene.planted(culprit={"stage": "refit.receive"}, code="circular_wait")
    resumed_job(scene, sends_first=False)


@healthy(fail_after_s=15, quick=True)
def a_resume_that_reads_its_checkpoint_for_long(scene):
    resumed_job(scene, sends_first=True)


@healthy(fail_after_s=15)
def workers_that_wait_while_their_parent_loads(scene):
    plan = started(scene)
    prompts = forking.SimpleQueue()

    def work():
        while True:
            with trace_span(None, "wait_for_prompts"):
                sample = prompts.get()
            plan.blocking_stage(plan.generate, sample=sample)

    for _ in range(2):
        in_process(work)
    time.sleep(9)
    for step in plan.steps():
        prompts.put(plan.samples(step)[0])


@healthy(fail_after_s=15)
def long_first_waits_of_every_kind(scene):
    started(scene)
    server, port = start_server()
    lock = threading.Lock()
    go = threading.Event()

    def compile_kernels():
        with lock:
            time.sleep(9)

    def take_the_lock():
        time.sleep(0.3)
        with lock:
            pass

    def waiting(uid, wait):
        with trace_span({"uid": uid}, f"stage_{uid}"):
            wait()

    threading.Timer(9, go.set).start()
    waits = [compile_kernels, take_the_lock, go.wait, lambda: asyncio.run(ask(port, 9))]
    waits.append(lambda: subprocess.run(["sleep", "9"]))
    with ThreadPoolExecutor(len(waits)) as pool:
        list(pool.map(waiting, itertools.count(), waits))
    server.kill()


@healthy(fail_after_s=15)
def slots_that_the_trainer_gives_back(scene):
    """They bound staleness, and the first update is long."""
    plan = started(scene)

    async def run():
        slots = asyncio.Semaphore(plan.size)
        buffer = asyncio.Queue()

        async def produce():
            for uid in itertools.count():
                with trace_span({"task_name": plan.task, "uid": uid}, plan.root, **{"rl.background": True}):
                    await slots.acquire()
                    await plan.stage(plan.generate, units=0.2)
                buffer.put_nowait(uid)

        producer = asyncio.create_task(produce())
        for step in plan.steps():
            with trace_step(step):
                for _ in range(plan.size):
                    await buffer.get()
                with trace_span(None, "train.update"):
                    await asyncio.sleep(0.05 if step else 9)
                for _ in range(plan.size):
                    slots.release()
        producer.cancel()

    asyncio.run(run())


@healthy(fail_after_s=15)
def a_rank_that_saves_between_steps_with_no_span(scene):
    plan = started(scene)
    barrier = forking.Barrier(plan.ranks)

    def run(rank):
        os.environ["RANK"] = str(rank)
        for step in range(24):
            with trace_step(step), trace_span(None, plan.collective):
                barrier.wait()
                time.sleep(plan.length_s())
            if (rank, step) == (0, 12):
                write_for(9, scene.folder / "weights")

    for process in [in_process(run, rank) for rank in range(plan.ranks)]:
        process.join()
