"""Work that is late for no reason that the trace gives, and a pool that one rollout has to itself."""

from collections.abc import Hashable

from msgspec.structs import replace

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import awaited, engines, wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause, culprit_process, culprit_work
from otel_rl_trace.analysis.diagnoses.hangs.verdicts import RUNNING, SLOW, UNDECIDED, to_decide, verdict_on
from otel_rl_trace.analysis.graph.causes import Causes
from otel_rl_trace.analysis.graph.edges.locks import LeakedPool
from otel_rl_trace.analysis.graph.edges.recorded import strand_of
from otel_rl_trace.analysis.graph.waits import Kind, Node, Work
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit
from otel_rl_trace.analysis.results.phrases import joined, rollout_name, seconds, stage_name
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.deadlocks import blocked
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.open_items import OpenSpan, cannot_end, enclosing_spans
from otel_rl_trace.analysis.tables.stacks import open_stacks
from otel_rl_trace.analysis.tables.waits import Strand, recorded_waits

SLOW_BUT_ALIVE = declare(
    "slow_but_alive",
    "hang",
    meaning="Work is overdue, its process is alive, and the trace gives no reason. Work is overdue once it "
    "has been idle far longer than any finished span of its stage and task, and at least 2 s; with "
    "too few of those, after 10 minutes. Until then, the longest yet is only info.",
    example="Rollout math:20 is stuck in judge: 5.0 min so far (usually 1.00 s), on node1, pid 1000. Its "
    "process is alive.",
    advice="Take the process's stack with `py-spy dump`, and give this stage a time limit.",
)
declare(
    "slow_or_dead",
    "hang",
    meaning="Work is overdue, and its process's heartbeat is late or the trace has no heartbeats. The advice "
    "says what would tell a slow process from a dead one.",
    example="Rollout math:17 is stuck in engine: 9.5 min so far (usually 10.0 s), on Engine (node1, pid "
    "1003). Its heartbeat is late (32.1 s); it is too soon to tell a dead process from files that "
    "come late or a clock that is behind.",
    advice="Ask again in a minute. To know for sure, run `otel-rl-trace stuck` on node1, in its container. "
    "Take the process's stack with `py-spy dump`, and give this stage a time limit.",
)
NO_ANSWER = declare(
    "no_answer",
    "hang",
    meaning="An overdue call waits for a known server, child process, thread or Ray call. The finding says "
    "what that side is doing.",
    example="The peer at 127.0.0.1:9000 has not answered for 5.0 min. Process 77 (sandbox) is alive, and "
    "uses no CPU. Rollout math:20 is waiting in judge: 5.0 min so far (usually 1.00 s), on node1, "
    "pid 1000.",
    advice="Look at the other side and its log, and give the call a time limit.",
)
POOL_HELD = declare(
    "pool_held",
    "hang",
    meaning="Others queue for slots that are not given back: rollouts took them and ended, or one rollout "
    "holds them all. The finding says what those rollouts have in common.",
    example="Rollout math:17 probably holds the whole pool: it has 4 spans of tool open, the oldest for "
    "100.2 s. 3 rollouts probably wait for it, in acquire.",
    advice="Limit how many slots one rollout may hold, and give each call a time limit.",
)


def likeness(found: Causes, work: Work) -> Hashable:
    """Those with equal stacks are one finding, unless they wait for different servers."""
    strand = strand_of(found.graph, work)
    server = strand.wait.name if strand and strand.wait and strand.wait.kind == "socket" else None
    return verdict_on(work.item), work.item.stage, work.stack, work.item.overdue, server


def late(found: Causes, alike: list[Work]) -> Cause:
    model = found.graph.model
    alike = sorted(alike, key=lambda work: -work.stood_s)
    first = alike[0].item
    stack = alike[0].stack
    verdict = verdict_on(first)
    items = [item for work in alike for item in reversed(work.items)]
    state = "stuck" if first.overdue else "still"
    text = f"{wording.standing(items, state, stack)} {verdict.explain(model, first)}"
    if not first.overdue and first.limit_s is not None and first.idle_s < first.limit_s:
        text += f" This may be normal. It counts as stuck after {seconds(first.limit_s)} idle."
    advice = "Give the call at that line a time limit, and see what it waits for."
    if stack is None:
        advice = SLOW_BUT_ALIVE.advice
    cause = Cause(
        code=(SLOW if verdict is RUNNING else verdict).label.replace(" ", "_"),
        severity="warning" if first.overdue else "info",
        name=joined(" in ", wording.name_of_all(alike[0].items), stage_name(first.stage)),
        text=text,
        advice=joined(" ", to_decide(model, first), advice),
        culprits=[culprit_work(work) for work in alike],
        stalled_s=first.idle_s,
        certain=first.life not in UNDECIDED,
        stack=stack,
    )
    strand = next(filter(None, (strand_of(found.graph, work) for work in alike)), None)
    if strand is not None and not first.lost:
        _say_what_it_waits_for(found, cause, strand, items)
    if first.overdue and not first.lost and (engine := engines.engine_at(model, strand, first)):
        engines.say_how_it_stands(model, cause, engine, items)
    _say_what_it_holds(found, cause, alike[0])
    # A call that has not begun is held up by whatever should run it.
    if first.rollout is not None and first.queued_for is not None:
        cause.culprits = [Culprit(stage=first.queued_for)]
        cause.stranded = items
    return cause


