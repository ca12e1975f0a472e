"""Causes that a recorded wait leads to: a holder, lost slots, a stopped peer, Ray's scheduler, or an exit."""

from otel_rl_exporters.format.evidence import Demand
from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import awaited, engines, wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause, culprit_process
from otel_rl_trace.analysis.graph.causes import Causes
from otel_rl_trace.analysis.graph.edges.recorded import HeldAtExit, LostSlots, Outsider, Thread, Unscheduled
from otel_rl_trace.analysis.graph.waits import Node, Work
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit
from otel_rl_trace.analysis.results.phrases import (
    count_of,
    joined,
    listed,
    rollout_name,
    seconds,
    size,
    stage_name,
)
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.deadlocks import blocked
from otel_rl_trace.analysis.tables.leaks import common_trait
from otel_rl_trace.analysis.tables.locations import quiet_s
from otel_rl_trace.analysis.tables.stacks import raised_in
from otel_rl_trace.analysis.tables.waits import Strand, recorded_waits

LOCK_HELD = declare(
    "lock_held",
    "hang",
    meaning="Others wait for a lock or a slot that a thread holds outside any span. It is a warning once "
    "something that waits is overdue.",
    example='The thread "refresher" of the process (node1, pid 1000) holds the lock cache_lock, outside any '
    "span: it sleeps, at refresh (train.py:20). 1 rollout only waits for it, in judge.",
    advice="See what it does at that line. Hold a lock only for as long as it is needed.",
)
UNSCHEDULABLE = declare(
    "unschedulable",
    "hang",
    meaning="Ray has not placed a task, an actor or a placement group. It is critical if the request would "
    "not fit even an empty cluster, and no autoscaler can add nodes.",
    example="Ray can never schedule the actor Critic: it needs 16 GPUs, and the cluster has 8 GPUs. The "
    "process (node1, pid 1000) has waited for 5.0 min, at main (train.py:10).",
    advice="Ask for less, or add nodes. `ray status` lists what is pending.",
)
HUNG_AT_EXIT = declare(
    "hung_at_exit",
    "hang",
    meaning="A process has done its work, and a thread or a child process keeps it from exiting.",
    example="The process (node1, pid 1000) has done its work, and has hung at exit for 5.0 min. It is held "
    'by the thread "logger", which is not a daemon: it waits for an item from an empty queue, at '
    "drain (train.py:20).",
    advice="Stop that thread before the script ends, or start it with daemon=True.",
)


def _waiters(found: Causes, node: Node) -> list[Node]:
    return [waiter for edge in found.edges_into(node) for waiter in edge.waiters]


def _is_missed(found: Causes, node: Node) -> bool:
    """Whether something overdue waits for it, directly or through others."""
    overdue = [work for work in found.graph.work if work.item.overdue]
    return any(node in found.path_from(work).ends for work in overdue)


def _phases_waiting(found: Causes, node: Node) -> str:
    """Rollouts that wait are counted for every cause alike."""
    waiters = _waiters(found, node)
    if any(isinstance(each, Work) and each.item.rollout for each in waiters):
        return ""
    for waiter in waiters[:1]:
        if isinstance(waiter, Work):
            name = wording.capitalised(wording.name_of(waiter.item))
            where = f"in {stage_name(waiter.item.stage)} on {wording.process_of(waiter.item)}"
            where += wording.at(waiter.stack)
            return f" {name} has waited for {seconds(waiter.stood_s)} {where}."
        if isinstance(waiter, Thread):
            name = wording.capitalised(wording.described(waiter.strand.process))
            where = wording.at(awaited.stack_of(waiter.strand))
            return f" {name} has waited for {seconds(waiter.stood_s)}{where}."
    return ""


def holder(found: Causes, threads: list[Thread]) -> Cause:
    """A thread or a task outside any span, which others wait for."""
    model = found.graph.model
    strand = threads[0].strand
    edge = found.edges_into(threads[0])[0]
    name = f"{awaited.strand_name(strand)} of {wording.described(strand.process)}"
    wanted = edge.evidence.wait if isinstance(edge.evidence, Strand) else None
    role = "keeps others waiting"
    if wanted is not None and wanted.kind in ("lock", "pool", "semaphore"):
        role = f"{'holds' if edge.observed else 'probably holds'} {awaited.object_of(model, None, wanted)}"
    text = f"{wording.capitalised(name)} {role}, outside any span: {awaited.doing(model, strand)}."
    silence = awaited.silence_of(model, strand, seconds(strand.stood_s))
    return Cause(
        code=LOCK_HELD.name if role != "keeps others waiting" else "no_answer",
        severity="warning" if any(_is_missed(found, each) for each in threads) else "info",
        name=name,
        text=joined(" ", text, silence) + _phases_waiting(found, threads[0]),
        advice=LOCK_HELD.advice,
        culprits=[culprit_process(strand.process)],
        stalled_s=edge.waiters[0].stood_s,
        certain=edge.observed,
        stack=awaited.stack_of(strand),
    )


