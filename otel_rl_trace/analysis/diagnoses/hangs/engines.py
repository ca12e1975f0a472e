"""An engine that is frozen or dead, by its address."""

from itertools import takewhile

from otel_rl_exporters.format.samples import address_of
from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import crashes, wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause
from otel_rl_trace.analysis.graph.edges.crashes import Crashed
from otel_rl_trace.analysis.graph.waits import Node
from otel_rl_trace.analysis.results.finding import Culprit
from otel_rl_trace.analysis.results.phrases import brief, count_of, seconds
from otel_rl_trace.analysis.results.stuck import OpenItem
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.cascades import Manner, is_hearsay, manner_of
from otel_rl_trace.analysis.tables.engines import Engine, EngineCall, engines, has_moved
from otel_rl_trace.analysis.tables.trace_model import TraceModel
from otel_rl_trace.analysis.tables.waits import Strand

ENGINE_FROZEN = declare(
    "engine_frozen",
    "hang",
    meaning="Calls to an inference engine are overdue, and it computes nothing, is asleep, or does not "
    "answer even for its metrics.",
    example="The vLLM engine at 10.0.0.7:8000 is frozen: for 16.3 min it has not answered, even for its "
    "metrics. Rollout math:17 is waiting for it in generate: 16.3 min so far (usually 3.51 s), on "
    "node1, pid 1000.",
    advice="Read its log, and start it again. Give the calls a time limit, so that the job notices.",
)
ENGINE_DEAD = declare(
    "engine_dead",
    "crash",
    meaning="Calls to an inference engine fail, and nothing listens at its address. It is critical unless "
    "other engines go on serving.",
    example="The vLLM engine at 10.0.0.7:8000 is dead: it has refused connections for 5.8 min. 24 calls to "
    "it failed, the first with ConnectError: refused.",
    advice="Read its log for why it ended, and its host's kernel log for an out-of-memory kill.",
)


def engine_at(model: TraceModel, strand: Strand | None, item: OpenItem | None) -> Engine | None:
    """The one at the other end of its socket, or else the only one that its process calls in that stage."""
    if strand is not None and strand.wait is not None and strand.wait.kind == "socket":
        for engine in engines(model):
            port = (engine.address or "").rpartition(":")[2]
            known = {
                engine.address,
                *(address_of(each.sample.ip, port) for each in engine.asked if each.sample.ip),
            }
            if strand.wait.name in known:
                return engine
        return None
    called = [
        engine
        for engine in (engines(model) if item is not None and item.role == "generation" else ())
        if item and any((call.writer, call.stage) == (item.writer, item.stage) for call in engine.calls)
    ]
    return called[0] if len(called) == 1 else None


def say_how_it_stands(model: TraceModel, cause: Cause, engine: Engine, items: list[OpenItem]) -> None:
    """Of calls that are overdue there."""
    now_s, waited_s = model.liveness.now_s, items[0].idle_s
    since = [each for each in engine.asked if each.at_s > now_s - waited_s]
    if not since:
        return
    last = since[-1].sample
    same = list(
        takewhile(
            lambda each: each.sample.error == last.error and not has_moved(each.sample, last), reversed(since)
        )
    )
    still_s = since[-1].at_s - same[-1].at_s
    name = wording.capitalised(engine.name)
    load = f"{count_of(round(last.running or 0), 'request')} running and {last.waiting or 0:,.0f} waiting"
    if last.error == "refused":
        cause.code, state = ENGINE_DEAD.name, "is dead: nothing listens there any more"
    elif last.error == "timeout":
        cause.code, state = (
            ENGINE_FROZEN.name,
            f"is frozen: for {seconds(waited_s)} it has not answered, even for its metrics",
        )
    elif last.error is None and still_s >= max(thresholds.SURE_WAIT_S, waited_s / 2):
        how = "is asleep" if last.asleep else "is frozen or paused"
        cause.code, state = (
            ENGINE_FROZEN.name,
            f"{how}: it has computed nothing for "
            f"{seconds(waited_s if len(same) == len(since) else still_s)}, with {load}",
        )
    else:
        if last.error is None and len(same) < len(since):
            cause.text += f" {name} is working, with {load}."
        return
    cause.text = f"{name} {state}. {wording.standing(items, 'waiting for it', cause.stack)}"
    cause.advice = (
        "Wake it before the rollouts begin."
        if last.asleep
        else f"If the job paused it, resume it. {ENGINE_FROZEN.advice}"
    )
    cause.advice = ENGINE_FROZEN.advice if last.error else cause.advice
    cause.severity = "critical"
    cause.name = engine.name
    cause.verdict = "no answer"
    cause.culprits = [Culprit(engine=engine.address)]
    cause.stranded = items


def add_the_dead(model: TraceModel, worded: dict[Cause, list[Node]]) -> None:
    """Those at which calls now fail. A process that died of that, or was that engine, is told with it."""
    if not model.db.value("SELECT 1 FROM selected_spans WHERE outcome = 'error' LIMIT 1"):
        return
    told = {culprit.engine for cause in worded for culprit in cause.culprits}
    for engine in engines(model):
        failed = _failed_since_its_last_answer(engine)
        if engine.address in told or not failed:
            continue
        ago_s = model.liveness.now_s - failed[0].end_s
        goes_on = any(call.start_s > failed[-1].end_s for other in engines(model) for call in other.served)
        cause = Cause(
            code=ENGINE_DEAD.name,
            severity="warning" if goes_on else "critical",
            name=engine.name,
            text=f"{wording.capitalised(engine.name)} is dead: it has refused connections for "
            f"{seconds(ago_s)}. "
            f"{wording.capitalised(count_of(len(failed), 'call'))} to it failed, the first with "
            f"{brief(failed[0].error).rstrip('.')}.",
            advice=ENGINE_DEAD.advice,
            culprits=[Culprit(engine=engine.address)],
            stalled_s=None if goes_on else ago_s,
            since_s=failed[0].end_s,
            certain=bool(engine.asked),
            ended_the_job=model.liveness.over,
            evidence={"count": len(failed)},
        )
        for other, (end, *_) in list(worded.items()):
            is_with_it = isinstance(end, Crashed) and abs(end.stood_s - ago_s) < thresholds.CASCADE_S
            if isinstance(end, Crashed) and is_with_it:
                first = end.cascade.first
                if manner_of(first) is not Manner.OWN or first.writer is None:
                    cause.text += f" {crashes.headline(model, end.cascade)}."
                    worded[cause] = worded.pop(other)
        worded.setdefault(cause, [])


def _failed_since_its_last_answer(engine: Engine) -> list[EngineCall]:
    answered_s = max((call.end_s for call in engine.served), default=None)
    if engine.address is None or answered_s is None:
        return []
    failed = [
        call
        for call in engine.calls
        if call.outcome == "error" and call.end_s > answered_s - thresholds.NOTICEABLE_S
    ]
    failed = sorted((call for call in failed if is_hearsay(call.error)), key=lambda call: call.end_s)
    if not failed or failed[-1].end_s < answered_s:
        return []
    later = [each.sample for each in engine.asked if each.at_s > failed[0].end_s]
    if later:
        return failed if later[-1].error == "refused" else []
    return failed if sum("onnect" in str(call.error) for call in failed) > thresholds.FEW_FAILURES else []
