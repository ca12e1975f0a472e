"""Why something is still open. `graph/causes.py` finds the causes, and `hangs/` words them."""

from collections.abc import Iterator

from msgspec.structs import asdict

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.diagnoses.hangs import hangs, wording
from otel_rl_trace.analysis.diagnoses.hangs.cause import Cause
from otel_rl_trace.analysis.diagnoses.hangs.verdicts import RUNNING, SLOW, UNDECIDED, verdict_on
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Finding, by_importance
from otel_rl_trace.analysis.results.stuck import JudgedItem, OpenItem
from otel_rl_trace.analysis.tables.open_items import open_items
from otel_rl_trace.analysis.tables.stacks import open_stacks
from otel_rl_trace.analysis.tables.trace_model import TraceModel

RUN_SILENT = declare(
    "run_silent",
    "crash",
    meaning="Every process has stopped writing, and the run did not close its trace. It is a warning if work "
    "was still open.",
    example="No data for 10.0 min, and the run did not close: it was killed, is frozen or cannot write. "
    "`otel-rl-trace stuck` on one of its hosts would tell which.",
    advice="If the job has ended, its log or its scheduler says why. If not, check its trace folder.",
)


def judged(model: TraceModel, item: OpenItem) -> JudgedItem:
    """The item with its verdict, and the evidence for that in words."""
    verdict = verdict_on(item)
    cause, path = hangs(model).blame.get(item.span_id, (None, None))
    stack = open_stacks(model).get(item.span)
    if cause is not None and path is None and cause.stops_process and not cause.stranded:
        stack = cause.stack or stack
    dead_s = item.unheard_s if item.lost and not item.with_job else None
    found = JudgedItem(
        **asdict(item),
        lasted_s=max(item.age_s - (dead_s or 0), 0),
        what=wording.name_of(item),
        verdict=verdict.label,
        severity=None,
        certain=item.life not in UNDECIDED and (cause is None or cause.certain),
        evidence=verdict.explain(model, item),
        held_up_by=None,
        wait=None,
        at=str(stack.place) if stack else None,
        stack=stack.frames if stack else (),
    )
    if cause is not None and path is not None:
        found.blamed = False
        found.certain &= path.observed
        found.held_up_by = cause.name
        found.wait = path.edges[0].kind.value
        found.verdict = "held up"
        found.evidence = f"It {'waits' if path.observed else 'probably waits'} for {cause.name}."
    elif cause is not None:
        found.severity = cause.severity
        found.overdue = cause.severity != "info"
        if cause.verdict is not None:
            found.verdict = cause.verdict
            found.evidence = cause.text
        elif found.overdue and verdict is RUNNING:
            found.verdict = SLOW.label
    return found


def overdue_work(model: TraceModel) -> Iterator[Finding]:
    """What holds the run up, with all that are alike in one finding, and what waits for it as a count."""
    return iter(by_importance(_finding(model, cause) for cause in hangs(model).causes))


def silent_run(model: TraceModel) -> Iterator[Finding]:
    """Every process has stopped writing, and the run did not close."""
    run = model.liveness
    if run.state != "silent":
        return
    interrupted = sum(item.blamed and not item.explained for item in open_items(model))
    yield Finding(
        code=RUN_SILENT.name,
        # Ray ends its workers with no close, so with nothing open this may be a job that is done.
        severity="warning" if interrupted and not run.too_soon else "info",
        text=run.description,
        advice=RUN_SILENT.advice,
        evidence={"silence_s": run.silence_s, "open": interrupted},
        since_s=model.db.value("SELECT max(last_s) FROM processes"),
    )


def _finding(model: TraceModel, cause: Cause) -> Finding:
    evidence: dict[str, object] = {
        "count": len(cause.own),
        "held_up": len(cause.victims),
        "certain": cause.certain,
        "at": str(cause.stack.place) if cause.stack else None,
        "stack": cause.stack.frames if cause.stack else (),
    }
    evidence |= cause.evidence
    victims = cause.stranded + cause.victims
    evidence["victims"] = [_victim(item) for item in victims[:MOST_NAMED]]
    for first in (cause.own + victims)[:1]:
        evidence["first"] = judged(model, first)
    since_s = cause.since_s
    if since_s is None and cause.stalled_s is not None:
        since_s = model.liveness.now_s - cause.stalled_s
    return Finding(
        code=cause.code,
        severity=cause.severity,
        text=cause.text,
        advice=cause.advice,
        seconds=None if cause.ended_the_job else cause.stalled_s,
        evidence=evidence,
        culprits=cause.culprits[:MOST_NAMED],
        since_s=since_s,
        until_s=cause.until_s,
    )


def _victim(item: OpenItem) -> str:
    if item.kind == "step" and item.rank is not None:
        return f"{wording.name_of(item)} rank {item.rank}"
    return item.rollout or wording.name_of(item)
