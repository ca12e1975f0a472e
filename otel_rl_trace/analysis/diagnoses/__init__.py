"""Every diagnosis, in one list. Each is a function that takes a model and yields what it finds."""

from collections.abc import Callable, Iterable, Sequence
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
from otel_rl_trace.analysis.diagnoses.explanations import (
    Explanation,
    a_crash,
    a_failing_stage,
    any_of,
    garbage_collection,
    same_stage,
)
from otel_rl_trace.analysis.diagnoses.learning import collapses, constant, figures, rollouts, updates
from otel_rl_trace.analysis.results.finding import Diagnosed, Finding, by_importance
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import wall_s
from otel_rl_trace.analysis.tables.trace_model import TraceModel

# `report` asks about all but "steps". `stuck` asks about "open", and `steps` and `refit` about their own.
# The viewer's Now page has `report`'s, Hotspots has "stages", and Steps and Refit have those commands'.
Topic = Literal["open", "failures", "stages", "steps", "budget", "refit"]
BEYOND_WHAT_IS_OPEN: tuple[Topic, ...] = ("failures", "stages", "budget", "refit")  # in `report`


class Diagnosis(NamedTuple):
    find: Callable[[TraceModel], Iterable[Finding]]
    topic: Topic
    sentences: int | None = None  # the most that it adds to an answer's `findings`
    explained_by: Sequence[Explanation] = ()  # where one of these applies, its finding is only info
    was_a_hang: bool = False  # what it finds was overdue open work while it lasted


_BAD_WEIGHTS = any_of("not_finite", "logprob_gap_jumped")
_DEAD_ENGINE = any_of("engine_dead")

# Findings that are equally important keep this order.
DIAGNOSES = [
    Diagnosis(gpus.failed_gpus, "open"),
    Diagnosis(open_work.overdue_work, "open", sentences=3),
    Diagnosis(open_work.silent_run, "open", sentences=0, explained_by=[a_crash]),
    Diagnosis(failures.failed_jobs, "failures"),
    Diagnosis(gpus.out_of_memory, "failures"),
    Diagnosis(failures.failing_calls, "stages", explained_by=[_DEAD_ENGINE, a_crash]),
    Diagnosis(figures.not_finite, "failures"),
    Diagnosis(
        rollouts.rewarded_failures, "failures", explained_by=[_DEAD_ENGINE, same_stage("errors_began")]
    ),
    Diagnosis(constant.constant_rewards, "failures"),
    Diagnosis(rollouts.copied_rollouts, "failures"),
    Diagnosis(figures.logprob_gap, "failures", explained_by=[any_of("stale_rollouts")]),
    Diagnosis(updates.false_truncation, "failures"),
    Diagnosis(updates.idle_updates, "failures"),
    Diagnosis(collapses.collapsed_responses, "failures", explained_by=[_BAD_WEIGHTS]),
    Diagnosis(collapses.collapsed_reward, "failures", explained_by=[_BAD_WEIGHTS, any_of("reward_constant")]),
    Diagnosis(
        failures.commonest_error,
        "stages",
        explained_by=[
            _DEAD_ENGINE,
            any_of("gpu_out_of_memory"),
            same_stage("errors_began", "failures_rewarded"),
            a_crash,
        ],
    ),
    Diagnosis(
        failures.unfinished_rollouts, "failures", explained_by=[_DEAD_ENGINE, a_failing_stage, a_crash]
    ),
    Diagnosis(stages.heaviest_stage, "stages"),
    Diagnosis(waiting.blocking_stage, "stages"),
    Diagnosis(waiting.concurrency_limit, "stages"),
    Diagnosis(queues.preemptions, "stages"),
    Diagnosis(prefixes.prefix_misses, "stages"),
    Diagnosis(occupancy.idle_engines, "stages"),
    Diagnosis(occupancy.abandoned_requests, "stages"),
    Diagnosis(retries.hidden_retries, "stages"),
    Diagnosis(queues.queues, "stages", explained_by=[any_of("orphaned_calls")]),
    Diagnosis(turns.slow_dispatch, "stages"),
    Diagnosis(aborts.orphaned_calls, "stages"),
    Diagnosis(workers.overloaded_worker, "stages"),
    Diagnosis(workers.slow_workers, "stages"),
    Diagnosis(changes.slower_stage, "stages"),
    Diagnosis(stalls.stalled_calls, "stages", was_a_hang=True),
    Diagnosis(pauses.paused_processes, "stages"),
    Diagnosis(memory.growing_memory, "stages"),
    Diagnosis(staleness.stale_rollouts, "stages"),
    Diagnosis(
        waste.wasted_rollouts,
        "stages",
        explained_by=[any_of("reward_constant", "rollouts_copied", "truncation_jumped", "false_truncation")],
    ),
    Diagnosis(steps.exposed_stage, "steps"),
    Diagnosis(budget.long_tail, "budget"),
    Diagnosis(steps.slowest_step, "steps"),
    Diagnosis(aborts.aborted_by_refits, "steps"),
    Diagnosis(aborts.restarted_by_refits, "budget"),
    Diagnosis(turns.serial_work, "budget"),
    Diagnosis(ranks.late_rank, "budget"),
    Diagnosis(gpus.throttled_gpus, "budget", explained_by=[any_of("late_rank")]),
    Diagnosis(gpus.idle_gpus, "budget"),
    Diagnosis(budget.costly_checkpoints, "budget"),
    Diagnosis(
        budget.costly_weight_sync,
        "budget",
        explained_by=[any_of("slow_refit_rank", "slow_refit"), garbage_collection],
    ),
    Diagnosis(budget.costly_validation, "budget"),
    Diagnosis(budget.untraced_time, "budget"),
    Diagnosis(budget.idle_trainers, "budget"),
    Diagnosis(refits.slow_rank, "refit"),
    Diagnosis(refits.slow_version, "refit"),
    Diagnosis(refits.long_drain, "refit"),
    Diagnosis(refits.failed_cycles, "refit", explained_by=[a_crash]),
]


