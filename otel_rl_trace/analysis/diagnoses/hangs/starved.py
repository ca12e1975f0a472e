"""A wait that cannot end, because what would have ended it has failed or stopped."""

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause, culprit_process
from otel_rl_trace.analysis.graph.causes import Causes
from otel_rl_trace.analysis.graph.edges.counterparts import IdleProducer
from otel_rl_trace.analysis.graph.edges.starvation import Starvation
from otel_rl_trace.analysis.graph.waits import Failed, Work
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit
from otel_rl_trace.analysis.results.phrases import count_of, rollout_name, seconds, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.producers import Failure
from otel_rl_trace.analysis.tables.trace_model import TraceModel

WAIT_CANNOT_END = declare(
    "wait_cannot_end",
    "hang",
    meaning="Whatever should end a wait has failed, has exited, has stopped making rollouts, or is waiting "
    "too. It is critical if the wait is overdue and the trace proves this.",
    example="The call for 8 rollouts of step 4 failed in engine: ValueError: too long. Then Engine (node1, "
    "pid 1001) ended. Since then, nothing has run inside generate for 3.3 min. 8 rollouts only wait "
    "for it, in generate.",
    advice="Fix this error. When a producer fails, it should tell its consumer. Give the wait a time limit.",
)


def failed(found: Causes, ends: list[Failed]) -> Cause:
    """The failures of one stage."""
    model = found.graph.model
    alike = sorted((end.failure for end in ends), key=lambda failure: -failure.ago_s)
    first = alike[0]
    edge = max((edge for end in ends for edge in found.edges_into(end)), key=lambda edge: edge.observed)
    waiter = edge.waiters[0]
    name = f"step {first.train_step}" if first.rollout is None else f"rollout {rollout_name(first.rollout)}"
    culprits = _culprits(model, alike)
    if isinstance(waiter, Work) and _is_the_whole_calls(waiter, alike):
        name = wording.call_for(len(waiter.items), first.train_step)
        for culprit in culprits:
            culprit.rollout = None
    elif len(alike) > 1:
        name = f"{name} and {count_of(len(alike) - 1, 'other')}"
    error = (
        "no error was recorded" if first.error is None else wording.failure(model, first.span, first.error)
    )
    text = f"{wording.capitalised(name)} failed in {stage_name(first.stage)}: {error}."
    process = processes(model).get(first.writer)
    if process is not None and not process.is_running:
        text += f" Then {wording.described(process)} ended."
    wait = edge.evidence
    if isinstance(wait, Starvation):
        outlook = "no work that began later has reached it"
        if wait.has_other_hope:
            outlook = "probably waits for what failed too"
        elif not edge.observed:
            outlook = "nothing is running that could send it work, so it probably waits for what failed"
        text += f" {wording.waited(wait)}, and {outlook}."
    elif isinstance(waiter, Work):
        stood = seconds(waiter.stood_s)
        text += f" Since then, nothing has run inside {stage_name(waiter.item.stage)} for {stood}."
    cannot_end = (
        wait.overdue if isinstance(wait, Starvation) else process is not None and not process.is_running
    )
    return Cause(
        code=WAIT_CANNOT_END.name,
        severity="critical" if edge.observed and cannot_end else "warning",
        name=f"{name}, which failed in {stage_name(first.stage)}",
        text=text,
        advice=("Fix this error." if first.error else "Read in its log why it failed.")
        + " When a producer fails, it should tell its consumer. Give the wait a time limit.",
        culprits=culprits,
        stalled_s=wait.waited_s if isinstance(wait, Starvation) else waiter.stood_s,
        certain=edge.observed,
        verdict="stopped after an error",
        stack=waiter.stack if isinstance(waiter, Work) and wait is None else None,
        evidence={
            "count": len(alike),
            "failed": [each.rollout for each in alike[:MOST_NAMED] if each.rollout],
        },
    )


def _is_the_whole_calls(waiter: Work, alike: list[Failure]) -> bool:
    """It failed for all of a call's samples, or for the one with which the call's context was sent."""
    begun = [item for item in waiter.items if item.after_stage is not None]
    is_carried = len(begun) == 1 and alike[0].writer != waiter.item.writer
    return len(waiter.items) > 1 and (is_carried or len(alike) == len(waiter.items))


def _culprits(model: TraceModel, alike: list[Failure]) -> list[Culprit]:
    """Many rollouts that fail in one process have a cause in common, and are its victims."""
    culprits = []
    for (writer, rank), its_failures in grouped(alike, lambda each: (each.writer, each.rank)).items():
        process = processes(model).get(writer)
        are_few = len(alike) <= thresholds.FEW_FAILURES or len(its_failures) == 1
        for failure in its_failures if are_few else its_failures[:1]:
            culprit = Culprit() if process is None else culprit_process(process, rank)
            culprit.stage = failure.stage
            if are_few:
                culprit.rollout = failure.rollout
                culprit.step = failure.train_step
            culprits.append(culprit)
    return culprits


def idle_producers(found: Causes, idle: list[IdleProducer]) -> Cause:
    first = min(idle, key=lambda producer: producer.stood_s)
    waiter = found.edges_into(first)[0].waiters[0]
    assert isinstance(waiter, Work)
    name = wording.described(first.process)
    text = f"{wording.capitalised(name)} has stopped making rollouts: it runs, but has begun none for "
    text += f"{seconds(first.stood_s)} and has none open."
    if len(idle) > 1:
        text += f" The same goes for {count_of(len(idle) - 1, 'other process', 'other processes')}."
    text += (
        f" {wording.capitalised(wording.name_of(waiter.item))} has waited in "
        f"{stage_name(waiter.item.stage)} for {seconds(waiter.stood_s)}{wording.at(waiter.stack)}, "
        "probably for more."
    )
    return Cause(
        code=WAIT_CANNOT_END.name,
        severity="warning",
        name=name,
        text=text,
        advice="See why the loop that starts rollouts has ended or waits. Its data may have run out.",
        culprits=[culprit_process(producer.process) for producer in idle],
        stalled_s=waiter.stood_s,
        certain=False,
    )