def _say_what_it_waits_for(found: Causes, cause: Cause, strand: Strand, items: list[OpenItem]) -> None:
    model = found.graph.model
    first = items[0]
    note = awaited.holders_note(model, strand)
    if silence := awaited.silence_of(model, strand, seconds(first.idle_s)):
        cause.code = NO_ANSWER.name
        cause.verdict = "no answer"
        cause.text = f"{silence.strip()} {wording.standing(items, 'waiting', cause.stack)}"
        cause.text += "" if first.overdue else f" {verdict_on(first).explain(model, first)}"
        cause.advice = NO_ANSWER.advice
        peers = recorded_waits(model).peers(first.host, strand.wait)
        cause.evidence["peers"] = [peer.seen for peer in peers if peer.seen][:MOST_NAMED]
    elif cannot_end(model, first):
        cause.code = "wait_cannot_end"
        cause.verdict = "cannot end"
        why = "Every thread that could end this wait is waiting too, with no time limit."
        cause.text = joined(" ", wording.standing(items, "blocked forever", cause.stack), note, why)
        cause.advice = "Find what should end the wait at that line, and why it stopped or never began."
        cause.certain &= blocked(model).is_sure
    else:
        cause.text = joined(" ", cause.text, note)
    cause.evidence["wait"] = strand.wait and replace(strand.wait, held=[])


def _say_what_it_holds(found: Causes, cause: Cause, work: Work) -> None:
    for edge in found.edges_into(work):
        if edge.kind is Kind.LOCK and isinstance(edge.evidence, Strand) and edge.evidence.wait is not None:
            held = awaited.object_of(found.graph.model, None, edge.evidence.wait)
            cause.text += f" It {'holds' if edge.observed else 'probably holds'} {held}."
            return


def crowd_of(found: Causes, work: Work) -> list[OpenSpan]:
    """Its spans of one stage, if it has several open while others wait for that stage and it has no peer."""
    edges = [edge for edge in found.edges_into(work) if edge.kind is Kind.LOCK]
    if not edges or not any(_is_overdue(waiter) for waiter in edges[0].waiters):
        return []
    crowd = _most_of_a_stage(found, work)
    rivals = [other for other in edges[0].targets if other is not work and isinstance(other, Work)]
    if len(crowd) < 2 or any(2 * len(_most_of_a_stage(found, other)) > len(crowd) for other in rivals):
        return []
    return crowd


def held_pool(found: Causes, holders: list[Work]) -> Cause:
    (holder,) = holders
    crowd = crowd_of(found, holder)
    oldest = crowd[0]
    stack = open_stacks(found.graph.model).get(oldest.span)
    culprit = culprit_work(holder)
    culprit.stage = oldest.stage
    text = (
        f"Rollout {rollout_name(holder.item.rollout)} probably holds the whole pool: "
        f"it has {len(crowd):,} spans of {stage_name(oldest.stage)} open, "
        f"the oldest for {seconds(oldest.age_s)}{wording.at(stack)}."
    )
    if holder.item.role == "queue":
        text += f" It waits in {stage_name(holder.item.stage)} for one more slot."
    return Cause(
        code=POOL_HELD.name,
        severity="warning",
        name=wording.name_of(holder.item),
        text=text,
        advice=POOL_HELD.advice,
        culprits=[culprit],
        stalled_s=oldest.age_s,
        certain=False,
        verdict="holds the pool",
        stack=stack,
        evidence={"held": len(crowd)},
    )


def leaked_pool(found: Causes, pools: list[LeakedPool]) -> Cause:
    (pool,) = pools
    taker = pool.taker
    waiters = [waiter for edge in found.edges_into(pool) for waiter in edge.waiters]
    process = processes(found.graph.model).get(taker.writer)
    culprit = Culprit() if process is None else culprit_process(process)
    culprit.rollout = taker.rollout
    culprit.step = taker.train_step
    return Cause(
        code=POOL_HELD.name,
        severity="warning" if any(map(_is_overdue, waiters)) else "info",
        name=f"rollout {rollout_name(taker.rollout)}",
        text=f"Rollout {rollout_name(taker.rollout)} probably holds the whole pool: "
        f"it came through {pool.queue} {taker.times:,} times, more than any other. "
        f"No rollout has come through for {seconds(taker.ago_s)}.",
        advice="Give each slot back in a `finally`, and limit how many one rollout may hold.",
        culprits=[culprit],
        stalled_s=waiters[0].stood_s,
        certain=False,
        verdict="holds the pool",
        evidence={"held": taker.times},
    )


def _is_overdue(node: Node) -> bool:
    return isinstance(node, Work) and node.item.overdue


def _most_of_a_stage(found: Causes, work: Work) -> list[OpenSpan]:
    spans = [span for span in enclosing_spans(found.graph.model, work.item) if span.role != "queue"]
    return max(grouped(spans, lambda span: span.stage).values(), key=len, default=[])