def lost_slots(found: Causes, pools: list[LostSlots]) -> Cause:
    model = found.graph.model
    strand = pools[0].strand
    wait = strand.wait
    assert wait is not None
    leaked = recorded_waits(model).holders(strand).leaked
    named = {slot.rollout for slot in leaked if slot.rollout is not None}
    count = len(leaked) or wait.slots or 0
    trait = common_trait(model, strand.process.writer, named, count)
    rollouts = sorted(named) or (trait.rollouts if trait else [])
    is_seen = bool(leaked) and wait.sure
    it = "it" if count == 1 else "them"
    takers = "tasks or threads"
    if rollouts:
        takers = (
            f"rollout {rollout_name(rollouts[0])}"
            if len(rollouts) == 1
            else count_of(len(rollouts), "rollout")
        )
    slots = f"{count:,} of the {wait.slots:,} slots" if count < (wait.slots or 0) else "every slot"
    slots = "the lock" if wait.kind == "lock" else f"{slots} of a {wait.kind}"
    text = (
        f"{wording.capitalised(takers)} {'' if is_seen else 'probably '}took {slots} in "
        f"{wording.described(strand.process)}, and ended without giving {it} back."
    )
    if trait is not None:
        raised = raised_in(model, [trait.span]).get(trait.span) if trait.span else None
        where = wording.at(raised.stack) if raised else ""
        text += f" {'It' if len(rollouts) == 1 else 'They all'} {trait.words}{where}."
    text += (
        f" The next in line has waited for {seconds(strand.stood_s)}{wording.at(awaited.stack_of(strand))}."
    )
    culprits = [culprit_process(strand.process) for _ in range(min(len(rollouts) or 1, MOST_NAMED))]
    for culprit, rollout in zip(culprits, rollouts, strict=False):
        culprit.rollout = rollout
        culprit.stage = trait and trait.stage
    return Cause(
        code="pool_held",
        severity="warning",
        name=f"the slots that {takers} took",
        text=text,
        advice="Take each slot with `with`, or give it back in a `finally`.",
        culprits=culprits,
        stalled_s=strand.stood_s,
        certain=is_seen,
        stack=awaited.stack_of(strand),
        evidence={"held": count, "count": len(rollouts)},
    )


def outsider(found: Causes, outsiders: list[Outsider]) -> Cause:
    """A process that is stopped, or of which every thread waits for a lock."""
    model = found.graph.model
    first = outsiders[0]
    peer = first.peer
    edge = found.edges_into(first)[0]
    is_stopped = peer.seen is not None and peer.seen.state == "stopped"
    text = awaited.state_of(model, peer)
    if isinstance(edge.evidence, Strand) and edge.evidence.wait is not None:
        wait = edge.evidence.wait
        link = {
            "socket": f"It serves {wait.name}",
            "child": "It is a child process",
            "file lock": f"It has locked {wait.name}",
        }
        text += f" {link.get(wait.kind, 'It has the other end of a pipe')}, and the wait for it has lasted "
        text += f"{seconds(edge.evidence.stood_s)}."
    culprit = culprit_process(peer.traced) if peer.traced else Culprit(host=peer.pid[0], pid=peer.pid[1])
    code = "process_frozen" if is_stopped else "wait_cannot_end"
    if isinstance(edge.evidence, Strand) and (engine := engines.engine_at(model, edge.evidence, None)):
        text = f"{wording.capitalised(engine.name)} is frozen. {awaited.state_of(model, peer)}"
        text += f" It has not answered for {seconds(edge.evidence.stood_s)}."
        code, culprit.engine = "engine_frozen", engine.address
    advice = (
        "Start the child with spawn. A forked child never gets a lock that another thread held at the fork."
    )
    return Cause(
        code=code,
        severity="critical" if edge.observed else "warning",
        name=awaited.peer_name(peer),
        text=text + _phases_waiting(found, first),
        advice=f"Leave the debugger, or let it go on with `kill -CONT {peer.pid[1]}`."
        if is_stopped
        else advice,
        culprits=[culprit],
        stalled_s=first.stood_s,
        certain=edge.observed,
    )


