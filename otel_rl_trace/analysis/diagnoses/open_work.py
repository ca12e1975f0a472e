"""Why something is still open."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import asdict

from otel_rl_trace.analysis.model.rollouts import open_items
from otel_rl_trace.analysis.model.trace_model import TraceModel
from otel_rl_trace.analysis.results.finding import Culprit, Finding, Severity
from otel_rl_trace.analysis.results.phrases import count_of, joined, labelled, process_name, seconds
from otel_rl_trace.analysis.results.stuck import JudgedItem, OpenItem

_MOST_NAMED = 20  # culprits or victims in one finding
_PAST_THE_LONGEST = 2  # lengths are heavy-tailed, so a wait a little over the longest yet is still likely
_DEATHS = {
    "earlier launch": "The job has been launched again since.",
    "restarted": "Its actor has since restarted in a new process.",
    "closed": "Its process closed the trace with this span open.",
    "reported": "Ray told the caller that its process died.",
    "gone": "Its process no longer exists.",
}


def _explain_death(item: OpenItem) -> str:
    why = _DEATHS.get(item.life) or (
        f"No heartbeat for {seconds(item.unheard_s or 0)}; the files cannot tell a dead process from one "
        "that is frozen holding the GIL or cannot write."
    )
    if item.retried:
        return f"{why} It was retried."
    if item.left_behind:
        return f"{why} The run went on without it."
    return why


def _explain_blocked_loop(item: OpenItem) -> str:
    stack = f", at {' < '.join(item.blocked_at[:3])}" if item.blocked_at else ""
    return f"Its event loop has not turned for {seconds(item.blocked_s or 0)}{stack}."


def _explain_slowness(item: OpenItem) -> str:
    said = []
    if item.queued_for is not None:
        said.append(
            f"Its call to {item.queued_for} has not begun: it is waiting in a Ray queue, or for its actor."
        )
    elif item.after_stage is not None:
        idle = seconds(item.idle_s)
        said.append(f"Nothing has been traced inside it since {item.after_stage} ended {idle} before.")
    if item.life == "unknown":
        said.append("With no heartbeats, the files cannot tell slow from dead.")
    elif item.life == "late":
        late = seconds(item.unheard_s or 0)
        said.append(f"Its heartbeat is late ({late}); it is too soon to tell slow from dead.")
    else:
        said.append("Its process sends heartbeats.")
    if item.usual_s is None:
        said.append("Too few spans of this stage have ended to say what is usual.")
    return " ".join(said)


class Verdict(NamedTuple):
    """One reason for which something can be open."""

    label: str
    applies: Callable[[OpenItem], bool]
    explain: Callable[[OpenItem], str]
    severity: Severity = "info"
    advice: str = ""
    blames_process: bool = False  # and then what is open in the process only suffers from it


WAITING = Verdict(
    "waiting for its group",
    lambda item: item.waits_for is not None,
    lambda item: f"Its own work is done; it waits for {item.waits_for}.",
)
# The first that applies counts.
VERDICTS = [
    Verdict("lost in an earlier launch", lambda item: item.life == "earlier launch", _explain_death),
    Verdict(
        "process dead",
        lambda item: item.lost,
        _explain_death,
        "critical",
        "Read that process's log, and its host's kernel log for an out-of-memory kill.",
        blames_process=True,
    ),
    Verdict(
        "event loop blocked",
        lambda item: item.blocked_s is not None,
        _explain_blocked_loop,
        "warning",
        "Move the synchronous call off the event loop, for example with asyncio.to_thread.",
        blames_process=True,
    ),
    WAITING,
    Verdict(
        "slow or dead",
        lambda item: item.life in ("unknown", "late"),
        _explain_slowness,
        "warning",
        "Check that its process still runs. If it does, take its stack with `py-spy dump`.",
    ),
    Verdict(
        "slow but alive",
        lambda item: True,
        _explain_slowness,
        "warning",
        "Take the process's stack with `py-spy dump`, and give this stage a time limit.",
    ),
]


def verdict_on(item: OpenItem) -> Verdict:
    return next(verdict for verdict in VERDICTS if verdict.applies(item))


def judged(item: OpenItem) -> JudgedItem:
    """The item with its verdict, and the evidence for that in words."""
    verdict = verdict_on(item)
    return JudgedItem(
        **asdict(item),
        what=_name(item),
        verdict=verdict.label,
        severity=_severity(item, verdict),
        certain=item.life not in ("unknown", "late", "silent"),
        evidence=verdict.explain(item),
    )


def overdue_work(model: TraceModel) -> Iterator[Finding]:
    """What holds the run up, with all that are alike in one finding."""
    overdue = [item for item in open_items(model) if item.blamed and item.overdue]
    alike: dict[tuple[Verdict, object], list[OpenItem]] = defaultdict(list)
    for item in overdue:
        verdict = verdict_on(item)
        cause = (item.host, item.pid) if verdict.blames_process else item.stage
        alike[verdict, cause].append(item)
    only_queues = all(item.queued_for is not None for item in overdue)
    for (verdict, _), items in alike.items():
        first = judged(items[0])
        culprits, victims = _culprits_and_victims(items, verdict)
        severity = first.severity or "info"
        if not verdict.blames_process and len(victims) == len(items) and not only_queues:
            severity = "info"  # they queue behind something that has a finding of its own
        yield Finding(
            code=verdict.label.replace(" ", "_"),
            severity=severity,
            text=_sentence(first, others=len(items) - 1),
            advice=verdict.advice,
            seconds=first.idle_s,
            evidence={"first": first, "count": len(items), "victims": victims[:_MOST_NAMED]},
            culprits=culprits[:_MOST_NAMED],
        )


def silent_run(model: TraceModel) -> Iterator[Finding]:
    """Every process has stopped writing, and the run did not close."""
    if model.liveness.state != "silent":
        return
    interrupted = sum(item.blamed for item in open_items(model))
    yield Finding(
        code="run_silent",
        # Ray ends its workers with no close, so with nothing open this may be a job that is done.
        severity="warning" if interrupted else "info",
        text=model.liveness.description,
        advice="Check that the job still runs, and that its trace folder can be written.",
        evidence={"silence_s": model.liveness.silence_s, "open": interrupted},
    )


def _name(item: OpenItem) -> str:
    rank = labelled("rank", item.rank)
    names = {
        "refit": joined(" ", f"refit {item.version}", rank),
        "step": f"step {item.train_step}",
        "train": joined(" ", "Train worker", rank),
        "trial": f"trial {item.trial}",
    }
    return names.get(item.kind, f"rollout {item.rollout}")


def _severity(item: OpenItem, verdict: Verdict) -> Severity | None:
    if not (item.blamed and item.overdue):
        return None
    if not verdict.blames_process and item.idle_s <= _PAST_THE_LONGEST * (item.longest_s or 0):
        return "info"
    return verdict.severity


def _culprits_and_victims(items: list[OpenItem], verdict: Verdict) -> tuple[list[Culprit], list[str]]:
    if verdict.blames_process:
        first = items[0]
        process = Culprit(host=first.host, pid=first.pid, version=first.version)
        if all(item.rank == first.rank for item in items):
            process.rank = first.rank
        return [process], [item.rollout or _name(item) for item in items]
    culprits = [
        Culprit(
            rollout=item.rollout,
            stage=item.stage,
            rank=item.rank,
            host=item.host,
            pid=item.pid,
            step=item.train_step,
            version=item.version,
        )
        for item in items
        if item.queued_for is None
    ]
    # A call that has not begun is held up by whatever should run it.
    queued = [item for item in items if item.queued_for is not None]
    culprits += [Culprit(stage=stage) for stage in dict.fromkeys(item.queued_for for item in queued)]
    return culprits, [item.rollout or _name(item) for item in queued]


def _sentence(first: JudgedItem, others: int) -> str:
    text = f"{first.what[0].upper()}{first.what[1:]} has been in {first.stage} for {seconds(first.age_s)}"
    if first.usual_s is not None:
        text += f" (usually {seconds(first.usual_s)})"
    if process := process_name(first.actor, first.host, first.pid, first.process_rank):
        text += f" on {process}"
    text += f": {first.verdict}."
    if others:
        verb = "is" if others == 1 else "are"
        text += f" So {verb} {count_of(others, 'other')}."
    return f"{text} {first.evidence}"
