"""Causes that are busy: a call that blocks an event loop, and work that repeats without end."""

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause, culprit_around, culprit_process
from otel_rl_trace.analysis.diagnoses.hangs.verdicts import BLOCKED
from otel_rl_trace.analysis.graph.causes import Causes
from otel_rl_trace.analysis.graph.edges.event_loops import BlockedLoop
from otel_rl_trace.analysis.graph.edges.repeats import Endless
from otel_rl_trace.analysis.results.finding import Culprit
from otel_rl_trace.analysis.results.phrases import count_of, joined, labelled, seconds, stage_name, whole
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.repeated_work import Repeat

EVENT_LOOP_BLOCKED = declare(
    "event_loop_blocked",
    "hang",
    meaning="A synchronous call is blocking an event loop now, and other rollouts on that loop wait for it. "
    "A loop with no rollout on it may block freely.",
    example="The event loop on Agent (node1, pid 1002) has been blocked for 9.00 s, at tools.py:7 run. "
    "Rollout math:17 is waiting for it in tool: 10.1 s so far (usually 2.00 s), on Agent (node1, pid "
    "1002).",
    advice="Move the synchronous call off the event loop, for example with asyncio.to_thread.",
)
ENDLESS_TURNS = declare(
    "endless_turns",
    "hang",
    meaning="A rollout or a step has repeated a stage far more often than the others did, and has not ended.",
    example="Rollout math:17 does not stop taking turns: it has run tool 90 times (usually 3) in 90.1 s "
    "(usually 4.00 s). It holds up group 5 and step 1.",
    advice="Limit its turns or its total time. A time limit on each turn will not end it.",
)
RETRY_LOOP = declare(
    "retry_loop",
    "hang",
    meaning="A rollout or a step repeats a stage far more often than the others did, and the stage keeps "
    "failing.",
    example="Rollout math:17 has failed in tool 30 times in 30.7 s, and keeps trying: OSError: refused. It "
    "holds up group 5 and step 1.",
    advice="Fix what raises the error, and limit the retries so that a lasting error is reported.",
)


def blocked_loop(found: Causes, loops: list[BlockedLoop]) -> Cause:
    """The stage that makes the call is blamed, not those that await."""
    (loop,) = loops
    block = loop.block
    items = loop.items
    name = f"the event loop on {wording.process_of(items[0])}"
    if block.stack is None:
        blocked = BLOCKED.explain(found.graph.model, items[0]).removeprefix("Its event loop")
        text = f"{wording.capitalised(name)}{blocked} {wording.standing(items, 'waiting for it', None)}"
    else:
        lag = "has been blocked" if block.current else "is blocked again and again, the last time"
        blocker = wording.capitalised(wording.doing(loop.place) if loop.place else "untraced code")
        text = f"{blocker} blocks {name}{wording.at(block.stack)}: the loop {lag} for {seconds(block.lag_s)}."
    return Cause(
        code=EVENT_LOOP_BLOCKED.name,
        severity="warning",
        name=name,
        text=text,
        advice=EVENT_LOOP_BLOCKED.advice,
        culprits=[culprit_around(items, loop.place)],
        stalled_s=items[0].idle_s,
        stack=block.stack,
        stops_process=True,
        stranded=items if loop.place is None else [],
    )


def endless_work(found: Causes, alike: list[Endless]) -> Cause:
    first = alike[0].repeat
    name = wording.name_of(first)
    if first.is_retry:
        code = RETRY_LOOP.name
        advice = RETRY_LOOP.advice
        what = (
            f"has failed in {stage_name(first.stage)} {first.errors:,} times in {seconds(first.age_s)}, "
            f"and keeps trying: {wording.failure(found.graph.model, first.failed_span, first.error)}."
        )
    else:
        code = ENDLESS_TURNS.name
        advice = ENDLESS_TURNS.advice
        what = (
            f"does not stop taking turns: it has run {stage_name(first.stage)} {first.times:,} times "
            f"(usually {whole(first.usual_times or 0)}) in {seconds(first.age_s)} "
            f"(usually {seconds(first.usual_s or 0)})."
        )
    text = f"{wording.capitalised(name)} {what}"
    if others := len(alike) - 1:
        text += f" The same goes for {count_of(others, 'other')}."
    held = joined(" and ", labelled("group", first.group), labelled("step", first.train_step))
    if first.rollout is not None and held:
        text += f" It holds up {held}."
    return Cause(
        code=code,
        severity="warning" if first.overdue else "info",
        name=name,
        text=text,
        advice=advice,
        culprits=[_culprit(found, each.repeat) for each in alike],
        stalled_s=first.age_s - (first.usual_s or 0),
        certain=first.overdue,
        verdict=code.replace("_", " "),
        evidence={"count": len(alike), "times": first.times, "usual_times": first.usual_times},
    )


def _culprit(found: Causes, repeat: Repeat) -> Culprit:
    culprit = culprit_process(processes(found.graph.model)[repeat.writer], repeat.rank)
    culprit.rollout = repeat.rollout
    culprit.stage = repeat.stage
    culprit.step = repeat.train_step
    culprit.version = repeat.version
    return culprit
