"""Work, threads and processes that wait, through each other, for themselves."""

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import awaited, wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause, culprit_process, culprit_work
from otel_rl_trace.analysis.graph.causes import Causes
from otel_rl_trace.analysis.graph.edges.recorded import Outsider, Thread, strand_of
from otel_rl_trace.analysis.graph.waits import Kind, Node, Work
from otel_rl_trace.analysis.results.finding import Culprit
from otel_rl_trace.analysis.results.phrases import count_of, joined, listed, seconds, stage_name
from otel_rl_trace.analysis.tables.deadlocks import blocked

CIRCULAR_WAIT = declare(
    "circular_wait",
    "hang",
    meaning="A deadlock: work waits, through other work, for itself. For example, locks are taken in two "
    "orders, or a parent waits for a child whose pipe is full.",
    example="Probably a deadlock: step 4 in broadcast_weights and wait_for_version wait for each other. It "
    "has lasted 3.3 min. broadcast_weights is on node1, pid 1000. wait_for_version is on "
    "Orchestrator (node1, pid 1001).",
    advice="Look at what each side waits for, and let one go on without the other. A call that resumes "
    "others needs a thread of its own.",
)

_MAX_TOLD = 4


def circle(found: Causes, ends: list[Node]) -> Cause:
    """It is told from its narrowest point."""
    first = ends[0]
    path = found.path_from(first)
    members = dict.fromkeys([*ends, *(node for edge in path.edges for node in edge.targets)])
    alike: dict[object, list[Node]] = {}
    for node in members:
        alike.setdefault((node.item.stage, node.stack) if isinstance(node, Work) else node, []).append(node)
    links = list(alike.values())
    names = [_named(link) for link in links]
    text = "A deadlock" if path.observed else "Probably a deadlock"
    text += f": {listed(names)} {'wait for each other' if len(members) > 1 else 'waits for itself'}."
    if isinstance(first, Work) and path.edges[0].kind is Kind.CALL and first.item.queued_for:
        text += f" The call to {first.item.queued_for} cannot begin behind them."
    text += f" It has lasted {seconds(first.stood_s)}."
    text = joined(" ", text, *(_alone_in_a_refit(found, link[0]) for link in links[:_MAX_TOLD]))
    text = joined(" ", text, *(_where(found, link[0]) for link in links[:_MAX_TOLD]))
    strands = [node.strand for node in members if isinstance(node, Thread)]
    is_proven = not blocked(found.graph.model).strands.isdisjoint(strands)
    is_overdue = any(node.item.overdue for node in members if isinstance(node, Work))
    has_locks = any(edge.kind is Kind.LOCK and edge.observed for edge in path.edges)
    return Cause(
        code=CIRCULAR_WAIT.name,
        severity="warning" if is_proven or is_overdue else "info",
        name=names[0],
        text=text,
        advice="Take locks in one order, and never wait for a slot while you hold one."
        if has_locks
        else CIRCULAR_WAIT.advice,
        # Rollouts in it are as a rule many, and only pile up.
        culprits=[
            _culprit(node)
            for node in members
            if node in ends or has_locks or not (isinstance(node, Work) and node.item.rollout)
        ],
        stalled_s=first.stood_s,
        certain=path.observed,
        verdict="in a deadlock",
        stack=first.stack if isinstance(first, Work) else awaited.stack_of(strands[0]) if strands else None,
    )


def _named(alike: list[Node]) -> str:
    first = alike[0]
    if isinstance(first, Thread):
        return f"{awaited.strand_name(first.strand)} of {wording.described(first.strand.process)}"
    if isinstance(first, Outsider):
        return awaited.peer_name(first.peer)
    if not isinstance(first, Work):
        return "another rank"
    name = None if first.item.kind == "other" else wording.name_of_all(first.items)
    if len(alike) > 1:
        name = count_of(len(alike), "rollout" if first.item.rollout else "span")
    return joined(" in ", name, stage_name(first.item.stage))


def _where(found: Causes, node: Node) -> str:
    model = found.graph.model
    if isinstance(node, Outsider) and node.peer.seen is not None:
        waits = [awaited.object_of(model, node.peer.pid[0], wait) for wait in node.peer.seen.waits]
        return f"{wording.capitalised(_named([node]))} waits for {listed(waits)}."
    if isinstance(node, Thread):
        return f"{wording.capitalised(_named([node]))}{awaited.doing(model, node.strand).removeprefix('it')}."
    if not isinstance(node, Work):
        return ""
    strand = strand_of(found.graph, node)
    what = awaited.object_of(model, node.item.host, strand.wait) if strand and strand.wait else ""
    text = f"{stage_name(node.item.stage, opens=True)} is on {wording.process_of(node.item)}"
    text += wording.at(node.stack)
    return f"{text}, waiting for {what}." if what else f"{text}."


def _alone_in_a_refit(found: Causes, node: Node) -> str:
    """A transfer needs a sender and a receiver."""
    if not isinstance(node, Work) or node.item.kind != "refit" or node.item.rank is None:
        return ""
    others = found.graph.model.need("refits").value(
        "SELECT count(*) FROM cycles WHERE version = $version AND pid <> $pid",
        version=node.item.version,
        pid=node.item.pid,
    )
    return "" if others else f"No other process has begun its part in refit {node.item.version}."


def _culprit(node: Node) -> Culprit:
    if isinstance(node, Work):
        return culprit_work(node)
    if isinstance(node, Thread):
        return culprit_process(node.strand.process)
    return Culprit(host=node.peer.pid[0], pid=node.peer.pid[1]) if isinstance(node, Outsider) else Culprit()
