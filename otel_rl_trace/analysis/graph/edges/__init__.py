"""A module for each kind of evidence that one thing waits for another."""

from otel_rl_trace.analysis.graph.edges import (
    aftermath,
    collectives,
    counterparts,
    crashes,
    event_loops,
    groups,
    halts,
    locks,
    recorded,
    repeats,
    starvation,
    step_work,
)
from otel_rl_trace.analysis.graph.waits import WaitGraph
from otel_rl_trace.analysis.tables.trace_model import TraceModel

# What was recorded comes before what is inferred. The last four look at what the others have left.
SOURCES = [crashes, halts, event_loops, recorded, repeats, collectives, groups, locks]
SOURCES += [step_work, starvation, counterparts, aftermath]


def wait_graph(model: TraceModel) -> WaitGraph:
    graph = WaitGraph(model)
    for source in SOURCES:
        source.add_edges(graph)
    return graph
