"""Why one rollout is still open: the waits that lead from it to a cause."""

from collections.abc import Iterator

from otel_rl_trace.analysis.diagnoses import diagnose
from otel_rl_trace.analysis.diagnoses.hangs import hangs, wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause
from otel_rl_trace.analysis.diagnoses.open_work import judged
from otel_rl_trace.analysis.graph.causes import causes
from otel_rl_trace.analysis.graph.edges.collectives import Rank
from otel_rl_trace.analysis.graph.edges.recorded import Outsider, Thread
from otel_rl_trace.analysis.graph.waits import Kind, Node, Work
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import process_name
from otel_rl_trace.analysis.results.stacks import Stack
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.results.timeline import WaitChain, WaitLink
from otel_rl_trace.analysis.tables.locations import processes
from otel_rl_trace.analysis.tables.open_items import open_items
from otel_rl_trace.analysis.tables.stacks import open_stacks
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once


def wait_chain(model: TraceModel, rollout: str, trace_id: str | None) -> WaitChain | None:
    """None if it has nothing open."""
    item = _open_rollouts(model).get((rollout, trace_id))
    if item is None:
        return None
    links = []
    blamed = item
    sibling = _sibling(model, item)
    if sibling is not None and item.span_id not in hangs(model).blame:
        links.append(_of_items(model, [item]))
        links[0].wait = Kind.GROUP.value
        blamed = sibling
    cause, _ = hangs(model).blame.get(blamed.span_id, (None, None))
    links += _links(model, blamed, cause)
    findings = [each for each in _findings(model) if cause is not None and each.text == cause.text]
    return WaitChain(judged(model, item), links, findings)


@once
def _open_rollouts(model: TraceModel) -> dict[tuple[str | None, str | None], OpenItem]:
    return {(item.rollout, item.trace_id): item for item in open_items(model) if item.rollout}


@once
def _findings(model: TraceModel) -> list[Finding]:
    return diagnose(model, "open").diagnoses


def _sibling(model: TraceModel, item: OpenItem) -> OpenItem | None:
    if item.waits_for is None:
        return None
    alike = (each for each in open_items(model) if (each.run, each.trial) == (item.run, item.trial))
    return next((each for each in alike if each.rollout == item.waits_for), None)


def _links(model: TraceModel, item: OpenItem, cause: Cause | None) -> Iterator[WaitLink]:
    link = _of_items(model, [item])
    yield link
    if cause is None:
        return
    graph = causes(model).graph
    node: Node | None = next((work for work in graph.work if any(each is item for each in work.items)), None)
    seen = {node}
    while node is not None and (edge := graph.edge_of.get(node)) is not None:
        link.wait, link.is_likely = edge.kind.value, not edge.observed
        node = max(edge.targets, key=lambda each: (_is_of(model, each, cause), each.stood_s))
        link = _of_node(model, node, cause, is_last=node not in graph.edge_of)
        link.others, link.closes_circle = len(edge.targets) - 1, node in seen
        yield link
        if link.closes_circle:
            return
        seen.add(node)


def _is_of(model: TraceModel, node: Node, cause: Cause) -> bool:
    blame = hangs(model).blame.get(node.item.span_id) if isinstance(node, Work) else None
    return blame is not None and blame.cause is cause


def _of_node(model: TraceModel, node: Node, cause: Cause, *, is_last: bool) -> WaitLink:
    if isinstance(node, Work):
        return _of_items(model, node.items)
    link = WaitLink(what=cause.name, stood_s=node.stood_s)
    if isinstance(node, Thread):
        link.what = node.strand.waiter.name
        link.where = node.strand.process.name
        link.at = Stack(tuple(node.strand.waiter.frames)).place
    elif isinstance(node, Outsider) and not is_last:
        link.what = process_name(node.peer.seen.name if node.peer.seen else None, *node.peer.pid)
    elif isinstance(node, Rank) and not is_last:
        link.what = processes(model)[node.writer].name
    return link


def _of_items(model: TraceModel, items: list[OpenItem]) -> WaitLink:
    item = items[-1]
    stack = open_stacks(model).get(item.span)
    return WaitLink(
        what=wording.name_of_all(items),
        rollout=item.rollout if len(items) == 1 else None,
        stage=item.stage,
        where=process_name(item.actor, item.host, item.pid, item.process_rank),
        at=stack.place if stack else None,
        stood_s=None if item.lost else item.idle_s,
    )