def diagnose(model: TraceModel, *topics: Topic) -> Diagnosed:
    """Run the diagnoses of these topics, and rank what they find."""
    asked = _ask(model, topics)
    unsaid = {
        id(finding)
        for diagnosis, found in asked
        if diagnosis.sentences is not None
        for finding in found[diagnosis.sentences :]
    }
    ranked = by_importance(finding for _, found in asked for finding in found)
    return Diagnosed([finding.text for finding in ranked if id(finding) not in unsaid], ranked)


def ongoing(model: TraceModel) -> list[Finding]:
    """What `report` finds beyond open work, for those who follow a run.

    They were warned of a hang while it lasted. If it had one culprit and is over, they have nothing to do.
    """
    asked = _ask(model, BEYOND_WHAT_IS_OPEN)
    for diagnosis, found in asked:
        for finding in found:
            if diagnosis.was_a_hang and finding.until_s is not None and len(finding.culprits) == 1:
                finding.severity = "info"
    return by_importance(finding for _, found in asked for finding in found)


def _ask(model: TraceModel, topics: tuple[Topic, ...]) -> list[tuple[Diagnosis, list[Finding]]]:
    """Each diagnosis with its findings. One that is negligible, or has an explanation, is only info."""
    asked = [(each, list(each.find(model))) for each in DIAGNOSES if each.topic in topics]
    for diagnosis, found in asked:
        for finding in found:
            _weigh(model, finding, diagnosis.topic)
    warnings = [finding for _, found in asked for finding in found if finding.severity != "info"]
    for diagnosis, found in asked:
        for finding in found:
            if any(explains(model, finding, warnings) for explains in diagnosis.explained_by):
                finding.severity = "info"
                finding.impact = "none"
    return asked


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
