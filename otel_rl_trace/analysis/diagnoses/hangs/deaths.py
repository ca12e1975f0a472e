"""A process that is dead, frozen or has left. What is open in it only suffers."""

from collections.abc import Container

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause, culprit_around, culprit_process
from otel_rl_trace.analysis.diagnoses.hangs.verdicts import UNDECIDED, fate_of, sign_of_death, to_decide
from otel_rl_trace.analysis.graph.causes import Causes
from otel_rl_trace.analysis.graph.edges.collectives import Collective
from otel_rl_trace.analysis.graph.edges.starvation import Starvation
from otel_rl_trace.analysis.graph.waits import Edge, Halt, Work
from otel_rl_trace.analysis.results.phrases import count_of, joined, process_name, seconds
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.cascades import Cascade, cascades
from otel_rl_trace.analysis.tables.locations import DEAD_LIVES, FROZEN_LIVES, place_of
from otel_rl_trace.analysis.tables.moments import last_heard_s, relaunched_s
from otel_rl_trace.analysis.tables.open_items import open_items
from otel_rl_trace.analysis.tables.process_states import lives
from otel_rl_trace.analysis.tables.stacks import freezes, open_stacks
from otel_rl_trace.analysis.tables.trace_model import TraceModel

PROCESS_FROZEN = declare(
    "process_frozen",
    "hang",
    meaning="A process exists but does not run: one thread holds Python's global interpreter lock (GIL), or "
    "a signal or a debugger has stopped it. A call that holds the GIL belongs in a process of its own, "
    "which a time limit can kill.",
    example="Process 77 (sandbox) was stopped by a signal or a debugger. It serves 127.0.0.1:9000, and the "
    "wait for it has lasted 5.0 min. 1 rollout only waits for it, in judge.",
    advice="Leave the debugger, or let it go on with `kill -CONT 77`.",
)

_READ_ITS_LOG = "Read that process's log, and its host's kernel log for an out-of-memory kill."


def halted(found: Causes, halts: list[Halt]) -> Cause:
    """One with work open, or all that one wait has lost."""
    model = found.graph.model
    edges = found.edges_into(halts[0])
    own = [
        item
        for edge in edges
        if edge.blames
        for work in edge.waiters
        if isinstance(work, Work)
        for item in work.items
    ]
    own = [item for item in own if not item.explained] or own
    if halts[0].process.life in FROZEN_LIVES:
        cause = _frozen(model, halts[0], own)
    elif own:
        cause = _died_at_work(model, own)
        cause.severity = "critical"
        cause.stalled_s = own[0].idle_s
    else:
        cause = _died_idle(model, halts[0])
    if not own:
        _add_the_wait(cause, edges[0], halts)
    cause.stops_process = True
    return cause


def without_a_wait(model: TraceModel, causes: list[Cause], explained: Container[str]) -> list[Cause]:
    """The deaths that nothing waits for: that of the whole job, and those that the run has got over."""
    items = [item for item in open_items(model) if not item.explained and item.span_id not in explained]
    told = {writer for cascade in cascades(model) for writer in cascade.writers if _is_told(cascade, causes)}
    items = [item for item in items if item.writer not in told]
    found = []
    killed = sorted((item for item in items if item.with_job and item.blamed), key=lambda item: -item.idle_s)
    grown = {writer for writer, life in lives(model).items() if life.growth} if killed else set()
    # Of processes that only fell silent, `run_silent` says all that is known.
    if any(item.life != "silent" or item.writer in grown for item in killed):
        killed.sort(key=lambda item: item.writer not in grown)
        found.append(_died_together(model, killed, "ended with it"))
        found[0].own = killed
        if all(cause.severity == "info" for cause in causes):
            found[0].severity = "critical"
            found[0].stalled_s = killed[0].idle_s
    named = {(culprit.host, culprit.pid) for cause in causes + found for culprit in cause.culprits}
    lost = [item for item in items if item.life in DEAD_LIVES and (item.retried or item.left_behind)]
    lost = [item for item in lost if not (item.dismissed or item.with_job or (item.host, item.pid) in named)]
    if lost:
        lost.sort(key=lambda item: item.unheard_s or 0)
        found.append(_died_together(model, lost, "died before it"))
    return found


def _is_told(cascade: Cascade, causes: list[Cause]) -> bool:
    named = {(culprit.host, culprit.pid) for cause in causes for culprit in cause.culprits}
    return (cascade.first.host, cascade.first.pid) in named or cascade.ended_the_job