def unscheduled(found: Causes, nodes: list[Unscheduled]) -> Cause:
    strand = nodes[0].strand
    wait = strand.wait
    assert wait is not None and wait.demand is not None
    demand = wait.demand
    name = wait.name or "a call"
    outlook = (
        "has no room for"
        if demand.fits
        else "has no nodes yet for"
        if demand.may_grow
        else "can never schedule"
    )
    text = f"Ray {outlook} {name}: it needs {_needs(demand)}, and {_lack(demand)}."
    advice = UNSCHEDULABLE.advice
    if demand.fits:
        advice = (
            "Other actors or placement groups hold the rest. Ask for less in all, or let them share GPUs."
        )
    return Cause(
        code=UNSCHEDULABLE.name,
        severity="warning" if demand.fits or demand.may_grow else "critical",
        name=name,
        text=text + _phases_waiting(found, nodes[0]),
        advice=advice,
        culprits=[culprit_process(strand.process)],
        stalled_s=strand.stood_s,
        certain=not demand.fits and not demand.may_grow,
        stack=awaited.stack_of(strand),
        evidence={"demand": demand},
    )


def _amount(name: str, value: float) -> str:
    if name in ("CPU", "GPU"):
        return f"{value:g} {name}{'' if value == 1 else 's'}"
    return f"{size(value)} of {name}" if name.endswith("memory") else f"{value:g} of {name}"


def _needs(demand: Demand) -> str:
    kinds = []
    for bundle in demand.bundles:
        words = listed([_amount(name, value) for name, value in sorted(bundle.items())] or ["nothing"])
        count = demand.bundles.count(bundle)
        kinds.append(words if len(demand.bundles) == 1 else f"{count_of(count, 'bundle')} of {words}")
    where = {"STRICT_SPREAD": ", each on a node of its own", "STRICT_PACK": ", all on one node"}
    return "; ".join(list(dict.fromkeys(kinds))[:3]) + where.get(demand.strategy or "", "") * (len(kinds) > 1)


def _lack(demand: Demand) -> str:
    """The resources that fall short, and no others."""
    whole = {name: sum(bundle.get(name, 0) for bundle in demand.bundles) for name in demand.total}
    at_once = (
        whole
        if demand.strategy == "STRICT_PACK"
        else {name: max(bundle.get(name, 0) for bundle in demand.bundles) for name in demand.total}
    )
    if short := [_amount(name, demand.total[name]) for name in whole if whole[name] > demand.total[name]]:
        return f"the cluster has {listed(short)}"
    if short := [
        _amount(name, demand.largest[name]) for name in whole if at_once[name] > demand.largest[name]
    ]:
        return f"no node has more than {listed(short)}"
    if not demand.fits:
        return f"that does not fit the cluster's {count_of(demand.nodes, 'node')}"
    lacking = [name for name in whole if whole[name] > demand.free[name]] or list(whole)
    free = [f"{demand.free[name]:g} of {_amount(name, demand.total[name])}" for name in lacking]
    return f"the cluster has {listed(free)} free"


def held_at_exit(found: Causes, nodes: list[HeldAtExit]) -> Cause:
    model = found.graph.model
    recorded = recorded_waits(model)
    strand = nodes[0].strand
    assert strand.wait is not None
    name = wording.described(strand.process)
    threads = recorded.holders(strand).strands
    peers = recorded.peers(strand.process.host, strand.wait)
    text = (
        f"{wording.capitalised(name)} has done its work, and has hung at exit for {seconds(strand.stood_s)}. "
    )
    advice = "End the child before the script ends, or make it a daemon."
    if threads:
        text += f"It is held by {awaited.strand_name(threads[0])}, which is not a daemon: "
        text += f"{awaited.doing(model, threads[0])}."
        advice = HUNG_AT_EXIT.advice
    else:
        text += joined(" ", "It waits for a child.", *(awaited.state_of(model, peer) for peer in peers[:1]))
    if len(nodes) > 1:
        text += f" The same goes for {count_of(len(nodes) - 1, 'other process', 'other processes')}."
    is_sure = strand in blocked(model).strands
    is_resting = all(
        each.wait is not None and each.wait.kind not in ("file", "socket", "child") for each in threads
    )
    is_resting &= all(peer.seen is not None and peer.seen.state == "idle" for peer in peers)
    # Its threads or children may be the job itself, or be saving its last checkpoint.
    idle_s = min(strand.stood_s, quiet_s(model, None, None))
    is_late = idle_s > (thresholds.HANDOVER_LIMIT_S if is_resting else thresholds.NO_BASELINE_LIMIT_S)
    return Cause(
        code=HUNG_AT_EXIT.name,
        severity="warning" if is_sure or is_late else "info",
        name=name,
        text=text,
        advice=advice,
        culprits=[culprit_process(node.strand.process) for node in nodes],
        stalled_s=strand.stood_s,
        certain=is_sure,
        stack=awaited.stack_of(threads[0]) if threads else None,
    )
