"""Stages that fail, take most of the time, or are slow on one worker."""

from collections.abc import Iterator

from otel_rl_trace.analysis.model.rollouts import totals
from otel_rl_trace.analysis.model.stages import errors, slowest_workers, stages
from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.analysis.results.finding import Culprit, Finding
from otel_rl_trace.analysis.results.phrases import brief, count_of, percent, process_name, seconds, times

_LONG_TAIL = 3.0
_SKEWED = 1.5
_HEAVY_SHARE = 0.1


def commonest_error(model: TraceModel) -> Iterator[Finding]:
    """The error that arose most often. One that the rollouts got over is no warning."""
    error = next((error for error in errors(model) if error.outcome == "error"), None)
    if error is None:
        return
    was_caught = error.example is not None and not totals(model)["failed"]
    count = count_of(error.count, "time")
    yield Finding(
        code="commonest_error",
        severity="info" if was_caught else "warning",
        text=f"The commonest error is in {error.stage} ({count}): {brief(error.message)}",
        advice="Look at its first case with `show`, or at all of them with `sql`.",
        evidence={"error": error},
        # A caller that is told of a death did not cause it.
        culprits=[] if error.reports_death else [Culprit(stage=error.stage)],
    )


def heaviest_stage(model: TraceModel) -> Iterator[Finding]:
    """The stage with the largest share of the rollouts' work."""
    shares = _work_shares(model)
    if not shares:
        return
    name = max(shares, key=lambda name: shares[name])
    top = next(stage for stage in stages(model) if stage.stage == name)
    text = f"{name} takes {percent(shares[name])} of the rollouts' own time"
    if top.max_s and top.p50_s and top.max_s / top.p50_s >= _LONG_TAIL:
        text += f"; its slowest took {seconds(top.max_s)}, {times(top.max_s / top.p50_s)} its median"
    yield Finding(
        code="heaviest_stage",
        severity="info",
        text=f"{text}.",
        advice="Rollouts run side by side, so see in `steps` how much of this the steps wait for.",
        evidence={"stage": top, "share": shares[name]},
        culprits=[Culprit(stage=name)],
    )


def slow_worker(model: TraceModel) -> Iterator[Finding]:
    """The worker that is furthest behind the others, in a stage that matters."""
    shares = _work_shares(model)
    for worker in slowest_workers(model):
        ratio = worker.ratio or 0
        if ratio < _SKEWED or shares.get(worker.stage, 0) < _HEAVY_SHARE:
            continue
        rank = worker.process_rank if worker.rank is None else worker.rank
        who = process_name(worker.actor, worker.host, worker.pid, rank) or "one worker"
        yield Finding(
            code="slow_worker",
            # Among many workers one has a high median by chance, but seldom also a high lower quartile.
            severity="warning" if worker.p25_s > worker.others_p75_s else "info",
            text=f"{worker.stage} is {times(ratio)} slower on {who} than on the others.",
            advice="Check that worker's device and host, and whether it is sent more or longer requests.",
            evidence={"worker": worker},
            culprits=[Culprit(stage=worker.stage, rank=rank, host=worker.host, pid=worker.pid)],
        )
        return


def _work_shares(model: TraceModel) -> dict[str, float]:
    """Spans over a list are mostly siblings waiting, which is not work."""
    of_rollouts = [stage for stage in stages(model) if stage.subject == "rollout"]
    work = {stage.stage: stage.work_s for stage in of_rollouts if stage.work_s}
    all_s = sum(work.values())
    return {name: work_s / all_s for name, work_s in work.items()}