def _died_at_work(model: TraceModel, items: list[OpenItem]) -> Cause:
    first = items[0]
    stack = open_stacks(model).get(first.span)
    died_s = last_heard_s(model, first.writer)
    name = wording.process_of(first)
    if name == process_name(None, first.host, first.pid):
        name = joined(" ", "the process", name and f"({name})")
    state = "may be dead" if first.life in UNDECIDED else "is dead"
    death = f"{wording.capitalised(name)} {state}: {sign_of_death(model, first)}"
    return Cause(
        code="process_dead",
        severity="warning",
        name=wording.process_of(first),
        text=joined(" ", death, wording.last_seen(items, stack), fate_of(first)),
        advice=joined(" ", to_decide(model, first), _READ_ITS_LOG),
        culprits=[culprit_around(items)],
        stalled_s=None,
        since_s=died_s,
        until_s=relaunched_s(model, died_s) if first.life == "earlier launch" else None,
        certain=first.life not in UNDECIDED,
        stack=stack,
        evidence={"count": len(items), "process": lives(model).get(first.writer or "")},
        stranded=items,
    )


def _died_together(model: TraceModel, items: list[OpenItem], when: str) -> Cause:
    """Told of the first item's process."""
    by_process = list(grouped(items, lambda item: item.writer).values())
    cause = _died_at_work(model, by_process[0])
    cause.culprits = [culprit_around(each) for each in by_process]
    cause.stranded = items
    cause.evidence["count"] = len(items)
    if others := len(by_process) - 1:
        cause.text += f" {count_of(others, 'other process', 'other processes')} with work open {when}."
    return cause


def _died_idle(model: TraceModel, halt: Halt) -> Cause:
    life = lives(model)[halt.process.writer]
    name = wording.described(halt.process)
    cause = Cause(
        code="process_dead",
        severity="critical",
        name=name,
        text=f"{wording.capitalised(name)} {'is' if life.certain else 'may be'} dead: "
        f"its last sign of life was {seconds(halt.stood_s)} ago. "
        + life.evidence.replace("Its process", "It"),
        advice=joined(" ", life.to_decide, _READ_ITS_LOG),
        culprits=[],
        stalled_s=halt.stood_s,
        since_s=last_heard_s(model, halt.process.writer),
        certain=life.certain,
        evidence={"process": life},
    )
    if halt.process.life == "closed":
        cause.code = "wait_cannot_end"
        cause.text = f"{wording.capitalised(name)} ended, or closed its trace, {seconds(halt.stood_s)} ago."
        cause.advice = "Read in its log why it ended. When a producer ends, it should tell its consumer."
    return cause


def _frozen(model: TraceModel, halt: Halt, holders: list[OpenItem]) -> Cause:
    process = halt.process
    freeze = freezes(model)[process.writer]
    place = place_of(model, freeze.span)
    name = wording.described(process)
    where = ""
    if place is not None:
        where = f" in {wording.doing(place)}" if freeze.certain else f", probably in {wording.doing(place)}"
    cause = Cause(
        code=PROCESS_FROZEN.name,
        severity="critical",
        name=name,
        text=f"{wording.capitalised(name)} is alive but frozen{where}{wording.at(freeze.stack)}: "
        f"one thread has held the GIL for about {seconds(halt.stood_s)}.",
        advice=joined(
            " ", "Run that call in a process of its own, which a time limit can kill.", freeze.no_stack
        ),
        culprits=[culprit_around(holders, place)] if holders else [],
        stalled_s=holders[0].idle_s if holders else halt.stood_s,
        since_s=model.liveness.now_s - halt.stood_s,
        certain=place is None or freeze.certain,
        stack=freeze.stack,
        evidence={"process": lives(model)[process.writer]},
    )
    if process.life == "stopped":
        ago = seconds(halt.stood_s)
        cause.text = (
            f"{wording.capitalised(name)} is alive, but a signal or a debugger stopped it about {ago} ago."
        )
        cause.advice = f"Leave the debugger, or let it go on with `kill -CONT {process.pid}`."
    elif (
        place is not None
        and holders
        and all(item.limit_s is not None and not item.unusual for item in holders)
    ):
        cause.severity = "info"  # this stage has held the GIL as long before, and ended well
    return cause


def _add_the_wait(cause: Cause, edge: Edge, halts: list[Halt]) -> None:
    """Processes with nothing open matter only for who waits for them."""
    wait = edge.evidence
    ranks = {halt: wait.absent[halt][1] for halt in halts} if isinstance(wait, Collective) else {}
    cause.culprits = [culprit_process(halt.process, ranks.get(halt)) for halt in halts]
    cause.certain &= edge.observed
    if isinstance(wait, Collective | Starvation):
        cause.stalled_s = wait.waited_s
    if len(halts) > 1:
        cause.text += f" {count_of(len(halts) - 1, 'other process', 'other processes')} stopped too."
    if isinstance(wait, Starvation) and edge.observed:
        cause.text += f" {wording.waited(wait)}, and no process that sent it work is left."
    elif isinstance(wait, Starvation):
        cause.text += (
            f" {wording.waited(wait)}, probably for it: {len(halts):,} of the {wait.producers:,} processes "
            "that send it work have stopped since it last got any."
        )
