"""Every diagnosis, in one list. Each is a function that takes a model and yields what it finds."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from otel_rl_trace.analysis.diagnoses import (
    aborts,
    budget,
    changes,
    failures,
    gpus,
    memory,
    open_work,
    pauses,
    ranks,
    refits,
    stages,
    staleness,
    stalls,
    steps,
    turns,
    waiting,
    waste,
    workers,
)
from otel_rl_trace.analysis.diagnoses.engines import occupancy, prefixes, queues, retries
from otel_rl_trace.analysis.diagnoses.learning import collapses, constant, figures, rollouts, updates
from otel_rl_trace.analysis.results.finding import Diagnosed, Finding, by_importance
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import wall_s
from otel_rl_trace.analysis.tables.cascades import all_follow_a_crash
from otel_rl_trace.analysis.tables.trace_model import TraceModel

# `report` asks about all but "steps". `stuck` asks about "open", and `steps` and `refit` about their own.
# The viewer's Now page has `report`'s, Hotspots has "stages", and Steps and Refit have those commands'.
Topic = Literal["open", "failures", "stages", "steps", "budget", "refit"]
BEYOND_WHAT_IS_OPEN: tuple[Topic, ...] = ("failures", "stages", "budget", "refit")  # in `report`


class Diagnosis(NamedTuple):
    find: Callable[[TraceModel], Iterable[Finding]]
    topic: Topic
    sentences: int | None = None  # the most that it adds to an answer's `findings`
    explained_by: tuple[str, ...] = ()  # beside a finding with one of these codes, its own are only info
    told_by: str | None = None  # the same, for one of its own that blames the same stage


_BAD_WEIGHTS = ("not_finite", "logprob_gap_jumped")

# Findings that are equally important keep this order.
DIAGNOSES = [
    Diagnosis(gpus.failed_gpus, "open"),
    Diagnosis(open_work.overdue_work, "open", sentences=3),
    Diagnosis(open_work.silent_run, "open", sentences=0),
    Diagnosis(failures.failed_jobs, "failures"),
    Diagnosis(gpus.out_of_memory, "failures"),
    Diagnosis(failures.failing_calls, "stages", explained_by=("engine_dead",)),
    Diagnosis(figures.not_finite, "failures"),
    Diagnosis(rollouts.rewarded_failures, "failures", explained_by=("engine_dead",), told_by="errors_began"),
    Diagnosis(constant.constant_rewards, "failures"),
    Diagnosis(rollouts.copied_rollouts, "failures"),
    Diagnosis(figures.logprob_gap, "failures", explained_by=("stale_rollouts",)),
    Diagnosis(updates.false_truncation, "failures"),
    Diagnosis(updates.idle_updates, "failures"),
    Diagnosis(collapses.collapsed_responses, "failures", explained_by=_BAD_WEIGHTS),
    Diagnosis(collapses.collapsed_reward, "failures", explained_by=(*_BAD_WEIGHTS, "reward_constant")),
    Diagnosis(
        failures.commonest_error,
        "stages",
        explained_by=("engine_dead", "gpu_out_of_memory"),
        told_by="failures_rewarded",
    ),
    Diagnosis(failures.unfinished_rollouts, "failures", explained_by=("engine_dead",)),
    Diagnosis(stages.heaviest_stage, "stages"),
    Diagnosis(waiting.blocking_stage, "stages"),
    Diagnosis(waiting.concurrency_limit, "stages"),
    Diagnosis(queues.preemptions, "stages"),
    Diagnosis(prefixes.prefix_misses, "stages"),
    Diagnosis(occupancy.idle_engines, "stages"),
    Diagnosis(occupancy.abandoned_requests, "stages"),
    Diagnosis(retries.hidden_retries, "stages"),
    Diagnosis(queues.queues, "stages", explained_by=("orphaned_calls",)),
    Diagnosis(turns.slow_dispatch, "stages"),
    Diagnosis(aborts.orphaned_calls, "stages"),
    Diagnosis(workers.overloaded_worker, "stages"),
    Diagnosis(workers.slow_workers, "stages"),
    Diagnosis(changes.slower_stage, "stages"),
    Diagnosis(stalls.stalled_calls, "stages"),
    Diagnosis(pauses.paused_processes, "stages"),
    Diagnosis(memory.growing_memory, "stages"),
    Diagnosis(staleness.stale_rollouts, "stages"),
    Diagnosis(
        waste.wasted_rollouts,
        "stages",
        explained_by=("reward_constant", "rollouts_copied", "truncation_jumped", "false_truncation"),
    ),
    Diagnosis(steps.exposed_stage, "steps"),
    Diagnosis(budget.long_tail, "budget"),
    Diagnosis(steps.slowest_step, "steps"),
    Diagnosis(aborts.aborted_by_refits, "steps"),
    Diagnosis(aborts.restarted_by_refits, "budget"),
    Diagnosis(turns.serial_work, "budget"),
    Diagnosis(ranks.late_rank, "budget"),
    Diagnosis(gpus.throttled_gpus, "budget", explained_by=("late_rank",)),
    Diagnosis(gpus.idle_gpus, "budget"),
    Diagnosis(budget.costly_checkpoints, "budget"),
    Diagnosis(budget.costly_weight_sync, "budget", explained_by=("slow_refit_rank", "slow_refit")),
    Diagnosis(budget.costly_validation, "budget"),
    Diagnosis(budget.untraced_time, "budget"),
    Diagnosis(budget.idle_trainers, "budget"),
    Diagnosis(refits.slow_rank, "refit"),
    Diagnosis(refits.slow_version, "refit"),
    Diagnosis(refits.long_drain, "refit"),
    Diagnosis(refits.failed_cycles, "refit"),
]


# Where nothing failed before a crash, these only count what it brought down.
_FAILURES = ("commonest_error", "errors_began", "refit_failed", "rollouts_unfinished", "run_silent")


def diagnose(model: TraceModel, *topics: Topic) -> Diagnosed:
    """Run the diagnoses of these topics, and rank what they find."""
    asked = [(each, list(each.find(model))) for each in DIAGNOSES if each.topic in topics]
    for diagnosis, found in asked:
        for finding in found:
            _weigh(model, finding, diagnosis.topic)
    if any(each.code in _FAILURES for _, found in asked for each in found) and all_follow_a_crash(model):
        for finding in (each for _, found in asked for each in found if each.code in _FAILURES):
            finding.severity = "info"
            finding.impact = "none"
    causes = {finding.code for _, found in asked for finding in found if finding.severity != "info"}
    unsaid: set[int] = set()
    for diagnosis, found in asked:
        if diagnosis.sentences is not None:
            unsaid.update(map(id, found[diagnosis.sentences :]))
        told = {
            culprit.stage
            for _, others in asked
            for other in others
            if other.code == diagnosis.told_by and other.code in causes
            for culprit in other.culprits
        }
        for finding in found:
            if causes.intersection(diagnosis.explained_by) or any(
                each.stage in told for each in finding.culprits
            ):
                finding.severity = "info"
                finding.impact = "none"
    ranked = by_importance(finding for _, found in asked for finding in found)
    return Diagnosed([finding.text for finding in ranked if id(finding) not in unsaid], ranked)


def ongoing(model: TraceModel) -> list[Finding]:
    """What `report` finds beyond open work, for those who follow a run.

    A single stall was a warning while it was open. Once it has ended, it leaves them nothing to do.
    """
    found = diagnose(model, *BEYOND_WHAT_IS_OPEN).diagnoses
    for finding in found:
        if finding.code == "stalled_calls" and finding.evidence["stalled"] == 1:
            finding.severity = "info"
    return found


def _weigh(model: TraceModel, finding: Finding, topic: Topic) -> None:
    """Settle a finding's impact, and take the warning from one that costs next to nothing."""
    if topic == "open" or finding.impact == "run":
        finding.impact = "none" if finding.severity == "info" else "run"
    elif finding.seconds is not None and _is_negligible(model, finding.seconds):
        finding.severity = "info"
        finding.impact = "none"
    elif finding.severity == "info" and not (finding.culprits and finding.seconds):
        # It describes the run, as idle trainers do, and its time overlaps that of the causes.
        finding.impact = "none"


def _is_negligible(model: TraceModel, seconds: float) -> bool:
    """A trace of refits alone does not show the run, so there nothing is."""
    shows_run = model.need("work").value("SELECT 1 FROM work WHERE subject IS DISTINCT FROM 'refit' LIMIT 1")
    return bool(shows_run) and seconds < thresholds.NEGLIGIBLE_SHARE * wall_s(model)
