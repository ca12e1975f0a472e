"""Requests that get no answer and are sent again, inside calls that seem to go well."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.engines.wording import and_others, culprits_of
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.results.finding import Finding
from otel_rl_trace.analysis.results.phrases import count_of, joined, seconds
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import wall_s
from otel_rl_trace.analysis.tables.engines import engines
from otel_rl_trace.analysis.tables.trace_model import TraceModel

HIDDEN_RETRIES = declare(
    "hidden_retries",
    "engine",
    meaning="Calls that seem to succeed contain requests that got no answer and were sent again, which costs "
    "10% of the run.",
    example="Requests to the vLLM engine at 10.0.0.7:8000 time out or fail, and the client tries again with "
    "no error shown: 72 requests of 24 calls got no answer, at about 4.00 s a try. 24 of those calls "
    "never got one.",
    advice="If that is the client's time limit, raise it. If not, read the engine's log.",
)


def hidden_retries(model: TraceModel) -> Iterator[Finding]:
    """The tries of one call are taken to be equally long."""
    found = [(engine, call) for engine in engines(model) for call in engine.served if call.unanswered > 0]
    lost_s = {call.span: (call.end_s - call.start_s) * call.unanswered / call.sent for _, call in found}
    if len(found) < thresholds.MIN_ORPHANS:
        return
    cost_s = saved_s(model, lost_s)
    if cost_s < thresholds.NOTABLE_SHARE * wall_s(model):
        return
    its = [engine for engine, _ in Counter(engine for engine, _ in found).most_common()]
    calls = [call for _, call in found]
    count = round(sum(call.unanswered for call in calls))
    never = sum(call.unanswered == call.sent for call in calls)
    yield Finding(
        code=HIDDEN_RETRIES.name,
        severity="warning",
        text=joined(
            " ",
            f"Requests to {its[0].name} time out or fail, and the client tries again with no error shown: "
            f"{count_of(count, 'request')} of {count_of(len(calls), 'call')} got no answer, at about "
            f"{seconds(fmean((call.end_s - call.start_s) / call.sent for call in calls))} a try.",
            f"{never:,} of those calls never got one." * bool(never),
            and_others(its),
        ),
        advice=HIDDEN_RETRIES.advice,
        seconds=cost_s,
        evidence={"calls": len(calls), "unanswered": count, "never_answered": never},
        culprits=culprits_of(its),
        since_s=min(call.start_s for call in calls),
    )
