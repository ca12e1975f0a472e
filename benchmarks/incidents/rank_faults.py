"""Ranks wait in a collective, here a barrier, for one that failed, left early or never arrived."""

import itertools
import logging
import os
import signal
import time

from otel_rl_trace import refit, trace_span, trace_step

from .incident import fault
from .jobs import Plan, Ranks, forking, in_process, in_thread, next_line, started


def update_job(plan, *, batches=None, before=None, inside=None, start=in_process, gives_ranks=True):
    """The bad rank makes `batches` more micro-batches, or calls `before` or `inside` one of them."""
    barrier = forking.Barrier(plan.ranks)
    bad_batch = plan.random.randrange(plan.turns)

    def work(rank, step):
        is_bad = (rank, step) == (plan.bad_rank, plan.bad_step)
        count = plan.turns
        if is_bad and batches:
            count += batches
            plan.blame_rank(code="ranks_uneven")
        with trace_span(None, plan.update, worker_rank=rank if gives_ranks else None):
            for batch in range(count):
                with trace_span(None, plan.load):
                    time.sleep(plan.length_s(units=0.2))
                    if before and is_bad and batch == bad_batch:
                        before()
                with trace_span(None, plan.collective):
                    if inside and is_bad and batch == bad_batch:
                        inside()
                    barrier.wait()
                    time.sleep(plan.length_s())

    Ranks(plan, work, start).train()


def hang_of(plan):
    def hang():
        plan.blame_rank(code="rank_never_arrived", says=next_line())
        time.sleep(3600)

    return hang


@fault(quick=True)
def left_early(scene):
    update_job(started(scene), batches=-1)


@fault()
def left_early_among_threads(scene):
    update_job(started(scene), batches=-1, start=in_thread)


@fault()
def one_batch_too_many(scene):
    update_job(started(scene), batches=1)


@fault()
def hung_in_its_loader(scene):
    plan = started(scene)
    update_job(plan, before=hang_of(plan))


@fault()
def hung_in_the_stage_where_the_others_wait(scene):
    plan = started(scene)
    update_job(plan, inside=hang_of(plan))


@fault()
def failed_with_no_ranks_given(scene):
    plan = started(scene)

    def fail():
        plan.blame_this_process(code="rank_failed", says=next_line())
        raise MemoryError("out of memory")

    update_job(plan, before=fail, gives_ranks=False)


@fault(ripe_s=6)
def killed_in_the_collective(scene):
    plan = started(scene)

    def die():
        plan.blame_rank(code="process_dead")
        os.kill(os.getpid(), signal.SIGKILL)

    update_job(plan, inside=die)


def refit_job(plan):
    barrier = forking.Barrier(plan.ranks)

    def work(rank, step):
        cycle = refit.start_cycle(version_id=step, rank=rank)
        try:
            with refit.active(cycle):
                with refit.refit_span("setup_registration"):
                    if (rank, step) == (plan.bad_rank, plan.bad_step):
                        plan.blame_rank(code="rank_failed", says=next_line())
                        raise MemoryError("no room for the receive buffer")
                with refit.refit_span("wire_transfer"):
                    barrier.wait()
                    time.sleep(plan.length_s())
        finally:
            refit.emit(cycle, logging.getLogger(__name__))

    Ranks(plan, work).train()


@fault(quick=True)
def failed_receiver(scene):
    refit_job(started(scene))


@fault()
def failed_receiver_in_the_first_refit(scene):
    plan = started(scene)
    plan.bad_step = 0
    refit_job(plan)


def job_with_no_driver(scene, ranks=None):
    """As under torchrun: each rank turns tracing on by itself, and counts its own steps."""
    plan = Plan(scene)
    plan.ranks = ranks or plan.ranks
    plan.bad_rank %= plan.ranks
    barrier = forking.Barrier(plan.ranks)

    def run(rank):
        os.environ["RANK"] = str(rank)
        scene.trace()
        barrier.wait()
        for step in itertools.count():
            with trace_step(step), trace_span(None, plan.collective):
                barrier.wait()
                time.sleep(plan.length_s())
            if (rank, step) == (plan.bad_rank, plan.bad_step + 2):
                hang_of(plan)()

    for rank in range(plan.ranks):
        in_process(run, rank)
    scene.hold()


@fault(quick=True)
def hung_between_steps(scene):
    job_with_no_driver(scene)


@fault()
def one_of_two_hung_between_steps(scene):
    job_with_no_driver(scene, ranks=2)
